"""Judges whether a worker has hung. It counts its own ticks, not the clock, so a suspended machine is no hang."""

from localspec.engine.worker.heartbeat import PROGRESS, TICK_SECONDS

STALL_SECONDS = 5.0  # from here on, the front ends say so
HANG_SECONDS = 45.0  # above the deadline of a wait for the card, whose error says more
# After a cancel, one report may be in the pipe and one pass under way, however long that takes.
_REPORTS_AFTER_CANCEL = 2


class Watchdog:
    """One thread calls `tick`. The others note what they send to the worker, and what comes back."""

    def __init__(self) -> None:
        self._now = self._last_sound = 0.0
        self._asked: float | None = None
        self._cancelled: float | None = None
        self._reports = 0

    def tick(self, pulses: bytes, *, answer_due: bool) -> None:
        """An idle worker need only be alive."""
        self._now += TICK_SECONDS
        if PROGRESS in pulses or (pulses and not answer_due):
            self._last_sound = self._now

    def note_query(self, *, under_way: bool) -> None:
        self._asked = self._now if under_way else None

    def note_cancel(self, *, under_way: bool) -> None:
        self._cancelled, self._reports = self._now if under_way else None, 0

    def note_report(self) -> None:
        """Of a round, or of a chunk of prefill."""
        self._reports += 1

    @property
    def stall(self) -> str | None:
        return self._fault(STALL_SECONDS)

    @property
    def hang(self) -> str | None:
        return self._fault(HANG_SECONDS)

    def _fault(self, seconds: float) -> str | None:
        """What the worker has done wrong for at least that long, as words that follow "The engine has"."""
        starts = {
            "made no progress": self._last_sound,
            "ignored a cancel": self._cancelled if self._reports > _REPORTS_AFTER_CANCEL else None,
            "left a query unanswered": self._asked,
        }
        for fault, start in starts.items():
            if start is not None and self._now - start >= seconds:
                return f"{fault} for {self._now - start:.0f} s"
        return None
