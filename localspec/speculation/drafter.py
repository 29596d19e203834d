"""What the policy and the session need of any drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.errors import LocalspecError
from localspec.program.recorder import Program


class DamagedDrafterError(LocalspecError):
    """Its warm-up gave nonsense. The device and the target are unharmed."""


@dataclass(frozen=True)
class Offer:
    """What a drafter expects of the coming round. It is made before any draw, so acting on it biases nothing."""

    accept_probs: Sequence[
        float
    ]  # that draft i is accepted, given that those before it were; one for each possible draft
    seconds: Sequence[float]  # to make drafts 0 to i
    catch_up_seconds: float = 0.0  # to read the tokens that went by while it was idle
    probs_by_bucket: Sequence[float] = ()  # of a drafter whose confidence can stop a draft; see StopRule
    stepwise: bool = False  # stopping saves the time of the later drafts
    doubted: bool = False  # it has only ever missed, so one draft is trial enough


class Drafter(ABC):
    """Each round is offer(), then perhaps draft() and review(), then commit()."""

    name: str
    certain = False  # its drafts are a function of the history, not draws
    programs: Sequence[Program] = ()
    evaluated = 0  # the positions that its part of the cache holds

    def warm_up(self, context: int) -> None:  # noqa: B027 (optional)
        """Called once, when the programs are loaded. It may overwrite its cache."""

    @abstractmethod
    def begin(self, tokens: Sequence[int], kept: int, cached: int) -> None:
        """A reply starts after these tokens. The first `kept` are those of the sequence before, and its part of the
        cache holds the first `cached`."""

    def hide_earlier_text(self) -> None:  # noqa: B027 (optional)
        """Until the next begin(), it drafts from the current sequence alone."""

    def follow(self, end: int) -> None:  # noqa: B027 (optional)
        """The target has evaluated the positions before `end`. A drafter that could not read them later, or that has
        a state to be checkpointed, brings itself exactly that far."""

    @abstractmethod
    def offer(self, most: int) -> Offer: ...

    def catch_up(self) -> bool:
        """Does one bounded piece of the work that must come before a draft. False when none was left."""
        return False

    @abstractmethod
    def draft(self, count: int) -> None:
        """Puts drafts after the last real token, in the device's token buffer. The StopRule may leave fewer."""

    def review(self, submitted: int, buckets: Sequence[int]) -> None:  # noqa: B027 (optional)
        """How far the draft really got. One more slot than was submitted may have a confidence bucket."""

    @abstractmethod
    def commit(self, tokens: Sequence[int], accepted: int) -> None:
        """These tokens became real. If it drafted this round, the verifier accepted `accepted` of its drafts."""

    @abstractmethod
    def forget(self) -> None:
        """Drops all that it remembers of earlier text. What it has measured of this machine stays."""
