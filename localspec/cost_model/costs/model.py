"""What a launch costs, given its work. Each family of kernels registers its measures here."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from functools import cache
from typing import Self

from localspec.backends.gpu import modules
from localspec.backends.gpu.calls import Call, ceil_div
from localspec.backends.placement import CARD_BYTES_A_SECOND
from localspec.cost_model.machine_code import read_metadata
from localspec.program.batch import Batch, Span

BYTES_A_SECOND, CYCLES_A_SECOND, LAUNCH_SECONDS = CARD_BYTES_A_SECOND, 2.5e9, 4.5e-6
SIMDS = 128
LATENCY_CYCLES = 500  # of a load from VRAM: others have measured 206 ns

# A workgroup lives on one pair of compute units.
_PAIR_SIMDS, _PAIR_LDS_BYTES = 4, 128 << 10
_PAIRS = SIMDS // _PAIR_SIMDS
_SIMD_WAVES, _SIMD_REGISTERS, _REGISTER_STEP = 16, 1536, 24


@dataclass(frozen=True)
class Cost:
    read_bytes: int
    written_bytes: int
    cycles: float  # that the busiest SIMD spends issuing, or that one wave takes, if that is more
    waves: float  # that a SIMD holds at once, on average

    @property
    def seconds(self) -> float:
        moving = (self.read_bytes + self.written_bytes) / BYTES_A_SECOND
        return LAUNCH_SECONDS + max(moving, self.cycles / CYCLES_A_SECOND)


@dataclass(frozen=True)
class Work:
    read_bytes: int
    written_bytes: int
    groups: int  # workgroups that do not exit at once
    cycles: float = 0  # of all their waves together
    wave_cycles: float = 0  # of one wave, waits included. It bounds a launch with too few waves to hide them

    @classmethod
    def of_all(cls, parts: Iterable[Self]) -> Self:
        """Of sequences that each have workgroups of their own."""
        read, written, groups, cycles, wave_cycles = zip(*map(astuple, parts), strict=True)
        return cls(sum(read), sum(written), sum(groups), sum(cycles), max(wave_cycles))


Measure = Callable[[Call, Batch], Work]

_MEASURES: dict[str, Measure] = {}


def cost_of(call: Call, *spans: Span) -> Cost:
    """In a pass of these sequences."""
    work = _MEASURES[call.kernel](call, Batch(*spans))
    waves = call.threads // 32
    busiest_pair = work.cycles / work.groups * ceil_div(work.groups, _PAIRS)
    resident = min(work.groups, _PAIRS * groups_a_pair(call.kernel, waves)) * waves
    cycles = max(busiest_pair / min(waves, _PAIR_SIMDS), work.wave_cycles)
    return Cost(work.read_bytes, work.written_bytes, cycles, resident / SIMDS)


@cache
def groups_a_pair(kernel: str, waves: int) -> int:
    """The workgroups that fit in the registers and the LDS of a pair of compute units."""
    info = read_metadata(modules.code_object_path(modules.ARCHITECTURES[0], safe=False))[kernel]
    a_simd = min(_SIMD_WAVES, _SIMD_REGISTERS // (ceil_div(info[".vgpr_count"], _REGISTER_STEP) * _REGISTER_STEP))
    return min(a_simd * _PAIR_SIMDS // waves, _PAIR_LDS_BYTES // max(1, info[".group_segment_fixed_size"]))


def measures(*kernels: str) -> Callable[[Measure], Measure]:
    def register(measure: Measure) -> Measure:
        _MEASURES.update(dict.fromkeys(kernels, measure))
        return measure

    return register
