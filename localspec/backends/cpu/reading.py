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


PREFETCHING = (Reading(4, 768), Reading(4, 3072), Reading(2, 1024), Reading(2, 3072))
# A processor's own prefetcher may do better alone, but only where little arithmetic comes between the loads.
READINGS = (*PREFETCHING, Reading(4, 0))
# A loop that only reads has more ways open to it.
BARE_READINGS = (*READINGS, Reading(1, 3072), Reading(8, 1024))
TRIAL_BYTES = 512 << 20  # well beyond a processor's caches
TRIAL_ROWS = 4  # stands for a verify pass: arithmetic between the loads changes which way is fastest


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


def fastest_reading(
    readings: Sequence[Reading], steps: Sequence[Step], seconds: Callable[[Step, Reading], float]
) -> Reading:
    """The ways take turns from step to step, and each step counts with its best time, so noise favours none."""
    best: dict[Reading, list[float]] = {reading: [float("inf")] * len(steps) for reading in readings}
    for turn in range(2 * len(readings)):
        for index, step in enumerate(steps):
            reading = readings[(index + turn) % len(readings)]
            best[reading][index] = min(best[reading][index], seconds(step, reading))
    return min(readings, key=lambda reading: sum(best[reading]))
