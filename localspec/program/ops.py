"""The op table. An op is as large as one fused GPU kernel, and its docstring is its definition.

Fields and properties have the names of the C interface (kernels/abi.h), from which the bindings are made.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from gguf import GGMLQuantizationType

from localspec.files.gguf_file import GgufTensor
from localspec.program.operands import Buffer, Cache, Matrix, Norm, Rope, Tensor, Vector
from localspec.program.round_state import Sampler

Operand = TypeVar("Operand")


@dataclass(frozen=True, eq=False)
class Op:
    """An op either writes the tensor `out` and nothing else, or has no `out` and writes buffers."""

    def operands(self, kind: type[Operand]) -> Iterator[Operand]:
        return _find(self, kind)


@dataclass(frozen=True, eq=False)
class RowOp(Op):
    x: Tensor

    @property
    def width(self) -> int:
        return self.x.width


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """The table's row for the token at each position; zeros for a token that the table lacks."""

    tokens: Buffer
    table: GgufTensor
    out: Tensor

    @property
    def type(self) -> GGMLQuantizationType:
        return self.table.type

    @property
    def entries(self) -> int:
        return self.table.shape[0]

    @property
    def width(self) -> int:
        return self.out.width


@dataclass(frozen=True, eq=False)
class Project(RowOp):
    """Each segment times norm(x), side by side, plus add_to. With last_row, only that row, which becomes row 0."""

    norm: Norm | None
    segments: tuple[Matrix, ...]
    add_to: Tensor | None
    last_row: bool
    precise: bool  # a device that rounds its activations to 8 bits must keep more here
    out: Tensor

    @property
    def segment_count(self) -> int:
        return len(self.segments)


@dataclass(frozen=True, eq=False)
class Swiglu(RowOp):
    """silu(gate u) * (up u), where u = norm(x)."""

    norm: Norm | None
    gate: Matrix
    up: Matrix
    out: Tensor


@dataclass(frozen=True, eq=False)
class RopeAngles(Op):
    """magnitude * cos, then magnitude * sin, of position * frequencies; the angle is formed in double precision."""

    frequencies: Vector
    magnitude: float
    out: Tensor

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


@dataclass(frozen=True, eq=False)
class Remember(RowOp):
    """Caches the keys and then the values with which each row of x ends. Each key head is normed, then turned."""

    norm: Norm | None
    rope: Rope
    cache: Cache


@dataclass(frozen=True, eq=False)
class Attend(RowOp):
    """Causal attention over the cache, for the query heads with which each row of x starts: normed, then turned."""

    heads: int
    norm: Norm | None
    rope: Rope
    cache: Cache
    out: Tensor


@dataclass(frozen=True, eq=False)
class Export(RowOp):
    """Keeps the row of each position in ring[position % ring_rows]."""

    ring: Buffer

    @property
    def ring_rows(self) -> int:
        return self.ring.shape[0]


@dataclass(frozen=True, eq=False)
class Propose(Op):
    """Draws the draft that follows the pass from row 0 of the logits, and records it and its distribution."""

    logits: Tensor
    sampler: Sampler

    @property
    def width(self) -> int:
        return self.logits.width


@dataclass(frozen=True, eq=False)
class Verify(Op):
    """Samples row after row, for as long as each gives the draft that follows it."""

    logits: Tensor
    sampler: Sampler
    masks: Buffer  # a set bit allows a token
    verdict: Buffer


def _find(value: object, kind: type[Operand]) -> Iterator[Operand]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _find(item, kind)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Buffer | GgufTensor | Tensor | Norm):
        for item in vars(value).values():
            yield from _find(item, kind)
