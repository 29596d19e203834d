"""A card's settings for its launches. `localspec tune` chooses some by timing, and the environment fixes others."""

import json
from dataclasses import asdict, dataclass
from typing import Any

# A long pass fetches nearly every absent expert, however long it is. More rows would take their scratch from the cache.
OFFLOADED_PREFILL_ROWS = 4096


@dataclass(frozen=True)
class Variants:
    graphs: bool = True
    attention_groups: int = 64  # workgroups that decoding splits the KV cache over: two on each pair of compute units
    int8_prefill: bool = False  # it costs accuracy, so only the user sets it
    stream_kv_cache: bool = True  # decoding reads the KV cache with non-temporal loads
    small_tile_rows: int = 512  # a prefill pass of no more takes the GEMM's small tile, which spreads over the card
    prefill_rows: int = 1024  # of a pass in f16, where more gain little, and their scratch shortens the context
    halve_delta_rule: bool = True  # a long prefill halves DeltaNet's heads, where that evens the card's load
    gemv_kernel: str = "gemv"  # in decoding; the others prefetch twice as much, or load weights through the caches
    gemv_waves: int = 0  # that share a panel's columns in decoding; with 0, each matrix's shape decides
    # The share of each layer's experts that has slots on the card, which planning sets. With None all are there.
    resident_experts: float | None = None
    prefetch_experts: bool = False  # into that cache, by what the pass's tokens last chose

    @property
    def most_prefill_rows(self) -> int:
        """In int8 every pass rounds all the weights again, so the longest is always worth its scratch."""
        if self.resident_experts is not None:
            return OFFLOADED_PREFILL_ROWS
        return int(max(CHOICES["prefill_rows"])) if self.int8_prefill else self.prefill_rows

    def of_kernels(self) -> dict[str, Any]:
        """Without where the experts lie, which changes no bit."""
        placing = "resident_experts", "prefetch_experts"
        return {name: value for name, value in asdict(self).items() if name not in placing}

    def __str__(self) -> str:
        return ", ".join(f"{name} {json.dumps(value)}" for name, value in self.of_kernels().items())


# What `localspec tune` chooses among. None changes a precision, or any bit of a prefill.
CHOICES: dict[str, tuple[Any, ...]] = {
    "graphs": (True, False),
    "attention_groups": (32, 64, 96, 128),
    "stream_kv_cache": (True, False),
    "small_tile_rows": (128, 512, 2048),
    "prefill_rows": (1024, 2048),
    "halve_delta_rule": (True, False),
    "gemv_kernel": ("gemv", "gemv_deep", "gemv_cached"),
    "gemv_waves": (0, 4, 8, 16),
}
