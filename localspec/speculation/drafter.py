"""The interfaces of speculative decoding: a drafter, the policy's estimator of it, and the verifier's result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device, Stopwatch
from localspec.cache.sequence import CachedSequence, Cursor
from localspec.errors import LocalspecError
from localspec.models.decoder import Tap
from localspec.program.batch import Span
from localspec.program.recorder import Program

DraftBatch = Sequence[tuple[CachedSequence, int]]  # each sequence, with its number of drafts
Part = tuple[CachedSequence, Span]  # of a pass


class DamagedDrafterError(LocalspecError):
    """Its warm-up gave nonsense. The device and the target are unharmed."""


class Runner(Protocol):
    """What a drafter needs of the engine's ModelRunner."""

    device: Device

    def run(self, program: Program, *parts: Part) -> Stopwatch: ...

    def write_tokens(self, sequence: CachedSequence, tokens: Sequence[int], position: int) -> None: ...


@dataclass(frozen=True)
class VerifyResult:
    """The accepted drafts and then the target's own token. None of them is real until the sequence commits it."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: NDArray[np.int32]  # [token, TOP_LOGPROBS], filled as far as the request asks
    top_logprobs: NDArray[np.float32]
    seconds: float  # of the target's pass, which the sequences of a step share
    submitted: int  # drafts, which are fewer than were asked for if the draft stopped early
    buckets: list[int]  # of confidence, for each draft that was scored: those sampled, and perhaps one more
    extended: int = 0  # the last so many of the submitted drafts are lookup's, which extended the drafter's own

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1


@dataclass(frozen=True)
class Offer:
    """What is expected of a drafter in the coming round. It precedes any draw, so acting on it biases nothing."""

    accept_probs: Sequence[float]  # that draft i is accepted, given that those before it were; one for each draft
    seconds: Sequence[float]  # to make drafts 0 to i
    catch_up_seconds: float = 0.0  # to prefill its backlog
    probs_by_bucket: Sequence[float] = ()  # of a drafter whose confidence can stop a draft; see StopRule
    stepwise: bool = False  # stopping saves the time of the later drafts
    doubted: bool = False  # it has only ever missed, so one draft is test enough
    row_seconds: float = 0.0  # that a draft adds to a pass of the drafter that runs for another sequence anyway
    patience: float = math.inf  # the most that catching up may cost, in plain passes
    shorter: "Offer | None" = None  # whose probabilities hold instead, for any length that it reaches

    def at(self, length: int) -> "Offer":
        return self.shorter if self.shorter and length <= len(self.shorter.accept_probs) else self


class Estimator(ABC):
    """The policy's running statistics of one drafter on one sequence."""

    @abstractmethod
    def offer(self, sequence: CachedSequence, most: int) -> Offer: ...

    def match_probs(self) -> Sequence[float]:
        """A StopRule's, if this drafter can extend another's drafts."""
        return ()

    def observe(  # noqa: B027
        self, sequence: CachedSequence, tokens: list[int], own: VerifyResult | None, asked: int, batch_size: int
    ) -> None:
        """A round has committed these tokens. `own` is its result, if this drafter was `asked` for drafts."""

    def observe_step(self, results: Sequence[VerifyResult]) -> None:  # noqa: B027
        """Called once a step, with the result of each sequence that this drafter drafted for."""

    def fork(self) -> Self:
        """For a new sequence: a copy of the acceptance rates. What has been measured of this machine is shared."""
        return self

    def reset(self) -> None:  # noqa: B027
        """Forgets acceptance rates. What it has measured of this machine stays, as does whether it has ever hit."""


class Drafter(ABC):
    """It holds no sequence's progress: that is in the sequence's cursor for it, which the engine rolls back.

    Its backlog is the positions that the target has computed and it has not.
    """

    name: str
    certain = False  # its drafts are a function of the history, not draws
    programs: Sequence[Program] = ()
    taps: Sequence[Tap] = ()  # the target's hidden states that it reads
    prefill_taps: Sequence[Tap] = ()  # the same in prefill
    standalone = False  # it reads nothing of the target's, so it may run on another device
    eager = False  # it can have no backlog after a chunk of prefill, or at a checkpoint
    max_backlog = math.inf  # after a round. Beyond it, the tapped states would be overwritten
    max_backlog_to_propose = math.inf  # a longer one is worked off first, a pass at a step
    trial: Sequence[bool] = ()  # whether each draft hit, of any that were tried at load

    @abstractmethod
    def new_estimator(self) -> Estimator: ...

    def new_cursor(self, sequence: CachedSequence, cached: int) -> Cursor:
        return Cursor(cached, cached)

    def backlog(self, sequence: CachedSequence) -> int:
        return sequence.cursor.num_computed - sequence.draft_cursors[self.name].num_computed

    @abstractmethod
    def propose(self, runner: Runner, batch: DraftBatch) -> None:
        """Puts drafts after each sequence's last token, in the device's token buffer. A StopRule may leave fewer."""

    def catch_up(self, runner: Runner, sequences: Sequence[CachedSequence], *, whole: bool) -> None:  # noqa: B027
        """Computes one pass of their backlog, or else the `whole` of it, and commits its recurrent states."""

    def follow_prefill(self, runner: Runner, sequence: CachedSequence) -> None:
        """The target has just prefilled a chunk."""
        if self.eager:
            self.catch_up(runner, [sequence], whole=True)

    def warm_up(self, runner: Runner, scratch: CachedSequence, context: int) -> None:  # noqa: B027
        """Called once, after loading, with a sequence that may overwrite the whole KV cache."""

    def remember(self, finished: CachedSequence | None) -> None:  # noqa: B027
        """For a drafter that draws on earlier replies. None forgets them all."""

    def replays(self, sequence: CachedSequence) -> bool:
        """Whether its latest draft was copied from an earlier reply that the prompt does not hold."""
        return False


class HostDrafter(Drafter):
    """It drafts on the host, so a grammar sees its drafts without waiting for the device."""

    certain = True

    @abstractmethod
    def drafts(self, sequence: CachedSequence, count: int) -> list[int]: ...

    def propose(self, runner: Runner, batch: DraftBatch) -> None:
        for sequence, count in batch:
            runner.write_tokens(sequence, self.drafts(sequence, count), len(sequence.tokens))
