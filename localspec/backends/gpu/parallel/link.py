"""The two ways in which a pair of cards run their collectives: through peer access, or through host memory."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.runtime.driver import Prepared
from localspec.errors import LocalspecError

PATIENCE = 1 << 22  # polls of a packet, a microsecond or so each

Replay = Callable[[], None]


class Link(ABC):
    fault_message: str

    def __init__(self, cards: Sequence[GpuDevice], size: int) -> None:
        if len(cards) != 2:
            raise LocalspecError(f"localspec runs on one card or two, not on {len(cards)}.")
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
        """Takes each rank's launches, and returns a function that queues them all."""

    @abstractmethod
    def _new_mailbox(self, card: GpuDevice) -> int: ...

    def _replay(self, prepared: Sequence[Prepared], meetings: Sequence[tuple[int, int]] = ()) -> Replay:
        drivers = [card.driver for card in self._cards]
        return lambda: drivers[0].replay_beside(prepared[0], drivers[1], prepared[1], meetings)

    def _wired(self, call: Call, rank: int, index: int, patience: int, *, sends: bool, receives: bool) -> Call:
        fields = {
            "index": index,
            "outbox": self._inboxes[1 - rank] if sends else None,
            "inbox": self._inboxes[rank] if receives else None,
            "box_packets": self._size // 16,
            "patience": patience,
            "fault": self._cards[0].driver.device_address(self._fault),
        }
        return replace(call, arguments=call.arguments | fields)


class FastLink(Link):
    """One launch writes into the peer's memory and waits for the peer's data. The cards must reach each other."""

    fault_message = (
        "Data between the two cards was damaged or came too late, so this reply was stopped.\n"
        "Later ones go through the host's memory. Set LOCALSPEC_EXCHANGE=safe to start that way."
    )

    def __init__(self, cards: Sequence[GpuDevice], size: int, patience: int = PATIENCE) -> None:
        super().__init__(cards, size)
        self._patience = patience

    def prepare(self, calls: Sequence[Sequence[Call]]) -> Replay:
        def calls_of(rank: int) -> list[Call]:
            indexes = itertools.count()
            return [
                self._wired(call, rank, next(indexes), self._patience, sends=True, receives=True)
                if call.kernel == "collective"
                else call
                for call in calls[rank]
            ]

        return self._replay([card.prepare(calls_of(rank)) for rank, card in enumerate(self._cards)])

    def _new_mailbox(self, card: GpuDevice) -> int:
        address = card.driver.allocate_shared(2 * self._size)
        card.driver.zero(address, 2 * self._size)
        card.wait()  # before the peer can write there
        return address


class SafeLink(Link):
    """One launch writes to pinned host memory, the peer's stream waits for an event, and another launch reads."""

    fault_message = (
        "Data between the two cards was damaged in the host's memory, so this reply was stopped.\n"
        "Check that both are seated well and that memory is not overclocked, or use one card."
    )

    def prepare(self, calls: Sequence[Sequence[Call]]) -> Replay:
        prepared, cuts = [], []
        for rank in range(2):
            wired: list[Call] = []
            cuts.append(ends := list[int]())
            for call in calls[rank]:
                if call.kernel == "collective":
                    wired.append(self._wired(call, rank, len(ends), 1, sends=True, receives=False))
                    call = self._wired(call, rank, len(ends), 1, sends=False, receives=True)
                    ends.append(len(wired))
                wired.append(call)
            prepared.append(self._cards[rank].prepare(wired, plain=True))
        return self._replay(prepared, list(zip(*cuts, strict=True)))

    def _new_mailbox(self, card: GpuDevice) -> int:
        memory = card.driver.allocate_pinned(2 * self._size)
        memory[:] = 0
        return card.driver.device_address(memory)
