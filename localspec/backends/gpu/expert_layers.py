"""The memory of a layer whose experts live on the host: their records there, and their cache on the card."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate
from typing import Self

from localspec.backends.gpu.calls import ceil_div, constant
from localspec.backends.gpu.packing import expert_bytes
from localspec.program import ops
from localspec.program.operands import WeightRows


@dataclass(frozen=True)
class ExpertLayer:
    """An expert's packed matrices lie side by side, as one record. Programs that share the weights share the cache."""

    matrices: tuple[WeightRows, ...]  # gate, up and down

    @classmethod
    def of(cls, op: ops.Experts) -> Self:
        return cls((op.gate.source, op.up.source, op.down.source))

    @property
    def experts(self) -> int:
        return self.matrices[0].experts

    @cached_property
    def starts(self) -> list[int]:
        """Of each matrix in a record, and then the record's end. A fetch copies whole pieces."""
        piece = constant("FETCH_PIECE_BYTES")
        return list(accumulate((ceil_div(expert_bytes(each), piece) * piece for each in self.matrices), initial=0))

    @property
    def record_bytes(self) -> int:
        return self.starts[-1]


class Area(Enum):
    RECORDS = auto()  # pinned, like the counts
    COUNTS = auto()
    SLOTS = auto()
    STATE = auto()  # zeroing it empties the cache
    HISTORY = auto()


@dataclass(frozen=True)
class LayerMemory:
    """An operand: an address within one of a layer's areas."""

    layer: ExpertLayer
    area: Area
    size_bytes: int  # of the whole area
    offset: int = field(default=0, compare=False)
