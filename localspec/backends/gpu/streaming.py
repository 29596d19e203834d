"""A card for long programs that run seldom. Their weights stay in the host's memory, and it has room for one's."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import LoadProgress, Stopwatch
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.layout import StreamedLayout
from localspec.backends.gpu.packing import Packer
from localspec.backends.gpu.runtime.driver import OutOfMemoryError
from localspec.backends.placement import Placement
from localspec.program.batch import Batch
from localspec.program.recorder import Program


class _PinnedWeights:
    """Takes the place of a card's staging area, with offsets for addresses."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.memory = memory

    def upload(self, address: int, size: int, fill: Callable[[NDArray[np.uint8]], object]) -> None:
        fill(self.memory[address : address + size])

    def write(self, address: int, values: NDArray[Any]) -> None:
        self.memory[address : address + values.nbytes] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)


class StreamedGpu(GpuDevice):
    """Loading takes none of the card's memory. A program's weights cross the bus before each run of its passes."""

    layout: StreamedLayout

    def lay_out(self, programs: Sequence[Program]) -> StreamedLayout:
        return StreamedLayout(programs, self.variants)

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        self.layout = self.lay_out(placement.programs)
        self.driver.load_kernels(self.safe, self.stepped_down)
        self._weights: dict[Program, NDArray[np.uint8]] = {}
        self._on_card: Program | None = None
        done, total = 0, sum(pool.size_bytes for pool in self.layout.weights_of.values())
        with closing(Packer(self.threads)) as packer:
            for program, pool in self.layout.weights_of.items():
                self._weights[program] = self.driver.allocate_pinned(pool.size_bytes)
                pool.place(0)
                self._pack_weights(packer, pool, _PinnedWeights(self._weights[program]), lambda _: None)
                progress(done := done + pool.size_bytes, total)

    def allocate_deferred(self) -> None:
        if self._prepared:
            return
        if (needed := self.layout.usage().total_bytes) > (free := self.driver.free_bytes()):
            raise OutOfMemoryError(
                f"{self.driver.card} has {free >> 20:,} MiB free, and the vision tower needs {needed >> 20:,}.\n"
                "Use a shorter context (-c) or a lower --image-max-tokens, or close other programs."
            )
        self._allocate()
        for program in self.layout.calls:
            with self.layout.holding(program):
                self._prepare_lists(program)

    def run(self, program: Program, batch: Batch) -> Stopwatch:
        if program is not self._on_card:
            self.driver.upload(self.layout.slot, self._weights[program])
            self._on_card = program
        return super().run(program, batch)
