"""The layout of some programs' weights, buffers and scratch in a card's memory. Working it out needs no card."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.binding import Binder
from localspec.backends.capacity import HostExperts, Usage
from localspec.backends.gpu import packing
from localspec.backends.gpu.calls import Call, Workspace, ceil_div, interface
from localspec.backends.gpu.expert_layers import Area, ExpertLayer, LayerMemory
from localspec.backends.gpu.lowering import lower, row_caps
from localspec.backends.gpu.runtime.driver import ALIGNMENT, Driver, Launch
from localspec.backends.gpu.variants import Variants
from localspec.backends.liveness import note_progress
from localspec.backends.weight_types import require_supported
from localspec.gguf.reader import GgufTensor
from localspec.program.operands import Buffer, Tensor, WeightRows
from localspec.program.planner import aligned, place_by_lifetime, plan_memory
from localspec.program.recorder import Program

TENSORS, WORKSPACES = "tensors", "workspaces"  # the two regions of scratch, which all launch lists share
_SLOT = "one program's weights"


class Pool:
    """Regions of one allocation, each under a key."""

    def __init__(self) -> None:
        self.sizes: dict[Any, int] = {}
        self.addresses: dict[Any, int] = {}

    @property
    def size_bytes(self) -> int:
        return ceil_div(sum(map(aligned, self.sizes.values())), ALIGNMENT) * ALIGNMENT

    def need(self, key: Any, size: int) -> None:
        self.sizes[key] = max(size, self.sizes.get(key, 0))

    def allocate(self, driver: Driver, *, zeroed: bool) -> None:
        if not self.size_bytes:
            return
        address = driver.allocate(self.size_bytes)
        if zeroed:
            driver.zero(address, self.size_bytes)
        self.place(address)

    def place(self, address: int) -> None:
        for key, size in self.sizes.items():
            self.addresses[key] = address
            address += aligned(size)


class PinnedPool(Pool):
    """In the host's memory, where kernels reach it. Each region is pinned by itself, so that no call takes long."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[Any, NDArray[np.uint8]] = {}

    def allocate(self, driver: Driver, *, zeroed: bool) -> None:
        for key, size in self.sizes.items():
            self.arrays[key] = driver.allocate_pinned(size)
            self.addresses[key] = driver.device_address(self.arrays[key])
            if key.area is Area.COUNTS:
                self.arrays[key][:] = 0
            note_progress()


