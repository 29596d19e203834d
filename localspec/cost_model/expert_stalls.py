"""The time for which a pass waits for experts to cross the bus."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from localspec.backends.gpu.expert_layers import ExpertLayer
from localspec.backends.placement import BUS_BYTES_A_SECOND, CARD_BYTES_A_SECOND
from localspec.cost_model.rates import UNFAVOURABLE
from localspec.program import ops
from localspec.program.operands import Matrix
from localspec.program.recorder import Program

# Bytes a second over sixteen lanes, as others have measured on an R9700 and on an RTX 5090.
BUSES = {"PCIe 4": BUS_BYTES_A_SECOND, "PCIe 5": 56e9}
GUESS_SECONDS = 2 * UNFAVOURABLE.launch  # assumed, of guess_experts with its own work


def experts_of(program: Program) -> list[ops.Experts]:
    return [op for op in program.ops if isinstance(op, ops.Experts)]


@dataclass(frozen=True)
class LayerBytes:
    """Means over a program's layers."""

    gated: float  # of one expert's gate and up
    down: float
    dense: float  # of the matrices outside the experts

    @classmethod
    def of(cls, program: Program) -> Self:
        layers = experts_of(program)
        *_, gated, record = np.mean([ExpertLayer.of(op).starts for op in layers], axis=0)
        others = (op for op in takewhile(lambda op: op is not layers[-1], program.ops) if op not in layers)
        dense = sum(matrix.source.size_bytes for op in others for matrix in op.operands(Matrix))
        return cls(gated, record - gated, dense / len(layers))

    def stall_seconds(self, bus: float, needed: ArrayLike, misses: ArrayLike, prefetched: ArrayLike = 0) -> float:
        """Summed over arrays of layers' distinct experts. A GEMV hides the fetch that it carries, while it lasts."""
        needed, misses, prefetched = (np.asarray(each) for each in (needed, misses, prefetched))
        downs = misses * self.down / bus - needed * self.gated / CARD_BYTES_A_SECOND
        guesses = prefetched * (self.gated + self.down) / bus - (self.dense + needed * self.down) / CARD_BYTES_A_SECOND
        return float(np.sum(misses * self.gated / bus + downs.clip(0) + guesses.clip(0)))
