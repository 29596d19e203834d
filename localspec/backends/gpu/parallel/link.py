"""Gives the cards' collectives their mailboxes, and queues all the cards' launches."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations

import numpy as np
from numpy.typing import NDArray

from localspec.backends.capacity import Transport
from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.capacity import box_bytes
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.lowering.collectives import PACKET_BYTES, Exchange
from localspec.errors import LocalspecError

Meeting = Mapping[int, Exchange]  # by each rank that takes part

# The most polls of a packet, which come to some seconds. One takes a microsecond or so, and several across the bus.
_PATIENCE: dict[Transport, int] = {"fast": 1 << 22, "host": 1 << 20}
_LATE = (
    "Data between the cards was damaged or came too late, so this reply was stopped.\n"
    "Later ones use the safe exchange. Set LOCALSPEC_EXCHANGE=safe to start that way."
)
DAMAGE_CURE = "Check that each card is seated well and that memory is not overclocked, or use one card."
_DAMAGED = f"Data between the cards was damaged in the host's memory, so this reply was stopped.\n{DAMAGE_CURE}"


class NoPeerAccessError(LocalspecError):
    pass


@dataclass(frozen=True)
class Replay:
    queue: Callable[[], None]
    exchanges: int


@dataclass(frozen=True)
class _Mailbox:
    outbox: int  # as the sender sees it
    inbox: int
    relayed: tuple[NDArray[np.uint8], ...] = ()  # those two, if the host copies the one to the other


class Link:
    """In the fast and host transports, one launch sends and then polls for the peers' data. The others never poll: one
    launch sends, and another receives once the senders are known to be done. The safe transport learns that from
    events. Two vendors share neither events nor pinned memory, so in the relay the host waits, and copies the data."""

    def __init__(self, cards: Sequence[GpuDevice], transport: Transport, *, haste: int = 1) -> None:
        """The cards have their shards. `haste` shortens the wait."""
        if transport == "fast" and not all(own.driver.reach(peer.driver.card) for own, peer in permutations(cards, 2)):
            raise NoPeerAccessError("The cards have no peer access. Set LOCALSPEC_EXCHANGE=host.")
        self._cards, self._transport, self.polls = cards, transport, transport in _PATIENCE
        self.fault_message = _LATE if self.polls else _DAMAGED
        self._box_bytes = box_bytes([program for card in cards for program in card.layout.calls])
        self._mailboxes: dict[tuple[int, int], _Mailbox] = {}  # by source and destination
        vendors = {card.driver.card.kind: card for card in cards}
        self._faults = {kind: _on_host(card, 16) for kind, card in vendors.items()}
        self._fields = {
            "box_packets": 0 if transport == "relay" else self._box_bytes // PACKET_BYTES,  # the relay needs one box
            "patience": _PATIENCE.get(transport, 1) // haste,
        }

    @property
    def failed(self) -> bool:
        """True only after a wait."""
        return any(memory[0] for memory, _ in self._faults.values())

    def clear_faults(self) -> None:
        for memory, _ in self._faults.values():
            memory[:] = 0

    def prepare(self, calls: Sequence[Sequence[Call]], rows: int) -> Replay:
        """Takes each rank's launches, for passes of up to that many rows."""
        meetings = list(_meetings(calls))
        wired, ends = zip(*(self._wire(rank, own, meetings) for rank, own in enumerate(calls)), strict=True)
        if self._transport == "relay":
            return Replay(self._relay(wired, ends, meetings, rows), len(meetings))
        cards = zip(self._cards, wired, strict=True)
        (first, prepared), *others = ((card.driver, card.prepare(own, plain=not self.polls)) for card, own in cards)
        peers, barriers = dict(others), [] if self.polls else list(zip(*ends, strict=True))
        return Replay(lambda: first.replay_beside(prepared, peers, barriers), len(meetings))

    def _wire(self, rank: int, calls: Sequence[Call], meetings: Sequence[Meeting]) -> tuple[list[Call], list[int]]:
        """The launches with their mailboxes, and how many of them have run when each meeting's data is sent."""
        wired, ends, left = list[Call](), list[int](), deque(calls)
        fields = self._fields | {"fault": self._faults[self._cards[rank].driver.card.kind][1]}
        for index, meeting in enumerate(meetings):
            while left and left[0].kernel != "collective":
                wired.append(left.popleft())
            if not (own := meeting.get(rank)):
                ends.append(len(wired))
                continue
            call, ranks = left.popleft(), range(own.world)
            send = {"outboxes": [self._mailbox(rank, to).outbox if to in own.destinations else 0 for to in ranks]}
            receive = {"inboxes": [self._mailbox(of, rank).inbox if of in own.sources else 0 for of in ranks]}
            ends.append(len(wired) + bool(own.destinations))
            apart = [send | {"op": replace(own, out=None)}] * bool(own.destinations) + [receive] * bool(own.sources)
            for boxes in [send | receive] if self.polls else apart:
                wired.append(replace(call, arguments=call.arguments | fields | {"index": index} | boxes))
        return [*wired, *left], ends

    def _mailbox(self, source: int, destination: int) -> _Mailbox:
        if mailbox := self._mailboxes.get((source, destination)):
            return mailbox
        sender, receiver = self._cards[source], self._cards[destination]
        if self._transport == "relay":
            (sent, outbox), (received, inbox) = (_on_host(card, self._box_bytes) for card in (sender, receiver))
            mailbox = _Mailbox(outbox, inbox, (sent, received))
        else:
            size = 2 * self._box_bytes
            address = _on_card(receiver, size) if self._transport == "fast" else _on_host(receiver, size)[1]
            mailbox = _Mailbox(address, address)
        return self._mailboxes.setdefault((source, destination), mailbox)

    def _relay(
        self, wired: Sequence[Sequence[Call]], ends: Sequence[Sequence[int]], meetings: Sequence[Meeting], rows: int
    ) -> Callable[[], None]:
        """What it returns blocks until the last meeting."""
        stages = [
            [card.prepare(calls[start:end]) for start, end in pairwise([0, *own, len(calls)])]
            for card, calls, own in zip(self._cards, wired, ends, strict=True)
        ]

        def queue() -> None:
            for meeting, *lists in zip([*meetings, {}], *stages, strict=True):
                for card, prepared in zip(self._cards, lists, strict=True):
                    card.driver.replay(prepared)
                for rank in meeting:  # a receiver too, which may still be reading its box
                    self._cards[rank].driver.synchronize()
                for rank, own in meeting.items():
                    size = own.payload_bytes(rows)
                    for sent, received in (self._mailboxes[rank, to].relayed for to in own.destinations):
                        received[:size] = sent[:size]

        return queue


def _meetings(calls: Sequence[Sequence[Call]]) -> Iterator[Meeting]:
    """The ranks' exchanges, matched up. In a layer split, only two ranks take part in each."""
    waiting = [deque[Exchange](call.arguments["op"] for call in own if call.kernel == "collective") for own in calls]
    while any(waiting):
        parties = [{own[0].rank} | own[0].sources | own[0].destinations if own else set() for own in waiting]
        ranks = next(party for party in parties if party and all(parties[rank] == party for rank in party))
        yield {rank: waiting[rank].popleft() for rank in ranks}


def _on_card(card: GpuDevice, size: int) -> int:
    address = card.driver.allocate_shared(size)
    card.driver.zero(address, size)
    card.wait()  # before a peer can write there
    return address


def _on_host(card: GpuDevice, size: int) -> tuple[NDArray[np.uint8], int]:
    """With its address for the cards of that vendor."""
    memory = card.driver.allocate_pinned(size)
    memory[:] = 0
    return memory, card.driver.device_address(memory)