class Layout:
    def __init__(self, programs: Sequence[Program], variants: Variants) -> None:
        self._plan = plan_memory(programs)
        require_supported(self._plan)
        self.calls = {
            program: {rows: lower(program, rows, variants) for rows in row_caps(program)} for program in programs
        }
        self.weights, self.buffers, self.scratch = Pool(), Pool(), Pool()
        self.slots, self.pinned = Pool(), PinnedPool()  # of experts that live in the host's memory
        self.constants: dict[int, NDArray[Any]] = {}  # by id, which is their key among the weights
        self.scratch.need(TENSORS, self._plan.scratch_bytes)
        words = max((program.limits.table_words for program in programs), default=0)
        self.batch = Buffer("batch", np.dtype(np.int32), (words,))  # the table of the pass that is running
        for buffer in (self.batch, *self._plan.buffers):
            self.buffers.need(buffer, buffer.size_bytes)
        self.workspaces: dict[Workspace, int] = {}  # the offset of each
        for calls in (calls for lists in self.calls.values() for calls in lists.values()):
            uses = [self._find_operands(call) for call in calls]
            sizes = {workspace: workspace.size_bytes for workspaces in uses for workspace in workspaces}
            self.scratch.need(WORKSPACES, place_by_lifetime(uses, sizes, self.workspaces))

    def usage(self) -> Usage:
        weights: Counter[GgufTensor] = Counter()
        for key, size in self.weights.sizes.items():
            if isinstance(key, WeightRows | GgufTensor):
                weights[key.tensor if isinstance(key, WeightRows) else key] += size
        buffers = {key: size for key, size in self.buffers.sizes.items() if isinstance(key, Buffer)}
        total = self.weights.size_bytes + self.buffers.size_bytes + self.scratch.size_bytes
        total += ALIGNMENT * bool(self.slots.sizes)  # the most that the slots' allocation is rounded up by
        experts = HostExperts(tuple((key.layer.experts, key.layer.record_bytes) for key in self.slots.sizes))
        return Usage(weights, buffers, total - weights.total() - sum(buffers.values()), experts)

    def pinned_for(self, area: Area) -> dict[ExpertLayer, NDArray[np.uint8]]:
        return {key.layer: array for key, array in self.pinned.arrays.items() if key.area is area}

    def allocate(self, driver: Driver) -> None:
        for pool in (self.weights, self.buffers, self.scratch, self.slots, self.pinned):
            pool.allocate(driver, zeroed=pool is self.buffers)

    def address_of(self, operand: object) -> int:
        match operand:
            case Tensor():
                return self.scratch.addresses[TENSORS] + self._plan.offsets[operand]
            case Workspace():
                return self.scratch.addresses[WORKSPACES] + self.workspaces[operand]
            case Buffer():
                return self.buffers.addresses[operand]
            case LayerMemory():
                return self._pool_of(operand).addresses[operand] + operand.offset
        return self.weights.addresses[id(operand) if isinstance(operand, np.ndarray) else operand]

    def launch(self, call: Call) -> Launch:
        ffi = interface()
        binder = Binder(ffi, self.address_of, packing.expert_bytes)
        struct = ffi.new(
            f"{call.struct}*", binder.bind(call.arguments | {"batch": self.batch}, ffi.typeof(call.struct))
        )
        x, y, z = (*call.grid, 1, 1)[:3]
        return Launch(call.kernel, (x, y, z), call.threads, bytes(ffi.buffer(struct)))

    def _pool_of(self, memory: LayerMemory) -> Pool:
        return {Area.RECORDS: self.pinned, Area.COUNTS: self.pinned, Area.SLOTS: self.slots}.get(
            memory.area, self.buffers
        )

    def _find_operands(self, call: Call) -> list[Workspace]:
        """Makes room for the launch's weights, and returns its workspaces."""
        workspaces = list(call.reaches)

        def find(operand: object) -> int:
            match operand:
                case Workspace():
                    workspaces.append(operand)
                case WeightRows():
                    self.weights.need(operand, packing.packed_bytes(operand))
                case LayerMemory():
                    self._pool_of(operand).need(operand, max(operand.size_bytes, 1))
                case GgufTensor():
                    self.weights.need(operand, operand.data.size)
                case np.ndarray():
                    self.constants[id(operand)] = operand
                    self.weights.need(id(operand), operand.nbytes)
            return 0

        Binder(interface(), find, packing.expert_bytes).bind(call.arguments, interface().typeof(call.struct))
        return workspaces


class StreamedLayout(Layout):
    """The programs' weights take turns in one slot of the scratch."""

    def __init__(self, programs: Sequence[Program], variants: Variants) -> None:
        super().__init__(programs, variants)
        self.weights, self.weights_of = Pool(), {program: Pool() for program in programs}
        for program, pool in self.weights_of.items():
            with self.holding(program):
                for call in self.calls[program][program.max_rows]:
                    self._find_operands(call)
            self.scratch.need(_SLOT, pool.size_bytes)

    @property
    def slot(self) -> int:
        return self.scratch.addresses[_SLOT]

    def allocate(self, driver: Driver) -> None:
        super().allocate(driver)
        for pool in self.weights_of.values():
            pool.place(self.slot)

    @contextmanager
    def holding(self, program: Program) -> Iterator[None]:
        """Meanwhile, the weights are that program's."""
        none, self.weights = self.weights, self.weights_of[program]
        try:
            yield
        finally:
            self.weights = none
