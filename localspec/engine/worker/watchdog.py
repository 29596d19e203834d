"""Judges whether a worker has hung. It counts its own ticks, not the clock, so a suspended machine is no hang."""

from collections import Counter

from localspec.engine.worker.heartbeat import TICK_SECONDS

STALL_SECONDS = 5.0  # from here on, the front ends say so
HANG_SECONDS = 45.0  # above the deadline of a wait for the card, whose error says more
IMAGE_SECONDS = 2.0  # more to prepare a request, for each image that may have to be decoded
# After an abort, one report may be in the channel and one pass under way, however long that takes.
_REPORTS_AFTER_ABORT = 2


class Watchdog:
    def __init__(self) -> None:
        self._now = self._last_progress = self._preparing_since = 0.0
        self._preparing: int | None = None
        self._aborted: dict[int, float] = {}  # by request id: when
        self._reports: Counter[int] = Counter()  # since the abort

    def tick(self, preparing: int | None = None, images: int = 0) -> None:
        """`preparing` is the id of the request or query that has waited longest to be prepared or answered."""
        self._now += TICK_SECONDS
        if preparing != self._preparing:
            self._preparing, self._preparing_since = preparing, self._now + images * IMAGE_SECONDS

    def note_progress(self) -> None:
        """Any pulse counts as progress while the worker has nothing to do."""
        self._last_progress = self._now

    def note_abort(self, request_id: int) -> None:
        self._aborted[request_id], self._reports[request_id] = self._now, 0

    def note_report(self, request_id: int) -> None:
        """Of a round, or of a chunk of prefill."""
        self._reports[request_id] += 1

    def note_end(self, request_id: int) -> None:
        self._aborted.pop(request_id, None)
        del self._reports[request_id]

    @property
    def stall(self) -> str | None:
        return self.fault(STALL_SECONDS)

    @property
    def hang(self) -> str | None:
        return self.fault(HANG_SECONDS)

    def fault(self, seconds: float) -> str | None:
        """What the worker has done wrong for at least that long, as words that follow "The engine has"."""
        ignored = [since for each, since in self._aborted.items() if self._reports[each] > _REPORTS_AFTER_ABORT]
        starts = {
            "made no progress": self._last_progress,
            "ignored a cancel": min(ignored, default=None),
            "left a query unanswered": None if self._preparing is None else self._preparing_since,
        }
        for fault, start in starts.items():
            if start is not None and self._now - start >= seconds:
                return f"{fault} for {self._now - start:.0f} s"
        return None
