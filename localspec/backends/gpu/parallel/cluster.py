"""One or more cards as one device."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.capacity import Capacities, LinkSpeed, Transport
from localspec.backends.device import (
    Device,
    DeviceFaultError,
    Download,
    ExpertCounts,
    LoadProgress,
    Stopwatch,
    WriteMasks,
    gather_downloads,
)
from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.device import GpuDevice, for_rows
from localspec.backends.gpu.lowering import cut_at_verify
from localspec.backends.gpu.parallel.link import Link, Replay
from localspec.backends.placement import Placement, SplitOptions
from localspec.program.batch import Batch
from localspec.program.operands import Buffer, Region
from localspec.program.recorder import Program


class Cluster(Device):
    """Owns its cards, by rank. The host waits for the last, whose stream waits for its vendor's other cards."""

    asynchronous = True

    def __init__(
        self,
        cards: Iterable[GpuDevice],
        split_options: SplitOptions = Device.split_options,
        *,
        transport: Transport = "safe",
        link_speed: LinkSpeed = Capacities.link_speed,
    ) -> None:
        """`cards` may open them one by one. Test the transport first: loading enables any peer access it needs."""
        self.cards: list[GpuDevice] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.cards.extend(cards)
            on_failure.pop_all()
        self.threads, self.split_options = self.cards[0].threads, split_options
        self._transport, self._link_speed = transport, link_speed
        self._link: Link | None = None
        self._collectives_run = 0

    def capacities(self) -> Capacities:
        ranks = [card.capacities(fast_link=self._transport == "fast").ranks[0] for card in self.cards]
        return Capacities(ranks, None, self._transport, self._link_speed)

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        """Closes the cards that the placement leaves out."""
        self._shards, world = placement.shards, len(placement.shards.programs)
        for card in self.cards[world:]:
            card.close()
        self.cards, self._transport = self.cards[:world], placement.capacities.transport
        self.description = placement.describe(self.capacities())
        self._split = placement.split
        self._done = [card.driver.new_event() for card in self.cards[:-1]]
        if world == 1:
            return self.cards[0].load(placement, progress)
        sizes = (sum(usage.weights.values()) + usage.experts.total_bytes for usage in placement.usages)
        starts = list(accumulate(sizes, initial=0))

        def report(rank: int, done: int, total: int) -> None:
            progress(starts[rank] + done * (starts[rank + 1] - starts[rank]) // max(total, 1), starts[-1])

        for rank, card in enumerate(self.cards):
            card.take_share(placement, rank)
            card.upload(list(self._shards.programs[rank].values()), functools.partial(report, rank))
        self.connect(Link(self.cards, self._transport))
        return self.wait()

    def for_vision(self, placement: Placement) -> Device:
        [card] = (each for each in self.cards if each.memory == placement.capacities.ranks[0].memory)
        return card.for_vision(placement)

    def connect(self, link: Link) -> None:
        self._link = link
        self._replays: dict[Program, dict[int, Replay]] = defaultdict(dict)
        self._masked: dict[Program, dict[int, list[Replay]]] = defaultdict(dict)  # the same lists, cut at Verify
        for whole in self._shards.programs[0]:
            lists = [card.layout.calls[own[whole]] for card, own in zip(self.cards, self._shards.programs, strict=True)]
            for rows in {rows for calls in lists for rows in calls}:
                by_rank = [for_rows(calls, rows) for calls in lists]
                self._replays[whole][rows] = link.prepare(self._framed(by_rank), rows)
                if whole.verifies:
                    parts = zip(*map(cut_at_verify, by_rank), strict=True)
                    self._masked[whole][rows] = [link.prepare(self._framed(part), rows) for part in parts]

    def run(self, program: Program, batch: Batch) -> Stopwatch:
        if not self._link:
            return self.cards[0].run(program, batch)
        return self._queue(program, batch, for_rows(self._replays[program], batch.rows))

    def run_masked(
        self, program: Program, batch: Batch, drafts: Sequence[Region], write_masks: WriteMasks
    ) -> Stopwatch:
        if not self._link:
            return self.cards[0].run_masked(program, batch, drafts, write_masks)
        forward, verify = for_rows(self._masked[program], batch.rows)
        queued = self._queue_reads(drafts)
        with ExitStack() as stack:
            for card in self.cards:
                stack.enter_context(card.staging.reading_ahead())
            stopwatch = self._queue(program, batch, forward)
        write_masks(_joined(queued))
        with ExitStack() as stack:
            for card in self.cards:
                stack.enter_context(card.timing(stopwatch if card is self.cards[-1] else Stopwatch()))
            verify.queue()
        return stopwatch

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        for card, part, own in self._scatter(buffer, values):
            card.write(part, own, start)

    def read_many(self, regions: Sequence[Region]) -> list[NDArray[Any]]:
        queued = self._queue_reads(regions)
        self.wait()
        return _joined(queued)

    def open_copy_stream(self, staging_bytes: int) -> None:
        for card in self.cards:
            card.open_copy_stream(staging_bytes // len(self.cards))

    def copy_to_host(self, regions: Sequence[Region]) -> Download:
        sources = [
            [(card, (part, start, count)) for card, part in self._sources(buffer)] for buffer, start, count in regions
        ]
        download = gather_downloads(list(chain(*sources)), lambda card, own: card.copy_to_host(own))

        def joined() -> list[NDArray[Any]]:
            arrays = iter(download())
            return _joined([[next(arrays) for _ in parts] for parts in sources])

        return joined

    def copy_from_host(self, regions: Sequence[Region], arrays: Sequence[NDArray[Any]]) -> None:
        by_card: dict[GpuDevice, list[tuple[Region, NDArray[Any]]]] = defaultdict(list)
        for (buffer, start, count), values in zip(regions, arrays, strict=True):
            for card, part, own in self._scatter(buffer, values):
                by_card[card].append(((part, start, count), own))
        for card, pairs in by_card.items():
            card.copy_from_host([region for region, _ in pairs], [own for _, own in pairs])

    def join_copies(self) -> None:
        for card in self.cards:
            card.join_copies()

    def arithmetic(self, *, drafting: bool = False) -> object:
        """The transports give the same bits. So does any cut of a layer split, between cards that are alike."""
        cards = [card.arithmetic() for card in self.cards]
        alike = all(each == cards[0] for each in cards)
        cut = [len(own.ops) for rank in self._shards.programs for whole, own in rank.items() if whole.verifies]
        return [cards, self._split, None if alike else cut]

    def wait(self) -> None:
        *others, last = self.cards
        for card, done in zip(others, self._done, strict=True):
            card.join_copies()
            card.driver.record(done)
            if card.driver.card.kind == last.driver.card.kind:
                last.driver.follow(done)
            else:
                card.driver.wait(done)
        last.wait()
        for card in others:
            card.staging.note_idle()
            card.note_copies_done()
        if self._link and self._link.failed:
            message = self._link.fault_message
            if self._link.polls:
                self.connect(Link(self.cards, "safe"))
            else:
                self._link.clear_faults()
            raise DeviceFaultError(message)

    def expert_counts(self) -> ExpertCounts:
        """Under tensor parallelism each card counts its own part of an expert."""
        return ExpertCounts(*map(sum, zip(*(card.expert_counts() for card in self.cards), strict=True)))

    def close(self) -> None:
        with ExitStack() as stack:
            for card in self.cards:
                stack.callback(card.close)
            for card in self.cards:  # one may still be writing into another's memory
                card.driver.drain()

    def _framed(self, by_rank: Sequence[Sequence[Call]]) -> list[list[Call]]:
        return [card.framed(calls) for card, calls in zip(self.cards, by_rank, strict=True)]

    def _queue(self, program: Program, batch: Batch, replay: Replay) -> Stopwatch:
        """`replay` has all the program's collectives."""
        with ExitStack() as stack:
            times = [stack.enter_context(card.passing(program, batch, self._collectives_run)) for card in self.cards]
            replay.queue()
        self._collectives_run = (self._collectives_run + replay.exchanges) % 2**31
        return times[-1]

    def _queue_reads(self, regions: Sequence[Region]) -> list[list[NDArray[Any]]]:
        return [
            [card.queue_read(part, start, count) for card, part in self._sources(buffer)]
            for buffer, start, count in regions
        ]

    def _scatter(self, buffer: Buffer, values: NDArray[Any]) -> list[tuple[GpuDevice, Buffer, NDArray[Any]]]:
        """Each card that holds the buffer, with its part of it and of the values."""
        shares = zip(self.cards, self._shards.scatter(buffer, values), strict=True)
        return [(card, part, own) for card, (part, own) in shares if part in card.layout.buffers.sizes]

    def _sources(self, buffer: Buffer) -> list[tuple[GpuDevice, Buffer]]:
        """The parts of a sharded buffer, or the last copy of a replicated one."""
        if buffer in self._shards.parts:
            return [(self.cards[rank], part) for rank, part in self._shards.gather(buffer)]
        return [[(card, buffer) for card in self.cards if buffer in card.layout.buffers.sizes][-1]]


def _joined(regions: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
    return [np.hstack(parts) if len(parts) > 1 else parts[0] for parts in regions]
