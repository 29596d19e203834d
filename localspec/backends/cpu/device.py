"""Runs each pass as one call into the native kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from localspec.backends.cpu.binding import BoundProgram
from localspec.backends.cpu.library import Library, instruction_sets, open_installed
from localspec.backends.device import LoadProgress
from localspec.backends.host import allocate, require_memory
from localspec.backends.host_device import HostDevice
from localspec.errors import LocalspecError
from localspec.files.gguf_file import GgufTensor
from localspec.program.operands import Buffer, Matrix, Tensor
from localspec.program.planner import aligned, plan_memory
from localspec.program.recorder import Program
from localspec.program.round_state import Span

_PANEL_ROWS = 64
_PACK_STEP_BYTES = 32 << 20  # of the file, which is all of it that is resident while it is being repacked


class CpuDevice(HostDevice):
    prefill_rows = 128

    def __init__(self, library: Library, threads: int) -> None:
        super().__init__()
        self.description = f"cpu ({library.name}, {threads} thread{'s' * (threads > 1)})"
        self.threads = threads
        self._library, self._ffi, self._calls = library, library.ffi, library.calls
        pool = self._calls.ls_pool_create(threads)
        if not pool:
            raise LocalspecError(f"The system refused to start {threads} threads. Ask for fewer with -t.")
        self._pool = self._ffi.gc(pool, self._calls.ls_pool_destroy)
        self._packed: dict[GgufTensor, NDArray[np.uint8]] = {}
        self._programs: dict[Program, BoundProgram] = {}

    @classmethod
    def for_instruction_set(cls, name: str | None, threads: int) -> Self:
        """None takes the best that this processor runs."""
        usable = instruction_sets()
        if name is not None and name not in usable:
            raise LocalspecError(f"This processor cannot run kernels named {name!r}. It runs: {', '.join(usable)}.")
        return cls(open_installed(name or usable[-1]), threads)

    def load(self, programs: Sequence[Program], progress: LoadProgress) -> None:
        self._plan = plan = plan_memory(programs)
        for tensor in {tensor for program in programs for op in program.ops for tensor in op.operands(GgufTensor)}:
            if not self._packed_bytes(tensor):
                raise LocalspecError(
                    f"The tensor {tensor.name} is of type {tensor.type.name}, which the cpu back end cannot run.\n"
                    "Use a file in another quantization, such as Q8_0 or Q4_K_M."
                )
        *starts, weight_bytes = accumulate((aligned(self._packed_bytes(each)) for each in plan.matrices), initial=0)
        require_memory(weight_bytes, sum(buffer.size_bytes for buffer in plan.buffers) + plan.scratch_bytes)

        self._allocate_buffers(plan.buffers)
        self._scratch = allocate(plan.scratch_bytes, huge_pages=True)
        weights = allocate(weight_bytes, huge_pages=True)
        self._packed = {tensor: weights[start:] for tensor, start in zip(plan.matrices, starts, strict=True)}
        self._programs = {program: BoundProgram(program, self._library, self._address_of) for program in programs}
        workspace_bytes = max(
            self._calls.ls_workspace_bytes(bound.ops, len(bound.ops), program.max_rows)
            for program, bound in self._programs.items()
        )
        self._workspace = self._ffi.from_buffer(allocate(workspace_bytes, huge_pages=True))
        self._pack_weights(progress)

    def close(self) -> None:
        super().close()
        self._programs.clear()
        self._packed.clear()
        self._ffi.release(self._pool)

    def _execute(self, program: Program, span: Span) -> None:
        ops = self._programs[program].ops
        self._calls.ls_run(self._pool, ops, len(ops), self._ffi.new("ls_span*", vars(span)), self._workspace)

    def _packed_bytes(self, tensor: GgufTensor) -> int:
        return int(self._calls.ls_packed_bytes(tensor.type, *tensor.shape))

    def _pack_weights(self, progress: LoadProgress) -> None:
        done, total = 0, sum(tensor.data.size for tensor in self._packed)
        for tensor, packed in self._packed.items():
            outputs, width = tensor.shape
            row_bytes = tensor.data.size // outputs
            step = max(1, _PACK_STEP_BYTES // (row_bytes * _PANEL_ROWS)) * _PANEL_ROWS
            source, target = (self._ffi.from_buffer("uint8_t[]", array) for array in (tensor.data, packed))
            for first in range(0, outputs, step):
                count = min(step, outputs - first)
                self._calls.ls_pack(self._pool, tensor.type, outputs, width, source, first, count, target)
                tensor.release(0, (first + count) * row_bytes)
                done += count * row_bytes
                progress(done, total)

    def _address_of(self, operand: object) -> int:
        array: NDArray[Any]
        match operand:
            case Tensor():
                array = self._scratch[self._plan.offsets[operand] :]
            case Buffer():
                array = self.arrays[operand]
            case Matrix():
                array = self._packed[operand.weight]
            case GgufTensor():
                array = operand.data
            case np.ndarray() if operand.flags.c_contiguous and operand.dtype == np.float32:
                array = operand
            case _:
                raise TypeError(f"{operand!r} has no address")
        return int(array.ctypes.data)
