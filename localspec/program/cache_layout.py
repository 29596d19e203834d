"""The buffers of the KV cache, of the target and its drafters: pages of keys and values, and recurrent states."""

import math

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from localspec.errors import LocalspecError
from localspec.program.operands import (
    MAX_DECODE_ROWS,
    PAGE_TOKENS,
    Buffer,
    IndexLayer,
    KVLayer,
    Region,
    Ring,
    row_bytes,
)

CACHE_TYPES = {name: GGMLQuantizationType[name.upper()] for name in ("f16", "q8_0", "q5_1", "q4_0", "f32")}
TARGET = ""  # as an owner of buffers. A drafter goes by its name
_CHUNK_BYTES = 8 << 20  # of a windowed layer in one slot, for the chunk of prefill that it holds beside its window
_MOST_BLOCKS = 1 << 24  # a selection names them in fp32
_UNDONE_ROWS = 2 * MAX_DECODE_ROWS  # no rollback goes further, a draft model's included


class CacheLayout:
    """A block holds the same positions in every layer, so one block table serves them all."""

    def __init__(
        self, context: int, key_type: str = "f16", value_type: str = "f16", slots: int = 1, prefill_rows: int = 0
    ) -> None:
        self.prefill_rows = prefill_rows or context  # the most in a pass. Adding a window may lower it
        self.pages, self.slots = -(-context // PAGE_TOKENS), slots  # the slots share the pages
        self.paged: list[Buffer] = []
        # To resume at a position takes, beside the pages before it, a checkpoint of these:
        self.states: list[Buffer] = []
        self.tails: list[tuple[Ring, int]] = []  # and of that many rows of each ring, just before the position
        self._window_pages: dict[Buffer, int] = {}  # of these states, only that many pages, up to the position
        self.owners: dict[Buffer, str] = {}
        self.owner = TARGET  # of the buffers that are added next
        self._types = _cache_type(key_type), _cache_type(value_type)

    @property
    def positions(self) -> int:
        return self.pages * PAGE_TOKENS

    @property
    def page_bytes(self) -> int:
        return sum(buffer.shape[1] for buffer in self.paged)

    @property
    def checkpoint_bytes(self) -> int:
        return sum(map(region_bytes, self.state_regions(0, 0)))

    def page_regions(self, block: int) -> list[Region]:
        return [(buffer, block, 1) for buffer in self.paged]

    def state_regions(self, slot: int, position: int) -> list[Region]:
        """What a checkpoint of a slot at this position holds."""
        regions: list[Region] = []
        for state in self.states:
            pages = self._window_pages.get(state)
            regions += Ring(state).regions(slot, -(-position // PAGE_TOKENS) if pages else 0, pages or state.slot_rows)
        return regions + [region for ring, rows in self.tails for region in ring.regions(slot, position, rows)]

    def owned(self, regions: list[Region], owner: str) -> list[Region]:
        return [region for region in regions if self.owners[region[0]] == owner]

    def add_layer(self, heads: int, head_size: int, window: int = 0) -> KVLayer:
        """A layer with a window never grows, so it is a state: a ring of pages in each slot.

        A pass writes its keys before it attends, so the ring holds a pass as well as the window of its first row.
        """
        if not window:
            return self._layer(heads, head_size, self._types)
        position_bytes = heads * sum(row_bytes(kind, head_size) for kind in self._types)
        self.prefill_rows = min(
            self.prefill_rows, max(1, _CHUNK_BYTES // max(1, PAGE_TOKENS * position_bytes)) * PAGE_TOKENS
        )
        layer = self._layer(heads, head_size, self._types, window + max(self.prefill_rows, _UNDONE_ROWS))
        if (pages := -(-window // PAGE_TOKENS) + 1) < layer.pages:
            self._window_pages |= dict.fromkeys((layer.keys, layer.values), pages)
        return layer

    def add_draft_layer(self, heads: int, head_size: int, window: int) -> KVLayer:
        """Only a block of drafts attends to it. With a window it is small, and so in f16 if the cache is quantized."""
        if not window:
            return self.add_layer(heads, head_size)
        key_type, value_type = (kind if kind == CACHE_TYPES["f32"] else CACHE_TYPES["f16"] for kind in self._types)
        return self._layer(heads, head_size, (key_type, value_type), window + MAX_DECODE_ROWS)

    def add_index(self, heads: int, size: int, pairs: int, block_size: int) -> IndexLayer:
        if self.positions > (most := _MOST_BLOCKS * block_size):
            raise LocalspecError(f"Sparse attention takes a context of up to {most:,} tokens. Use a smaller -c.")
        keys = Buffer("index keys", np.dtype(np.uint8), (self.pages, 4 * size * PAGE_TOKENS // block_size))
        self.paged.append(keys)
        self.owners[keys] = self.owner
        recent = self.add_history("indexer's inputs", (heads + 1) * size + 2 * pairs, block_size - 1)
        return IndexLayer(keys, heads, size, pairs, block_size, recent)

    def add_history(self, name: str, width: int, reach: int) -> Ring:
        """For an op that looks back that many positions."""
        return self.add_ring(name, reach + _UNDONE_ROWS, width, tail=reach)

    def _layer(
        self, heads: int, head_size: int, types: tuple[GGMLQuantizationType, GGMLQuantizationType], ring: int = 0
    ) -> KVLayer:
        """`ring` is the positions that each slot holds, or 0 for pages that they share."""
        pages, owners = (min(self.pages, -(-ring // PAGE_TOKENS)), self.slots) if ring else (self.pages, 1)
        for kind in types:
            if head_size % GGML_QUANT_SIZES[kind][0]:
                raise LocalspecError(f"Heads of size {head_size} cannot be cached as {kind.name.lower()}. Use f16.")
        keys, values = (
            Buffer.per_slot(name, np.uint8, owners, pages, PAGE_TOKENS * heads * row_bytes(kind, head_size))
            for name, kind in zip(("keys", "values"), types, strict=True)
        )
        (self.states if ring else self.paged).extend((keys, values))
        self.owners |= {keys: self.owner, values: self.owner}
        return KVLayer(not ring, self.slots, keys, values, *types, heads, head_size)

    def add_state(self, name: str, *shape: int) -> Buffer:
        """It is one row a slot, so that cards can divide it as they divide the rows of every other buffer."""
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
