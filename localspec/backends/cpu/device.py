"""Runs each pass as one call into the native kernels."""

import hashlib
import re
import time
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from localspec.backends.binding import Binder
from localspec.backends.cpu.library import Library, instruction_sets, open_installed, start_pool
from localspec.backends.cpu.reading import (
    BARE_READINGS,
    PREFETCHING,
    READINGS,
    TRIAL_ROWS,
    Reading,
    fastest_reading,
    trial_ops,
)
from localspec.backends.cpu.stored_rows import stored_rows
from localspec.backends.device import LoadProgress
from localspec.backends.host import allocate
from localspec.backends.host_device import HostDevice
from localspec.backends.placement import Placement
from localspec.backends.weight_types import require_supported
from localspec.errors import LocalspecError
from localspec.gguf.dequantize import grid_ranks
from localspec.gguf.reader import GgufTensor
from localspec.program.batch import Batch, Span
from localspec.program.operands import PANEL_ROWS, Buffer, Tensor, WeightRows
from localspec.program.planner import MemoryPlan, aligned, plan_memory
from localspec.program.recorder import Program

_PACK_STEP_BYTES = 32 << 20  # of the file, which is all of it that is resident while it is being repacked


class CpuDevice(HostDevice):
    prefill_rows = 128

    def __init__(self, library: Library, threads: int) -> None:
        super().__init__()
        self.description = f"cpu ({library.name}, {threads} thread{'s' * (threads > 1)})"
        self.threads = threads
        self._library, self._ffi, self._calls = library, library.ffi, library.calls
        self._pool = start_pool(library, threads)
        self._packed: dict[WeightRows, NDArray[np.uint8]] = {}
        self._programs: dict[Program, Any] = {}  # the array of ops that ls_run takes
        self._arguments: list[Any] = []  # owns the structs that those point to

    @classmethod
    def for_instruction_set(cls, name: str | None, threads: int) -> Self:
        """None takes the best that this processor runs."""
        usable = instruction_sets()
        if name is not None and name not in usable:
            raise LocalspecError(f"This processor cannot run kernels named {name!r}. It runs: {', '.join(usable)}.")
        return cls(open_installed(name or usable[-1]), threads)

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        programs = placement.programs
        self._plan = plan = plan_memory(programs)
        *starts, weight_bytes = accumulate(self._weight_bytes(plan).values(), initial=0)
        self._allocate(plan)
        self._scratch = allocate(plan.scratch_bytes, huge_pages=True)
        self._weights = weights = allocate(weight_bytes, huge_pages=True)
        self._packed = {source: weights[start:] for source, start in zip(plan.matrices, starts, strict=True)}
        self._programs = {program: self._bind(program) for program in programs}
        workspace_bytes = max(
            self._calls.ls_workspace_bytes(ops, len(ops), program.max_rows) for program, ops in self._programs.items()
        )
        self._workspace = self._ffi.from_buffer(allocate(workspace_bytes, huge_pages=True))
        self._pack_weights(progress)
        self._choose_readings()

    def for_vision(self, placement: Placement) -> "CpuDevice":
        return CpuDevice(self._library, self.threads)

    def read_bandwidth(self) -> float:
        """The best of several ways to read, since processors differ in how many streams they need."""

        def seconds(reading: Reading) -> float:
            start = time.perf_counter()
            self._calls.ls_read_through(self._pool, self._library.pointer(self._weights), self._weights.size, reading)
            return time.perf_counter() - start

        return self._weights.size / min(map(seconds, BARE_READINGS))

    def arithmetic(self, *, drafting: bool = False) -> object:
        return hashlib.sha256(self._library.path.read_bytes()).hexdigest()

    def close(self) -> None:
        super().close()
        self._programs.clear()
        self._packed.clear()
        self._weights = np.empty(0, np.uint8)
        self._ffi.release(self._pool)

    def _execute(self, program: Program, batch: Batch) -> None:
        ops = self._programs[program]
        self._run_ops(ops, len(ops), batch.table(program.limits))

    def _run_ops(self, ops: Any, count: int, table: NDArray[np.int32]) -> None:
        self._calls.ls_run(self._pool, ops, count, self._ffi.from_buffer("ls_batch*", table), self._workspace)

    def _choose_readings(self) -> None:
        def seconds(table: NDArray[np.int32], op: Any, reading: Reading) -> float:
            self._calls.ls_set_readings(reading, reading)
            start = time.perf_counter()
            self._run_ops(op, 1, table)
            return time.perf_counter() - start

        for program, ops in self._programs.items():
            if places := trial_ops(program):
                steps, chosen = [ops + place for place in places], []
                for rows, readings in ((1, READINGS), (min(TRIAL_ROWS, program.max_rows), PREFETCHING)):
                    table = Batch(Span(0, rows)).table(program.limits)
                    chosen.append(fastest_reading(readings, steps, partial(seconds, table)))
                self._calls.ls_set_readings(*chosen)
                return

    def _bind(self, program: Program) -> Any:
        binder = Binder(self._ffi, self._address_of, self._expert_bytes)
        ops = self._ffi.new("ls_op[]", len(program.ops))
        for slot, op in zip(ops, program.ops, strict=True):
            name = "ls" + re.sub("(?=[A-Z])", "_", type(op).__name__).lower()
            self._arguments.append(self._ffi.new(f"{name}*", binder.bind(op, self._ffi.typeof(name))))
            slot.kind, slot.arguments = getattr(self._calls, name.upper()), self._arguments[-1]
        return ops

    def _expert_bytes(self, source: WeightRows) -> int:
        return aligned(self._calls.ls_packed_bytes(source.tensor.type, len(source.rows), source.inputs))

    def _weight_bytes(self, plan: MemoryPlan) -> dict[WeightRows, int]:
        require_supported(plan)
        return {source: source.experts * self._expert_bytes(source) for source in plan.matrices}

    def _pack_weights(self, progress: LoadProgress) -> None:
        pointer, pack = self._library.pointer, self._calls.ls_pack
        done, total = 0, sum(source.size_bytes for source in self._packed)
        for source, packed in self._packed.items():
            tensor, outputs = source.tensor, len(source.rows)
            step = max(1, _PACK_STEP_BYTES // (source.row_bytes * PANEL_ROWS)) * PANEL_ROWS
            grid = pointer(grid_ranks(tensor.type))
            for first in range(0, outputs, step):
                count = min(step, outputs - first)
                for expert in range(source.experts):
                    out = pointer(packed[expert * self._expert_bytes(source) :])
                    with stored_rows(self._library, self._pool, source, expert, first, count) as rows:
                        pack(self._pool, tensor.type, outputs, source.inputs, rows, grid, first, count, out)
                done += source.experts * count * source.row_bytes
                progress(done, total)

    def _address_of(self, operand: object) -> int:
        array: NDArray[Any]
        match operand:
            case Tensor():
                array = self._scratch[self._plan.offsets[operand] :]
            case Buffer():
                array = self.arrays[operand]
            case WeightRows():
                array = self._packed[operand]
            case GgufTensor():
                array = operand.data
            case np.ndarray() if operand.flags.c_contiguous and (
                operand.dtype in (np.float32, np.uint8) or operand.dtype.fields
            ):
                array = operand
            case _:
                raise TypeError(f"{operand!r} has no address")
        return int(array.ctypes.data)
