"""Two cards as one device."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device, DeviceFaultError, LoadProgress, Stopwatch, Usage
from localspec.backends.gpu.device import PREFILL_ROWS, GpuDevice, for_rows
from localspec.backends.gpu.parallel.link import FastLink, Link, Replay, SafeLink, box_bytes
from localspec.backends.gpu.parallel.placement import Arrangement, CardCapacity, DeviceOptions, arrange
from localspec.program import ops
from localspec.program.operands import Buffer
from localspec.program.parallel.shards import Shards
from localspec.program.recorder import Program
from localspec.program.step_buffers import Span


class LinkedCards:
    """Runs divided programs. The host waits only for the second card, which is made to wait for the first."""

    def __init__(self, cards: Sequence[GpuDevice], shards: Shards, progress: Sequence[LoadProgress]) -> None:
        self.cards, self._shards = cards, shards
        for card, programs, report in zip(cards, shards.programs, progress, strict=True):
            card.place(list(programs.values()), report)
        self.box_bytes = box_bytes(list(shards.programs[0].values()))
        self._exchanges = {
            whole: sum(isinstance(op, ops.Collective) for op in own.ops) for whole, own in shards.programs[0].items()
        }
        self._exchanged = 0
        self._first_done = cards[0].driver.new_event()

    def connect(self, link: Link) -> None:
        self.link = link
        self._replays: dict[Program, dict[int, Replay]] = {}
        for whole in self._exchanges:
            first, second = (
                card.layout.calls[programs[whole]]
                for card, programs in zip(self.cards, self._shards.programs, strict=True)
            )
            caps = sorted(first.keys() | second.keys())
            self._replays[whole] = {
                rows: link.prepare([for_rows(first, rows), for_rows(second, rows)]) for rows in caps
            }

    def run(self, program: Program, span: Span) -> Stopwatch:
        first, second = (card.passing(program, span, self._exchanged) for card in self.cards)
        with first, second as stopwatch:
            for_rows(self._replays[program], span.rows)()
        self._exchanged = (self._exchanged + self._exchanges[program]) % 2**31
        return stopwatch

    def write(self, buffer: Buffer, values: NDArray[Any], start: int) -> None:
        if parts := self._shards.parts.get(buffer):
            for card, part, own in zip(self.cards, parts, np.split(values, [parts[0].shape[1]], axis=1), strict=True):
                card.write(part, own, start)
        else:
            for card in self._holders(buffer):
                card.write(buffer, values, start)

    def read(self, buffer: Buffer, start: int, count: int | None) -> NDArray[Any]:
        if parts := self._shards.parts.get(buffer):
            return np.hstack([card.read(part, start, count) for card, part in zip(self.cards, parts, strict=True)])
        holder = self._holders(buffer)[-1]
        if holder is self.cards[0]:
            return holder.read(buffer, start, count)
        self._join()
        values = holder.read(buffer, start, count)
        self.cards[0].staging.note_idle()
        return values

    def wait(self) -> None:
        self._join()
        self.cards[1].wait()
        self.cards[0].staging.note_idle()

    def _join(self) -> None:
        self.cards[0].driver.record(self._first_done)
        self.cards[1].driver.follow(self._first_done)

    def _holders(self, buffer: Buffer) -> list[GpuDevice]:
        return [card for card in self.cards if buffer in card.layout.buffers.sizes]


class PairDevice(Device):
    """Owns its cards. It settles on a split, or on the first card alone, when it sees the programs."""

    prefill_rows, on_card = PREFILL_ROWS, True

    def __init__(
        self, cards: Sequence[GpuDevice], device_options: DeviceOptions, *, fast: bool, exchange_seconds: float
    ) -> None:
        """`fast` only if that way of exchanging has passed its test on these cards."""
        self.cards, self._device_options, self._fast, self._exchange_seconds = (
            cards,
            device_options,
            fast,
            exchange_seconds,
        )
        self.description = " and ".join(card.description for card in cards)
        self.threads = cards[0].threads
        self._linked: LinkedCards | None = None

    @property
    def cards_in_use(self) -> Sequence[GpuDevice]:
        """Once it is loaded."""
        return self.cards if self._linked else self.cards[:1]

    def usage(self, programs: Sequence[Program]) -> list[Usage]:
        return self._arrange(programs).usages

    def free_memory(self) -> dict[str, int]:
        return self.cards[0].free_memory() | self.cards[1].free_memory()

    def load(self, programs: Sequence[Program], progress: LoadProgress) -> None:
        arrangement = self._arrange(programs)
        if arrangement.split == "one":
            self.cards[1].close()
            self.cards[0].load(programs, progress)
            return
        sizes = [sum(usage.weights.values()) for usage in arrangement.usages]

        def report(card: int, done: int, total: int) -> None:
            progress(sum(sizes[:card]) + done * sizes[card] // max(total, 1), sum(sizes))

        linked = LinkedCards(self.cards, arrangement.shards, [functools.partial(report, card) for card in (0, 1)])
        # A layer split hands over in one direction at a time, which only the safe way's events keep in step.
        fast = self._fast and arrangement.split == "tensor"
        linked.connect((FastLink if fast else SafeLink)(self.cards, linked.box_bytes))
        linked.wait()
        self._linked = linked

    def run(self, program: Program, span: Span) -> Stopwatch:
        return (self._linked or self.cards[0]).run(program, span)

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        (self._linked or self.cards[0]).write(buffer, values, start)

    def read(self, buffer: Buffer, start: int = 0, count: int | None = None) -> NDArray[Any]:
        values = (self._linked or self.cards[0]).read(buffer, start, count)
        self._check_link()
        return values

    def wait(self) -> None:
        (self._linked or self.cards[0]).wait()
        self._check_link()

    def close(self) -> None:
        with ExitStack() as both:
            for card in self.cards:
                both.callback(card.close)
            for card in self.cards:  # one may still be writing into the other's memory
                card.driver.drain()

    def _arrange(self, programs: Sequence[Program]) -> Arrangement:
        capacities = [
            CardCapacity(card.place_name, card.driver.free_bytes(), card.driver.card.compute_units, card.variants)
            for card in self.cards
        ]
        arrangement = arrange(programs, capacities, self._device_options, self._exchange_seconds, fast=self._fast)
        self.description = " and ".join(card.description for card in self.cards[: len(arrangement.usages)])
        if arrangement.split != "one":
            way = "fast" if self._fast and arrangement.split == "tensor" else "safe"
            self.description += f", {arrangement.split} split, {way} exchange"
        return arrangement

    def _check_link(self) -> None:
        if not (self._linked and self._linked.link.failed):
            return
        failed = self._linked.link
        self._linked.wait()
        self._linked.connect(SafeLink(self.cards, self._linked.box_bytes))
        if isinstance(failed, FastLink):
            raise DeviceFaultError(
                "Data between the two cards was damaged or came too late, so this reply was stopped.\n"
                "Later ones go through the host's memory. Set LOCALSPEC_EXCHANGE=safe to start that way."
            )
        raise DeviceFaultError(
            "Data between the two cards was damaged in the host's memory, so this reply was stopped.\n"
            "Check that both are seated well and that memory is not overclocked, or use one card."
        )
