"""The half of a device that is the same whenever its buffers are host memory and its passes run at once."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from localspec.backends import host
from localspec.backends.capacity import HOST, Capacities, Capacity, Usage
from localspec.backends.device import Device, Download, Stopwatch
from localspec.program.batch import Batch
from localspec.program.operands import Buffer, Region, WeightRows
from localspec.program.planner import MemoryPlan, aligned, plan_memory
from localspec.program.recorder import Program


class HostDevice(Device):
    prefill_rows: int

    def __init__(self) -> None:
        self.arrays: dict[Buffer, NDArray[Any]] = {}

    def capacities(self) -> Capacities:
        return Capacities([Capacity(HOST, self.description, host.available_memory(), self.prefill_rows, self._usage)])

    def run(self, program: Program, batch: Batch) -> Stopwatch:
        batch.check(program.limits)
        start = time.perf_counter()
        self._execute(program, batch)
        return Stopwatch(time.perf_counter() - start)

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        self.arrays[buffer][start : start + len(values)] = values

    def read_many(self, regions: Sequence[Region]) -> list[NDArray[Any]]:
        return [self.arrays[buffer][start:][:count].copy() for buffer, start, count in regions]

    def copy_to_host(self, regions: Sequence[Region]) -> Download:
        return self.read_many(regions).copy

    def copy_from_host(self, regions: Sequence[Region], arrays: Sequence[NDArray[Any]]) -> None:
        list(self._copiers.map(lambda region, values: self.write(region[0], values, region[1]), regions, arrays))

    def close(self) -> None:
        self.arrays.clear()

    @abstractmethod
    def _execute(self, program: Program, batch: Batch) -> None: ...

    @cached_property
    def _copiers(self) -> ThreadPoolExecutor:
        """Most of a restore's time goes on faulting in the KV cache's memory, which all cores can share."""
        return ThreadPoolExecutor(self.threads, "copier")

    def _weight_bytes(self, plan: MemoryPlan) -> dict[WeightRows, int]:
        """Of each matrix that the device must keep a packed copy of."""
        return {}

    def _usage(self, programs: Sequence[Program]) -> Usage:
        plan = plan_memory(programs)
        weights = Counter({table.tensor: table.tensor.data.size for table in plan.tables})
        for source, size in self._weight_bytes(plan).items():
            weights[source.tensor] += size
        return Usage(weights, {buffer: buffer.size_bytes for buffer in plan.buffers}, plan.scratch_bytes)

    def _allocate(self, plan: MemoryPlan) -> None:
        """The buffers, and a copy of each table, since passes read those as the file stores them."""
        for tensor in {table.tensor for table in plan.tables}:
            tensor.keep_in_memory()
        *starts, total = accumulate((aligned(buffer.size_bytes) for buffer in plan.buffers), initial=0)
        memory = host.allocate(total)
        for buffer, start in zip(plan.buffers, starts, strict=True):
            self.arrays[buffer] = memory[start : start + buffer.size_bytes].view(buffer.dtype).reshape(buffer.shape)
