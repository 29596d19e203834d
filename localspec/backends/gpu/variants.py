"""The ways of launching that are worth choosing between on a card. None depends on the rows of a verify pass."""

import json
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Variants:
    graphs: bool = True
    attention_groups: int = 64  # that its splits aim for: two on each pair of compute units
    # Up to here, reading the weights again for each 16 rows beats the GEMM, which leaves most of the card idle.
    narrow_rows: int = 64
    # Longer passes multiply in 8 bits; None keeps every pass in f16. That costs accuracy, so only the user sets it.
    f16_rows: int | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} {json.dumps(value)}" for name, value in asdict(self).items())


INT8_PREFILL = Variants(f16_rows=256)  # beyond which 8-bit products save more than rounding the weights takes

# What `localspec tune` chooses among by speed. Each has the same precision as the default.
CHOICES: dict[str, tuple[Any, ...]] = {
    "graphs": (True, False),
    "attention_groups": (32, 64, 96, 128),
    "narrow_rows": (32, 64, 128),
}
