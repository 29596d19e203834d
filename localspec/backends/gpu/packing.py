"""Repacks matrices into the order that a card's lanes read (kernels/formats/lanes.h), on the host's cores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from localspec.backends.cpu.library import Library, instruction_sets, open_installed, start_pool
from localspec.backends.cpu.stored_rows import stored_rows
from localspec.backends.gpu.calls import ceil_div
from localspec.errors import LocalspecError
from localspec.gguf.dequantize import grid_ranks
from localspec.gguf.reader import GgufTensor
from localspec.program.draft_head import DraftHead
from localspec.program.operands import PANEL_ROWS, WeightRows

_MOST_LOST = 1e-5  # of a matrix's sum of squares: the limit on the squared error of a matmul in f16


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

    @property
    def is_last(self) -> bool:
        return (self.expert + 1, self.first + self.rows) == (self.source.experts, len(self.source.rows))


def pieces(source: WeightRows, most_bytes: int) -> Iterator[Piece]:
    one_panel = panel_bytes(source.tensor.type, source.inputs)
    step = max(1, most_bytes // one_panel) * PANEL_ROWS
    for expert in range(source.experts):
        for first in range(0, len(source.rows), step):
            rows = min(step, len(source.rows) - first)
            offset = expert * expert_bytes(source) + first // PANEL_ROWS * one_panel
            yield Piece(source, expert, first, rows, offset, ceil_div(rows, PANEL_ROWS) * one_panel)


class Packer:
    """Takes each matrix's pieces in order, and refuses one that the kernels cannot form in f16."""

    def __init__(self, threads: int) -> None:
        self._pool = start_pool(_library(), threads)
        self._squares = self._lost_squares = 0.0  # of the matrix so far

    def pack(self, piece: Piece, out: NDArray[np.uint8]) -> None:
        """Leaves none of the file resident."""
        library, source, kind = _library(), piece.source, piece.source.tensor.type
        grid = library.pointer(grid_ranks(kind))
        fits = library.ffi.new("ls_f16_fit[]", ceil_div(piece.rows, PANEL_ROWS))
        with stored_rows(library, self._pool, source, piece.expert, piece.first, piece.rows) as rows:
            library.calls.ls_pack_lanes(
                self._pool, kind, source.inputs, rows, grid, piece.rows, library.pointer(out), fits
            )
        self._require_fit(piece, fits)

    def close(self) -> None:
        _library().ffi.release(self._pool)

    def _require_fit(self, piece: Piece, fits: Sequence[Any]) -> None:
        tensor = piece.source.tensor
        if any(fit.not_finite or fit.too_large for fit in fits):
            if isinstance(tensor, DraftHead):
                raise _outside_f16(tensor.original, "too large for the drafters' copy of it", "--draft lookup or ")
            if any(fit.not_finite for fit in fits):
                raise LocalspecError(
                    f"The tensor {tensor.name} holds values that are not numbers, so its file is damaged. "
                    "Download it again."
                )
            raise _outside_f16(tensor, "too large")
        self._squares += sum(fit.squares for fit in fits)
        self._lost_squares += sum(fit.lost_squares for fit in fits)
        if piece.is_last:  # a sound matrix may have rows, or whole experts, that training left near zero
            if self._lost_squares > _MOST_LOST * self._squares:
                raise _outside_f16(tensor, "too small")
            self._squares = self._lost_squares = 0.0


def _outside_f16(tensor: GgufTensor, fault: str, other_cure: str = "") -> LocalspecError:
    return LocalspecError(
        f"A GPU multiplies in f16, and the {tensor.type.name} tensor {tensor.name} has weights that are {fault}. "
        f"Use {other_cure}--device cpu, or if the file may be damaged, download it again."
    )
