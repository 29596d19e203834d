"""Repacks matrices into the order that a card's lanes read (kernels/formats/lanes.h), on the host's cores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from localspec.backends.cpu.library import Library, instruction_sets, open_installed, start_pool
from localspec.backends.cpu.stored_rows import stored_rows
from localspec.backends.gpu.calls import ceil_div
from localspec.files.decoding import grid_ranks
from localspec.program.operands import WeightRows

PANEL_ROWS = 64


@cache
def _library() -> Library:
    return open_installed(instruction_sets()[-1])


def layout_of(kind: GGMLQuantizationType) -> GGMLQuantizationType:
    """The type whose inner loop serves this one."""
    return GGMLQuantizationType(_library().calls.ls_lane_layout(kind))


def panel_bytes(kind: GGMLQuantizationType, inputs: int) -> int:
    return int(_library().calls.ls_lane_panel_bytes(kind, inputs))


def expert_bytes(source: WeightRows) -> int:
    return ceil_div(len(source.rows), PANEL_ROWS) * panel_bytes(source.tensor.type, source.inputs)


def packed_bytes(source: WeightRows) -> int:
    return source.experts * expert_bytes(source)


@dataclass(frozen=True)
class Piece:
    """Whole panels of one expert's matrix."""

    source: WeightRows
    expert: int
    first: int
    rows: int
    offset: int  # in the packed matrix
    size_bytes: int  # once packed


def pieces(source: WeightRows, most_bytes: int) -> Iterator[Piece]:
    one_panel = panel_bytes(source.tensor.type, source.inputs)
    step = max(1, most_bytes // one_panel) * PANEL_ROWS
    for expert in range(source.experts):
        for first in range(0, len(source.rows), step):
            rows = min(step, len(source.rows) - first)
            offset = expert * expert_bytes(source) + first // PANEL_ROWS * one_panel
            yield Piece(source, expert, first, rows, offset, ceil_div(rows, PANEL_ROWS) * one_panel)


class Packer:
    def __init__(self, threads: int) -> None:
        self._pool = start_pool(_library(), threads)

    def pack(self, piece: Piece, out: NDArray[np.uint8]) -> None:
        """Leaves none of the file resident."""
        library, source, kind = _library(), piece.source, piece.source.tensor.type
        grid = library.pointer(grid_ranks(kind))
        with stored_rows(library, self._pool, source, piece.expert, piece.first, piece.rows) as rows:
            library.calls.ls_pack_lanes(self._pool, kind, source.inputs, rows, grid, piece.rows, library.pointer(out))

    def close(self) -> None:
        _library().ffi.release(self._pool)
