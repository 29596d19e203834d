"""The two ways in which a pair of cards run their collectives: through peer access, or through host memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.capacity import box_bytes
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.lowering.collectives import PACKET_BYTES
from localspec.errors import LocalspecError

Replay = Callable[[], None]


class Link(ABC):
    fused: bool  # one launch both sends and receives
    fault_message: str

    def __init__(self, cards: Sequence[GpuDevice], patience: int = 1 << 22) -> None:
        """The cards have their shards. `patience` is the most polls of a packet, a microsecond or so each."""
        if len(cards) != 2:
            raise LocalspecError(f"localspec runs on one card or two, not on {len(cards)}.")
        self._cards, size = cards, box_bytes(list(cards[0].layout.calls))
        self._inboxes = [self._new_mailbox(card, 2 * size) for card in cards]
        self._fault = cards[0].driver.allocate_pinned(16).view(np.uint32)
        self._fault[:] = 0
        self._fields = {
            "box_packets": size // PACKET_BYTES,
            "patience": patience if self.fused else 1,
            "fault": cards[0].driver.device_address(self._fault),
        }

    @property
    def failed(self) -> bool:
        """True only after a wait."""
        return bool(self._fault[0])

    def prepare(self, calls: Sequence[Sequence[Call]]) -> Replay:
        """Takes each rank's launches, and returns a function that queues them all."""
        wired, sends = zip(*(self._wire(rank, own) for rank, own in enumerate(calls)), strict=True)
        prepared = [card.prepare(own, plain=not self.fused) for card, own in zip(self._cards, wired, strict=True)]
        drivers, meetings = [card.driver for card in self._cards], [] if self.fused else list(zip(*sends, strict=True))
        return lambda: drivers[0].replay_beside(prepared[0], drivers[1], prepared[1], meetings)

    @abstractmethod
    def _new_mailbox(self, card: GpuDevice, size: int) -> int: ...

    def _wire(self, rank: int, calls: Sequence[Call]) -> tuple[list[Call], list[int]]:
        """The launches with their mailboxes, and how many of them have run after each send."""
        send, receive = {"outbox": self._inboxes[1 - rank]}, {"inbox": self._inboxes[rank]}
        wired, sends, launches = list[Call](), list[int](), [send | receive] if self.fused else [send, receive]
        for call in calls:
            if call.kernel == "collective":
                arguments = call.arguments | self._fields | {"index": len(sends)}
                sends.append(len(wired) + 1)
                wired += [replace(call, arguments=arguments | boxes) for boxes in launches]
            else:
                wired.append(call)
        return wired, sends


class FastLink(Link):
    """One launch writes into the peer's memory and waits for the peer's data. The cards must reach each other."""

    fused = True
    fault_message = (
        "Data between the two cards was damaged or came too late, so this reply was stopped.\n"
        "Later ones go through the host's memory. Set LOCALSPEC_EXCHANGE=safe to start that way."
    )

    def _new_mailbox(self, card: GpuDevice, size: int) -> int:
        address = card.driver.allocate_shared(size)
        card.driver.zero(address, size)
        card.wait()  # before the peer can write there
        return address


class SafeLink(Link):
    """One launch writes to pinned host memory, the peer's stream waits for an event, and another launch reads."""

    fused = False
    fault_message = (
        "Data between the two cards was damaged in the host's memory, so this reply was stopped.\n"
        "Check that both are seated well and that memory is not overclocked, or use one card."
    )

    def _new_mailbox(self, card: GpuDevice, size: int) -> int:
        memory = card.driver.allocate_pinned(size)
        memory[:] = 0
        return card.driver.device_address(memory)
