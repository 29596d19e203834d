"""The two ways in which a pair of cards run their exchanges."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.lowering.collectives import payload_bytes
from localspec.program import ops
from localspec.program.recorder import Program

PATIENCE = 1 << 22  # looks at a packet, a microsecond or so each

Replay = Callable[[], None]


def box_bytes(programs: Sequence[Program]) -> int:
    """Of one of a mailbox's two boxes."""
    exchanges = ((op, each.max_rows) for each in programs for op in each.ops if isinstance(op, ops.Collective))
    return max(itertools.starmap(payload_bytes, exchanges), default=0)


class Link(ABC):
    name: str

    def __init__(self, cards: Sequence[GpuDevice], size: int) -> None:
        self._cards, self._size = cards, size
        self._inboxes = [self._new_mailbox(card) for card in cards]
        self._fault = cards[0].driver.allocate_pinned(16).view(np.uint32)
        self._fault[:] = 0

    @property
    def failed(self) -> bool:
        """True only after a wait."""
        return bool(self._fault[0])

    @abstractmethod
    def prepare(self, calls: Sequence[Sequence[Call]]) -> Replay:
        """Takes each card's launches, and gives what queues them all."""

    @abstractmethod
    def _new_mailbox(self, card: GpuDevice) -> int: ...

    def _exchange(self, call: Call, card: int, index: int, patience: int, *, sends: bool, receives: bool) -> Call:
        fields = {
            "index": index,
            "outbox": self._inboxes[1 - card] if sends else None,
            "inbox": self._inboxes[card] if receives else None,
            "box_packets": self._size // 16,
            "patience": patience,
            "fault": self._cards[0].driver.device_address(self._fault),
        }
        return replace(call, arguments=call.arguments | fields)


class FastLink(Link):
    """One launch writes into the peer's memory and waits for the peer's data. The cards must reach each other."""

    name = "fast"

    def __init__(self, cards: Sequence[GpuDevice], size: int, patience: int = PATIENCE) -> None:
        super().__init__(cards, size)
        self._patience = patience

    def prepare(self, calls: Sequence[Sequence[Call]]) -> Replay:
        def wired(card: int) -> list[Call]:
            indexes = itertools.count()
            return [
                self._exchange(call, card, next(indexes), self._patience, sends=True, receives=True)
                if call.kernel == "collective"
                else call
                for call in calls[card]
            ]

        first, second = self._cards
        prepared = [self._cards[card].prepare(wired(card)) for card in range(2)]
        return lambda: first.driver.replay_beside(prepared[0], second.driver, prepared[1])

    def _new_mailbox(self, card: GpuDevice) -> int:
        address = card.driver.allocate_shared(2 * self._size)
        card.driver.zero(address, 2 * self._size)
        card.wait()  # before the peer can write there
        return address


class SafeLink(Link):
    """One launch writes to pinned host memory, the peer's stream waits for an event, and another launch reads."""

    name = "safe"

    def prepare(self, calls: Sequence[Sequence[Call]]) -> Replay:
        prepared, cuts = [], []
        for card in range(2):
            wired: list[Call] = []
            cuts.append(ends := list[int]())
            for call in calls[card]:
                if call.kernel == "collective":
                    wired.append(self._exchange(call, card, len(ends), 1, sends=True, receives=False))
                    call = self._exchange(call, card, len(ends), 1, sends=False, receives=True)
                    ends.append(len(wired))
                wired.append(call)
            prepared.append(self._cards[card].prepare(wired, plain=True))
        first, second = self._cards
        meetings = list(zip(*cuts, strict=True))
        return lambda: first.driver.replay_beside(prepared[0], second.driver, prepared[1], meetings)

    def _new_mailbox(self, card: GpuDevice) -> int:
        memory = card.driver.allocate_pinned(2 * self._size)
        memory[:] = 0
        return card.driver.device_address(memory)
