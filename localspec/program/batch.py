"""The sequences of one pass, and the table from which the kernels read them (ls_batch in kernels/abi.h)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from localspec.program import ops
from localspec.program.abi import CONSTANTS, dtype
from localspec.program.operands import MAX_DECODE_ROWS, MAX_REPLAY, PAGE_TOKENS, Buffer, IndexLayer, KVLayer, Ring

MAX_SEQUENCES = CONSTANTS["MAX_SEQUENCES"]
_ROW = dtype("ls_row")
_HEADER_WORDS, _ROW_WORDS = dtype("ls_batch").itemsize // 4, _ROW.itemsize // 4
_FIRST_EXCHANGE, _TEXT = 2, -1  # the place of that word in the header, and the word of a row whose y and x are -1


@dataclass(frozen=True)
class Span:
    """One sequence's part of a pass: consecutive positions, and what becomes of its recurrent state.

    That state cannot be rolled back, so positions that may yet be rejected stay out of it, and only their inputs are
    recorded. A later pass replays those that were kept. Neither count exceeds MAX_REPLAY.
    """

    position: int
    rows: int
    replayed: int = 0  # the positions just before the pass that the stored state lacks
    pending: int = 0  # the last positions up to the end of the pass that it will lack afterwards
    slot: int = 0  # its part of every buffer but the KV cache's pages
    blocks: Sequence[int] | None = None  # its block table. Without one, it takes the whole KV cache in order
    rope_offset: int = 0  # a token's RoPE position, less its position
    noise_offset: int = 0  # the counter of the noise that samples a token, less its position
    ahead: int = 0  # the positions after the pass that are cached already
    # Of a span with an image in it, [rows, 3]: each row's RoPE position, and its y and x in the image or -1 for text.
    grid: NDArray[np.int64] | None = field(default=None, compare=False, repr=False)

    def rope_positions(self) -> NDArray[np.int64]:
        """As `grid` has them, whether or not there is an image."""
        if self.grid is not None:
            return self.grid
        return np.stack(np.broadcast_arrays(self.position + self.rope_offset + np.arange(self.rows), -1, -1), axis=1)

    def block_table(self) -> Sequence[int]:
        """The page of each PAGE_TOKENS positions, as far as they are cached."""
        count = -(-(self.position + self.rows + self.ahead) // PAGE_TOKENS)
        blocks = range(count) if self.blocks is None else self.blocks[:count]
        if len(blocks) < count:
            raise ValueError(f"{self} goes past the end of its block table")
        return blocks


@dataclass(frozen=True)
class BatchLimits:
    """What a program can run."""

    rows: int
    span_rows: int
    slots: int
    pages: int  # 0 if no layer is paged
    shared_rings: tuple[str, ...]  # by name

    @classmethod
    def of(cls, program_ops: Sequence[ops.Op], rows: int) -> Self:
        paged = [cache for op in program_ops for cache in op.operands(KVLayer) if cache.paged]
        rings = {ring.buffer for op in program_ops for ring in op.operands(Ring) if ring.shared}
        shared = rings | {buffer for cache in paged for buffer in (cache.keys, cache.values)}
        shared |= {index.keys for op in program_ops for index in op.operands(IndexLayer)}
        slotted = {buffer for op in program_ops for buffer in op.operands(Buffer)} - shared
        return cls(
            rows,
            span_rows=MAX_DECODE_ROWS if any(isinstance(op, ops.Verify | ops.Propose) for op in program_ops) else rows,
            slots=min([cache.slots for cache in paged] + [buffer.slots for buffer in slotted], default=MAX_SEQUENCES),
            pages=min((cache.pages for cache in paged), default=0),
            shared_rings=tuple(sorted({ring.name for ring in rings})),
        )

    @property
    def sequences(self) -> int:
        return 1 if self.shared_rings else min(self.slots, MAX_SEQUENCES)

    @property
    def table_words(self) -> int:
        return _HEADER_WORDS + _ROW_WORDS * self.rows + min(self.slots, MAX_SEQUENCES) * self.pages


class Batch:
    """The rows of a pass are those of its spans, in order."""

    def __init__(self, *spans: Span) -> None:
        self.spans, self.rows = spans, sum(span.rows for span in spans)
        self._tables: dict[bool, NDArray[np.int32]] = {}  # with and without block tables

    def check(self, limits: BatchLimits) -> None:
        if not 1 <= len(self.spans) <= MAX_SEQUENCES or self.rows > limits.rows:
            raise ValueError(f"{len(self.spans)} sequences of {self.rows} rows in all are outside {limits}")
        for span in self.spans:
            blocks = span.block_table() if limits.pages else ()
            if not (
                min(1, limits.rows) <= span.rows <= limits.span_rows
                and 0 <= span.replayed <= min(span.position, MAX_REPLAY)
                and 0 <= span.pending <= min(span.replayed + span.rows, MAX_REPLAY)
                and 0 <= span.slot < limits.slots
                and (not blocks or (min(blocks) >= 0 and max(blocks) < limits.pages >= len(blocks)))
            ):
                raise ValueError(f"{span} is outside {limits}")
        if len(self.spans) == 1:
            return
        if limits.shared_rings:
            raise ValueError(f"A pass takes one sequence if the slots share a ring: {', '.join(limits.shared_rings)}")
        if len({span.slot for span in self.spans}) < len(self.spans):
            raise ValueError("Each sequence of a pass needs a slot of its own")
        if limits.pages and any(span.blocks is None for span in self.spans):
            raise ValueError("Sequences that share a KV cache each need a block table")

    def table(self, limits: BatchLimits, first_exchange: int = 0) -> NDArray[np.int32]:
        """For a batch that has passed check(). It is worked out once, as each layer of a vision tower asks again."""
        if (paged := bool(limits.pages)) not in self._tables:
            self._tables[paged] = self._table(paged)
        table = self._tables[paged].copy()
        table[_FIRST_EXCHANGE] = first_exchange
        return table

    def _table(self, paged: bool) -> NDArray[np.int32]:
        """The words are in the order of the structs' fields."""
        header, rows, tables = [self.rows, len(self.spans), 0, 0], list[int](), list[int]()
        tables_at = _HEADER_WORDS + _ROW_WORDS * self.rows
        for index, span in enumerate(self.spans):
            blocks = span.block_table() if paged else ()
            header += span.slot, len(rows) // _ROW_WORDS, span.rows, span.position, span.ahead, span.replayed
            header += span.pending, span.position + span.noise_offset, tables_at + len(tables)
            for position in range(span.position, span.position + span.rows):
                cache_slot = blocks[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS if blocks else 0
                rows += index, position, position + span.rope_offset, cache_slot, _TEXT
            tables += blocks
        table = np.zeros(tables_at + len(tables), np.int32)
        table[: len(header)], table[_HEADER_WORDS:] = header, rows + tables
        first = 0
        for span in self.spans:
            if span.grid is not None:
                own = table[_HEADER_WORDS:tables_at].view(_ROW)[first : first + span.rows]
                own["rope_position"], own["y"], own["x"] = span.grid.T
            first += span.rows
        return table
