"""Speculative decoding statistics for one reply."""

from collections import Counter, deque
from dataclasses import dataclass, field

from localspec.conversations.records import Totals
from localspec.engine.events import Round

RECENT_ROUNDS = 16
_ROUNDS_A_BAR = 2
_MOST_BARS = 64
_PAUSED_AFTER = 3  # rounds without a draft


@dataclass
class Rate:
    accepted: int = 0
    drafted: int = 0

    @property
    def value(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None


@dataclass
class Figures:
    totals: Totals = field(default_factory=Totals)
    by_position: list[Rate] = field(default_factory=list)
    by_origin: Counter[str | None] = field(default_factory=Counter)  # tokens; None is the target
    bars: deque[Rate] = field(default_factory=lambda: deque(maxlen=_MOST_BARS))
    drafter: str | None = None  # of the latest round that had a draft
    length: int = 0
    rounds_without_draft: int = 0
    _recent: deque[Rate] = field(default_factory=lambda: deque(maxlen=RECENT_ROUNDS))
    _timed_seconds: float = 0.0  # of the rounds for which the time of a plain pass is known
    _plain_seconds: float = 0.0

    def add(self, done: Round) -> None:
        totals = self.totals
        if totals.rounds % _ROUNDS_A_BAR == 0:
            self.bars.append(Rate())
        self.bars[-1].accepted += done.accepted
        self.bars[-1].drafted += done.drafted
        totals.rounds += 1
        totals.tokens += len(done.ids)
        totals.seconds += done.seconds
        totals.drafted += done.drafted
        totals.accepted += done.accepted
        self._recent.append(Rate(done.accepted, done.drafted))
        self.by_origin[done.drafter] += done.accepted
        self.by_origin[None] += len(done.ids) - done.accepted
        self.by_position += [Rate() for _ in range(done.drafted - len(self.by_position))]
        for position, rate in enumerate(self.by_position[: done.drafted]):
            rate.drafted += 1
            rate.accepted += position < done.accepted
        if done.drafted:
            self.drafter, self.length, self.rounds_without_draft = done.drafter, done.drafted, 0
        else:
            self.rounds_without_draft += 1
        if plain_seconds := done.plain_seconds if done.drafter else done.seconds:
            self._timed_seconds += done.seconds
            self._plain_seconds += plain_seconds * len(done.ids)

    @property
    def whole(self) -> Rate:
        return Rate(self.totals.accepted, self.totals.drafted)

    @property
    def recent(self) -> Rate:
        return Rate(sum(rate.accepted for rate in self._recent), sum(rate.drafted for rate in self._recent))

    @property
    def paused(self) -> bool:
        return self.rounds_without_draft >= _PAUSED_AFTER

    @property
    def speed_up(self) -> float | None:
        """An estimate: the time to decode these tokens without drafts, over the time that the rounds took."""
        return self._plain_seconds / self._timed_seconds if self._timed_seconds and self.totals.drafted else None
