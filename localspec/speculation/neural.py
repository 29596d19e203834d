"""What drafters that run a network have in common: their estimates, and their place in the sequence."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from localspec.backends.device import Device, Stopwatch
from localspec.program.operands import MAX_DECODE_ROWS, MAX_DRAFTS, Ring, Tensor
from localspec.program.recorder import PassKind, Program, Recorder, record
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, Span, StepBuffers
from localspec.speculation.drafter import DamagedDrafterError, Drafter, Offer
from localspec.speculation.estimates import AcceptanceRate, PassCosts, Trust

# The prior probability of a first draft. It rises while the drafter is idle, so that even a good rival is challenged.
_PRIOR, _HIGHEST_PRIOR = 0.75, 0.99
_DOUBT_KEPT_PER_IDLE_TOKEN, _HOPE_KEPT_PER_ROUND = 0.997, 0.85
# An idle drafter's measured costs shrink, so that a slow moment cannot bar it for good.
_COST_KEPT_PER_IDLE_TOKEN = 0.999
# A little above each confidence bucket's confidence: sampling accepts more than the likeliest token.
_BUCKET_PRIORS = tuple(
    0.98 - 0.75 * (1 - (bucket + 0.5) / CONFIDENCE_BUCKETS) ** 2 for bucket in range(CONFIDENCE_BUCKETS)
)


class NeuralDrafter(Drafter):
    """`read` caches real positions, and `logits` gives those of a draft."""

    longest = MAX_DRAFTS
    stepwise = True

    def __init__(
        self,
        name: str,
        device: Device,
        state: StepBuffers,
        read: Callable[[Recorder], object],
        step: Program,
        logits: Callable[[Recorder], Tensor],
    ) -> None:
        def check(p: Recorder) -> None:
            row = logits(p)
            self._checked = Ring.of("draft logits", 1, row.width)
            p.save_hidden(row, self._checked)

        self.name = name
        self._device = device
        self._read = record(state, device.prefill_rows, read, PassKind.PREFILL)
        self._step, self._check = step, record(state, 1, check)
        self.programs = [self._read, self._step, self._check]
        self._step_costs = PassCosts()
        self._passes: list[tuple[Program, Span, Stopwatch]] = []  # whose time has not been taken yet
        self._seconds_per_token = 0.0  # of reading, at position 0
        self._growth = 0.0  # what each earlier position adds to that, as a share of it
        self._idle_tokens = 0
        self.forget()

    def warm_up(self, context: int) -> None:
        """Times a few passes, so that the first offer has costs to go on, and checks that the weights make sense."""
        self._run(self._read, Span(0, min(self._read.max_rows, 2 * MAX_DECODE_ROWS, context)))
        self._device.run(self._check, Span(1, 1))
        if not np.isfinite(self._device.read(self._checked.buffer)).all():
            raise DamagedDrafterError(
                f"The drafter {self.name} is damaged: its output is not a number. Download it again."
            )
        for _ in range(2):
            self.begin([0], 0, 0)
            self._propose(1)
        self._device.wait()
        self._take_times()  # now, as a long prefill would push them out before the first offer
        self.forget()

    def forget(self) -> None:
        self.begin([], 0, 0)
        self._prior, self._trust = _PRIOR, Trust()
        self._accept_probs = [AcceptanceRate() for _ in range(self.longest)]
        self._probs_by_bucket = [AcceptanceRate() for _ in range(CONFIDENCE_BUCKETS)]

    def begin(self, tokens: Sequence[int], kept: int, cached: int) -> None:
        self._length, self.evaluated = len(tokens), cached
        self._asked = self._submitted = 0
        self._buckets: Sequence[int] = ()

    def offer(self, most: int) -> Offer:
        self._take_times()
        accept_probs = [self._prior]
        for probability in self._accept_probs[:most]:  # with little evidence, a slot is taken to be like the one before
            accept_probs.append(probability.estimate(accept_probs[-1]))
        accept_probs[1] *= self._trust.estimate()
        hope = _COST_KEPT_PER_IDLE_TOKEN**self._idle_tokens
        seconds = [hope * each for each in self._draft_seconds(len(accept_probs) - 1)]
        catch_up = self._reading_work(self.evaluated, self._length - 1 - self.evaluated) * self._seconds_per_token
        by_bucket = list(map(self._probability_of, range(CONFIDENCE_BUCKETS)))
        return Offer(accept_probs[1:], seconds, catch_up, by_bucket, self.stepwise, self._trust.doubted)

    def draft(self, count: int) -> None:
        self._propose(count)
        self._asked = count

    def review(self, submitted: int, buckets: Sequence[int]) -> None:
        self._submitted, self._buckets = submitted, buckets
        if self.stepwise and (skipped := self._asked - len(buckets)):
            self._take_back(skipped)

    def commit(self, tokens: Sequence[int], accepted: int) -> None:
        for probability in (*self._accept_probs[len(self._buckets) :], *self._probs_by_bucket):
            probability.fade(len(tokens))
        for slot, bucket in enumerate(self._buckets[: accepted + 1]):
            if slot < self._submitted:
                self._accept_probs[slot].observe(slot < accepted)
                self._probs_by_bucket[bucket].observe(slot < accepted)
            else:  # leaving out the drafts that were held back would flatter the slot
                self._accept_probs[slot].observe(self._probability_of(bucket))
        if self._buckets and self._submitted:
            self._trust.observe(accepted > 0)
        else:
            self._trust.fade(len(tokens))
        if self._buckets:
            self._idle_tokens, self._prior = 0, _PRIOR + (self._prior - _PRIOR) * _HOPE_KEPT_PER_ROUND
        else:
            self._idle_tokens += len(tokens)
            self._seconds_per_token *= _COST_KEPT_PER_IDLE_TOKEN ** len(tokens)
            self._prior = _HIGHEST_PRIOR - (_HIGHEST_PRIOR - self._prior) * _DOUBT_KEPT_PER_IDLE_TOKEN ** len(tokens)
        self._length += len(tokens)
        self.evaluated = min(self.evaluated, self._length - 1)
        self._buckets = ()

    @abstractmethod
    def _propose(self, count: int) -> None: ...

    def _take_back(self, skipped: int) -> None:
        """The last steps did nothing, since the draft had stopped."""
        del self._passes[-skipped:]

    def _probability_of(self, bucket: int) -> float:
        return self._probs_by_bucket[bucket].estimate(_BUCKET_PRIORS[bucket])

    def _reading_work(self, position: int, rows: int) -> float:
        """In tokens at position 0."""
        return rows * (1 + self._growth * (position + rows / 2))

    def _draft_seconds(self, most: int) -> list[float]:
        """For 1, 2, ... most drafts. By default each takes one step."""
        step = self._step_costs.up_to(1)[0]
        return [step * (slot + 1) for slot in range(most)]

    def _step_size(self, span: Span) -> int | None:
        """The key under which a step's time is kept; None for a step that is not typical."""
        return 1 if span.rows <= 2 else None

    def _run(self, program: Program, span: Span) -> None:
        self._passes.append((program, span, self._device.run(program, span)))
        del self._passes[: -2 * MAX_DECODE_ROWS]  # a drafter that no request asks for makes no offers

    def _take_times(self) -> None:
        for program, span, stopwatch in self._passes:
            if not stopwatch.seconds:  # still queued
                continue
            if program is self._read and span.rows >= MAX_DECODE_ROWS:
                self._seconds_per_token = stopwatch.seconds / self._reading_work(span.position, span.rows)
            elif program is self._step and (size := self._step_size(span)):
                self._step_costs.observe(size, stopwatch.seconds)
        self._passes.clear()
