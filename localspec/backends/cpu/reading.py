"""Finds the way of reading weights that this processor is fastest at, which differs between processors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from localspec.program import ops
from localspec.program.operands import Matrix
from localspec.program.recorder import Program

Step = TypeVar("Step")


class Reading(NamedTuple):
    streams: int
    prefetch_bytes: int


READINGS = (Reading(4, 768), Reading(2, 3072))
# A loop that only reads has more ways open to it.
BARE_READINGS = (*READINGS, Reading(1, 3072), Reading(2, 1024), Reading(8, 1024))
TRIAL_BYTES = 512 << 20  # well beyond a processor's caches


def trial_ops(program: Program) -> list[int]:
    """The places of its first matmuls, which write only to scratch memory. None if a cache could hold them all."""
    places, size = [], 0
    for place, op in enumerate(program.ops):
        if isinstance(op, ops.Project | ops.Swiglu):
            places.append(place)
            size += sum(matrix.source.size_bytes for matrix in op.operands(Matrix))
            if size >= TRIAL_BYTES:
                return places
    return []


def fastest_reading(steps: Sequence[Step], seconds: Callable[[Step, Reading], float]) -> Reading:
    """The ways take turns from step to step, and each step counts with its best time, so noise favours neither."""
    best: dict[Reading, list[float]] = {reading: [float("inf")] * len(steps) for reading in READINGS}
    for turn in range(2 * len(READINGS)):
        for index, step in enumerate(steps):
            reading = READINGS[(index + turn) % len(READINGS)]
            best[reading][index] = min(best[reading][index], seconds(step, reading))
    return min(READINGS, key=lambda reading: sum(best[reading]))
