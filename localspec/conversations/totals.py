"""The figures of a reply, or the sum of several. These fields are part of the stored format: see store.py."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import zip_longest
from typing import Annotated

from pydantic import Field

Count = Annotated[int, Field(ge=0, lt=2**63)]  # checked when a file is read

_FEWEST_TRIES = 5  # for a rate that means anything
_REPLAY_SHARE = 0.2  # of a reply's tokens


@dataclass(frozen=True)
class Rate:
    accepted: Count = 0
    drafted: Count = 0

    def __add__(self, other: "Rate") -> "Rate":
        return Rate(self.accepted + other.accepted, self.drafted + other.drafted)

    @property
    def value(self) -> float | None:
        """Up to 1, whatever a file says: bars are drawn from it."""
        return min(self.accepted / self.drafted, 1) if self.drafted else None

    @property
    def sure(self) -> bool:
        return self.drafted >= _FEWEST_TRIES


@dataclass
class Totals:
    prompt: Count = 0
    cached: Count = 0
    tokens: Count = 0
    rounds: Count = 0
    drafted: Count = 0
    accepted: Count = 0
    seconds: float = 0.0
    by_drafter: dict[str, Rate] = field(default_factory=dict)
    by_position: list[Rate] = field(default_factory=list)  # of the rounds that drafted that far
    replayed: Count = 0  # tokens that lookup copied from an earlier reply
    prefilled: Count = 0
    prefill_seconds: float = 0.0
    first_token_seconds: float = 0.0  # from sending the message to a loaded model
    timed_seconds: float = 0.0  # of the rounds for which the time of a plain pass is known
    plain_seconds: float = 0.0  # that their tokens would have taken without drafts

    def __add__(self, other: "Totals") -> "Totals":
        numbers = (each.name for each in fields(self) if not each.name.startswith("by_"))
        ours, theirs = self.by_drafter, other.by_drafter
        return Totals(
            **{name: getattr(self, name) + getattr(other, name) for name in numbers},
            by_drafter={name: ours.get(name, Rate()) + theirs.get(name, Rate()) for name in ours | theirs},
            by_position=[a + b for a, b in zip_longest(self.by_position, other.by_position, fillvalue=Rate())],
        )

    def add_round(self, tokens: int, seconds: float, proposers: Sequence[str], accepted: int) -> None:
        """`proposers` names the drafter of each draft."""
        self.rounds += 1
        self.tokens += tokens
        self.seconds += seconds
        self.drafted += len(proposers)
        self.accepted += accepted
        self.by_position += [Rate()] * (len(proposers) - len(self.by_position))
        for position, name in enumerate(proposers):
            outcome = Rate(int(position < accepted), 1)
            self.by_position[position] += outcome
            self.by_drafter[name] = self.by_drafter.get(name, Rate()) + outcome

    @property
    def acceptance(self) -> Rate:
        return Rate(self.accepted, self.drafted)

    @property
    def by_origin(self) -> Counter[str | None]:
        """Tokens, with None for the target's. Empty for a reply of version 1 that had drafts."""
        drafted = Counter[str | None]({name: rate.accepted for name, rate in self.by_drafter.items()})
        return drafted + Counter({None: self.tokens - self.accepted}) if drafted.total() == self.accepted else Counter()

    @property
    def speed_up(self) -> float | None:
        """An estimate: the time to decode these tokens without drafts, over the time that the rounds took."""
        return self.plain_seconds / self.timed_seconds if self.timed_seconds and self.drafted else None

    @property
    def prefill_per_second(self) -> float | None:
        return self.prefilled / self.prefill_seconds if self.prefilled and self.prefill_seconds else None

    @property
    def is_replay(self) -> bool:
        """Whether so much was copied from an earlier reply that the figures say little about the drafters."""
        return self.replayed > _REPLAY_SHARE * self.tokens > 0
