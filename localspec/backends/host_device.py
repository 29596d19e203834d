"""The half of a device that is the same whenever its buffers are host memory and its passes run at once."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from localspec.backends import host
from localspec.backends.device import HOST, Device, Stopwatch, Usage
from localspec.gguf.reader import GgufTensor
from localspec.program.operands import Buffer, WeightRows
from localspec.program.planner import MemoryPlan, aligned
from localspec.program.recorder import Program
from localspec.program.step_buffers import Span


class HostDevice(Device):
    def __init__(self) -> None:
        self.arrays: dict[Buffer, NDArray[Any]] = {}

    def run(self, program: Program, span: Span) -> Stopwatch:
        if not span.fits(program.max_rows):
            raise ValueError(f"{span} is outside a program of {program.max_rows} rows")
        start = time.perf_counter()
        self._execute(program, span)
        return Stopwatch(time.perf_counter() - start)

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        self.arrays[buffer][start : start + len(values)] = values

    def read(self, buffer: Buffer, start: int = 0, count: int | None = None) -> NDArray[Any]:
        return self.arrays[buffer][start:][:count].copy()

    def _usage(self, plan: MemoryPlan, size_of: Callable[[WeightRows], int]) -> Usage:
        weights: Counter[GgufTensor] = Counter()
        for source in plan.matrices:
            weights[source.tensor] += size_of(source)
        buffers = {buffer: buffer.size_bytes for buffer in plan.buffers}
        return Usage(HOST, host.available_memory(), weights, buffers, plan.scratch_bytes)

    def close(self) -> None:
        self.arrays.clear()

    @abstractmethod
    def _execute(self, program: Program, span: Span) -> None: ...

    def _allocate_buffers(self, buffers: Sequence[Buffer]) -> None:
        *starts, total = accumulate((aligned(buffer.size_bytes) for buffer in buffers), initial=0)
        memory = host.allocate(total)
        for buffer, start in zip(buffers, starts, strict=True):
            self.arrays[buffer] = memory[start : start + buffer.size_bytes].view(buffer.dtype).reshape(buffer.shape)
