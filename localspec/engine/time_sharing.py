"""Divides the device's time between the rounds of running replies and chunked prefill."""

from collections.abc import Sequence
from enum import Enum, auto

CHUNK_SECONDS = 0.75  # about the longest that a new request, or a reply under way, waits for another's prefill
_FEWEST_CHUNK_ROWS = 32
_CHUNKS_WORTH_WAITING_FOR = 4


class Lane(Enum):
    SHORTEST_PREFILL = auto()  # the prompt with the least left, so that a short request need not wait for a long one
    DECODE = auto()
    OLDEST_PREFILL = auto()  # so that short requests cannot starve a long one


class FairShares:
    """Start-time fair queuing: the lanes that have work get equal time, and an idle one saves none up."""

    def __init__(self) -> None:
        self._used = dict.fromkeys(Lane, 0.0)
        self._lane = Lane.DECODE
        self._now = 0.0  # what the latest lane had used when its turn began

    def pick(self, ready: Sequence[Lane]) -> Lane:
        """A tie goes to the first."""
        self._lane = min(ready, key=lambda lane: max(self._used[lane], self._now))
        self._now = max(self._used[self._lane], self._now)
        return self._lane

    def charge(self, seconds: float) -> None:
        """To the lane that was picked last."""
        self._used[self._lane] = self._now + seconds


class ChunkSize:
    """The rows of prefill that take about CHUNK_SECONDS. A `fixed` chunk is always the `most`."""

    def __init__(self, most: int, *, fixed: bool) -> None:
        self._most, self.rows = most, most if fixed else most // 2
        self._waited_for = 1 if fixed else _CHUNKS_WORTH_WAITING_FOR  # a fixed one may take seconds
        self._step = most if fixed else min(most, max(_FEWEST_CHUNK_ROWS, most // 8))

    def ends_soon(self, rows: int) -> bool:
        """Whether running replies had better wait for such a prefill, as their rounds cost less in its company."""
        return rows <= self._waited_for * self.rows

    def observe(self, rows: int, seconds: float) -> None:
        if rows == self.rows or seconds > CHUNK_SECONDS:  # a chunk that was cut short is mostly its fixed cost
            fitting = min(self._most, rows * CHUNK_SECONDS / max(seconds, 1e-9))
            self.rows = max(1, int(fitting // self._step)) * self._step
