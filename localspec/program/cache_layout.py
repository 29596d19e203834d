"""The buffers of the KV cache, of the target and its drafters: pages of keys and values, and recurrent states."""

import math

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from localspec.errors import LocalspecError
from localspec.program.operands import MAX_DECODE_ROWS, PAGE_TOKENS, Buffer, KVLayer, Region, Ring, row_bytes

CACHE_TYPES = {name: GGMLQuantizationType[name.upper()] for name in ("f16", "q8_0", "q5_1", "q4_0", "f32")}
TARGET = ""  # as an owner of buffers. A drafter goes by its name


class CacheLayout:
    """A block holds the same positions in every layer, so one block table serves them all."""

    def __init__(self, context: int, key_type: str = "f16", value_type: str = "f16", slots: int = 1) -> None:
        self.pages, self.slots = -(-context // PAGE_TOKENS), slots  # the slots share the pages
        self.paged: list[Buffer] = []
        # To resume at a position takes, beside the pages before it, a checkpoint of these:
        self.states: list[Buffer] = []
        self.tails: list[tuple[Ring, int]] = []  # and of that many rows of each ring, just before the position
        self.owners: dict[Buffer, str] = {}
        self.owner = TARGET  # of the buffers that are added next
        self._types = _cache_type(key_type), _cache_type(value_type)

    @property
    def page_bytes(self) -> int:
        return sum(buffer.shape[1] for buffer in self.paged)

    @property
    def checkpoint_bytes(self) -> int:
        states = sum(state.size_bytes for state in self.states) // self.slots
        return states + sum(4 * ring.width * rows for ring, rows in self.tails)

    def page_regions(self, block: int) -> list[Region]:
        return [(buffer, block, 1) for buffer in self.paged]

    def state_regions(self, slot: int, position: int) -> list[Region]:
        """What a checkpoint of a slot at this position holds."""
        regions: list[Region] = [(state, slot * state.slot_rows, state.slot_rows) for state in self.states]
        return regions + [region for ring, rows in self.tails for region in ring.regions(slot, position, rows)]

    def owned(self, regions: list[Region], owner: str) -> list[Region]:
        return [region for region in regions if self.owners[region[0]] == owner]

    def add_layer(self, heads: int, head_size: int, window: int = 0) -> KVLayer:
        """A layer with a window is small and never grows, so it is a state, in f16 if the cache is quantized."""
        types, pages, owners = self._types, self.pages, self.slots if window else 1
        if window:
            key_type, value_type = (kind if kind == CACHE_TYPES["f32"] else CACHE_TYPES["f16"] for kind in types)
            types, pages = (key_type, value_type), min(pages, -(-(window + MAX_DECODE_ROWS) // PAGE_TOKENS))
        for kind in types:
            if head_size % GGML_QUANT_SIZES[kind][0]:
                raise LocalspecError(f"Heads of size {head_size} cannot be cached as {kind.name.lower()}. Use f16.")
        keys, values = (
            Buffer.per_slot(name, np.uint8, owners, pages, PAGE_TOKENS * heads * row_bytes(kind, head_size))
            for name, kind in zip(("keys", "values"), types, strict=True)
        )
        (self.states if window else self.paged).extend((keys, values))
        self.owners |= {keys: self.owner, values: self.owner}
        return KVLayer(not window, self.slots, keys, values, *types, heads, head_size)

    def add_state(self, name: str, *shape: int) -> Buffer:
        """It is one row a slot, so that two cards can divide it as they divide the rows of every other buffer."""
        self.states.append(Buffer.per_slot(name, np.float32, self.slots, 1, math.prod(shape)))
        self.owners[self.states[-1]] = self.owner
        return self.states[-1]

    def add_ring(self, name: str, rows: int, width: int, *, tail: int) -> Ring:
        self.tails.append((ring := Ring.of(name, rows, width, self.slots), tail))
        self.owners[ring.buffer] = self.owner
        return ring


def region_bytes(region: Region) -> int:
    buffer, start, count = region
    return len(range(start, buffer.shape[0])[:count]) * (buffer.size_bytes // buffer.shape[0])


def bytes_per_value(cache_type: str) -> float:
    values, size = GGML_QUANT_SIZES[_cache_type(cache_type)]
    return size / values


def _cache_type(name: str) -> GGMLQuantizationType:
    if name.lower() not in CACHE_TYPES:
        raise LocalspecError(f"Unknown cache type {name!r}. Use one of: {', '.join(CACHE_TYPES)}.")
    return CACHE_TYPES[name.lower()]
