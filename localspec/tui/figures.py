"""Speculative decoding statistics for one reply: its totals, which are saved, and how its latest rounds went."""

from collections import deque
from dataclasses import dataclass, field

from localspec.conversations.totals import Rate, Totals
from localspec.engine.events import Round

RECENT_ROUNDS = 16
_ROUNDS_A_BAR = 2
_MOST_BARS = 64
_PAUSED_AFTER = 3  # rounds without a draft


@dataclass
class Figures:
    totals: Totals = field(default_factory=Totals)
    bars: deque[Rate] = field(default_factory=lambda: deque(maxlen=_MOST_BARS))
    drafter: str | None = None  # of the latest round that had a draft
    length: int = 0
    rounds_without_draft: int = 0
    expert_hits: int = 0  # of the card's cache, if the experts live in the host's memory
    expert_misses: int = 0
    _recent: deque[Rate] = field(default_factory=lambda: deque(maxlen=RECENT_ROUNDS))

    def add(self, done: Round) -> None:
        totals, rate = self.totals, Rate(done.accepted, done.drafted)
        if totals.rounds % _ROUNDS_A_BAR == 0 or not self.bars:
            self.bars.append(Rate())
        self.bars[-1] += rate
        self._recent.append(rate)
        totals.add_round(len(done.ids), done.seconds, done.proposers, done.accepted)
        totals.replayed += done.accepted * done.replayed
        self.expert_hits += done.expert_hits
        self.expert_misses += done.expert_misses
        if done.drafted:
            self.drafter, self.length, self.rounds_without_draft = done.drafter, done.drafted, 0
        else:
            self.rounds_without_draft += 1
        if plain_seconds := done.plain_seconds if done.drafter else done.seconds:
            totals.timed_seconds += done.seconds
            totals.plain_seconds += plain_seconds * len(done.ids)

    @property
    def recent(self) -> Rate:
        return sum(self._recent, Rate())

    @property
    def expert_hit_rate(self) -> float | None:
        return self.expert_hits / needed if (needed := self.expert_hits + self.expert_misses) else None

    @property
    def paused(self) -> bool:
        return self.rounds_without_draft >= _PAUSED_AFTER
