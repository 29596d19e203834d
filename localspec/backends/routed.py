"""The target's device and a draft model's, as one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from localspec.backends.capacity import Capacities
from localspec.backends.device import (
    Device,
    Download,
    ExpertCounts,
    LoadProgress,
    Stopwatch,
    WriteMasks,
    gather_downloads,
)
from localspec.backends.placement import Placement
from localspec.program.batch import Batch
from localspec.program.operands import Buffer, Region
from localspec.program.planner import plan_memory
from localspec.program.recorder import Program


class RoutedDevice(Device):
    """A buffer that both use is written on both, and read from the main one."""

    def __init__(self, main: Device, draft: Device) -> None:
        self._main, self._draft = main, draft
        self.threads, self.split_options = main.threads, main.split_options
        self.asynchronous = main.asynchronous and draft.asynchronous
        self._holders: dict[Buffer, list[Device]] = {}

    def capacities(self) -> Capacities:
        return replace(self._main.capacities(), draft=self._draft.capacities().ranks[0])

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        assert placement.draft
        self._drafting = set(placement.draft.programs)
        for device, own in ((self._main, placement), (self._draft, placement.draft)):
            device.load(own, progress)
            for buffer in plan_memory(own.programs).buffers:
                self._holders.setdefault(buffer, []).append(device)
        self.description = f"{self._main.description}, drafting on {self._draft.description}"

    def for_vision(self, placement: Placement) -> Device:
        return self._main.for_vision(placement)

    def run(self, program: Program, batch: Batch) -> Stopwatch:
        return (self._draft if program in self._drafting else self._main).run(program, batch)

    def run_masked(
        self, program: Program, batch: Batch, drafts: Sequence[Region], write_masks: WriteMasks
    ) -> Stopwatch:
        return self._main.run_masked(program, batch, drafts, write_masks)

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        for device in self._holders[buffer]:
            device.write(buffer, values, start)

    def read_many(self, regions: Sequence[Region]) -> list[NDArray[Any]]:
        return self._gather(regions, lambda device, own: device.read_many(own).copy)()

    def open_copy_stream(self, staging_bytes: int) -> None:
        self._main.open_copy_stream(staging_bytes)
        self._draft.open_copy_stream(0)

    def copy_to_host(self, regions: Sequence[Region]) -> Download:
        return self._gather(regions, lambda device, own: device.copy_to_host(own))

    def copy_from_host(self, regions: Sequence[Region], arrays: Sequence[NDArray[Any]]) -> None:
        for device in (self._main, self._draft):
            if own := [index for index, (buffer, _, _) in enumerate(regions) if device in self._holders[buffer]]:
                device.copy_from_host([regions[index] for index in own], [arrays[index] for index in own])

    def join_copies(self) -> None:
        self._main.join_copies()
        self._draft.join_copies()

    def arithmetic(self, *, drafting: bool = False) -> object:
        return (self._draft if drafting else self._main).arithmetic()

    def receive_drafts(self, regions: Sequence[Region]) -> None:
        """Through the host, which costs a wait."""
        for (buffer, start, _), values in zip(regions, self._draft.read_many(regions), strict=True):
            self._main.write(buffer, values, start)

    def wait(self) -> None:
        self._draft.wait()
        self._main.wait()

    def expert_counts(self) -> ExpertCounts:
        return self._main.expert_counts()

    def close(self) -> None:
        try:
            self._draft.close()
        finally:
            self._main.close()

    def _gather(self, regions: Sequence[Region], fetch: Callable[[Device, list[Region]], Download]) -> Download:
        return gather_downloads([(self._holders[region[0]][0], region) for region in regions], fetch)
