"""A main device, and another for draft models."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from localspec.backends.device import Device, LoadProgress, Stopwatch, Usage
from localspec.program import ops
from localspec.program.operands import Buffer
from localspec.program.planner import plan_memory
from localspec.program.recorder import Program
from localspec.program.step_buffers import Sampler, Span


class RoutedDevice(Device):
    """Buffers that both use are on both. Drafts reach the main device through the host, which costs a wait."""

    def __init__(self, main: Device, side: Device) -> None:
        self._main, self.side = main, side
        self.threads, self.prefill_rows = main.threads, main.prefill_rows
        self.on_card = main.on_card
        self._on_side: set[Program] = set()
        self._holders: dict[Buffer, list[Device]] = {}
        self._drafted: tuple[Sampler, list[int]] | None = None  # positions that the main device has not heard of
        self._describe()

    def put_on_side(self, programs: Sequence[Program]) -> None:
        self._on_side.update(programs)

    def usage(self, programs: Sequence[Program]) -> list[Usage]:
        usages = [usage for device, own in self._shares(programs) for usage in device.usage(own)]
        self._describe()
        merged: dict[str, Usage] = {}
        for usage in usages:
            merged[usage.place] = merged[usage.place] + usage if usage.place in merged else usage
        return list(merged.values())

    def free_memory(self) -> dict[str, int]:
        return self._main.free_memory()

    def load(self, programs: Sequence[Program], progress: LoadProgress) -> None:
        for device, own in self._shares(programs):
            device.load(own, progress)
            for buffer in plan_memory(own).buffers:
                self._holders.setdefault(buffer, []).append(device)
        self._describe()

    def run(self, program: Program, span: Span) -> Stopwatch:
        if program not in self._on_side:
            self._carry_drafts()
            return self._main.run(program, span)
        if isinstance(last := program.ops[-1], ops.Propose):
            self._drafted = self._drafted or (last.sampler, [])
            self._drafted[1].append(span.position + span.rows)
        return self.side.run(program, span)

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        self._carry_drafts()
        for device in self._holders[buffer]:
            device.write(buffer, values, start)

    def read(self, buffer: Buffer, start: int = 0, count: int | None = None) -> NDArray[Any]:
        self._carry_drafts()
        return self._holders[buffer][0].read(buffer, start, count)

    def wait(self) -> None:
        self.side.wait()
        self._main.wait()

    def close(self) -> None:
        try:
            self.side.close()
        finally:
            self._main.close()

    def _describe(self) -> None:
        self.description = f"{self._main.description}, drafting on {self.side.description}"

    def _shares(self, programs: Sequence[Program]) -> list[tuple[Device, list[Program]]]:
        return [
            (self._main, [program for program in programs if program not in self._on_side]),
            (self.side, [program for program in programs if program in self._on_side]),
        ]

    def _carry_drafts(self) -> None:
        if not self._drafted:
            return
        (sampler, positions), self._drafted = self._drafted, None
        first, count = min(positions), max(positions) + 1 - min(positions)
        self._main.write(sampler.tokens, self.side.read(sampler.tokens, first, count), first)
        [control] = controls = self.side.read(sampler.control)
        self._main.write(sampler.control, controls)  # which says where the draft stopped
        if not control["seeded"] and control["temperature"] > 0:  # only rejection sampling needs the distributions
            self._main.write(sampler.proposals, self.side.read(sampler.proposals, 0, count))
