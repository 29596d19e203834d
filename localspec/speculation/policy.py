"""The draft policy: chooses each round's drafter and draft length, from statistics that it keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from localspec.cache.sequence import CachedSequence
from localspec.program.operands import MAX_DRAFTS
from localspec.program.step_buffers import StopRule
from localspec.speculation.drafter import Drafter, Estimator, Offer, VerifyResult
from localspec.speculation.estimates import PassCosts

_SHORTEST_HORIZON = 64
# How far a confident draft may run past the best fixed length. A card pays for the launches of steps that it skips.
_CONFIDENT_STEPS = 3
_LEAST_PROBABILITY = 1e-6  # the estimate for a draft that always misses falls to 0


@dataclass(frozen=True)
class Choice:
    drafter: Drafter | None = None
    length: int = 0
    rule: StopRule | None = None  # which may end the draft before its length


class Policy:
    """Takes the choice with the fewest expected seconds a token. Not drafting is always among the choices."""

    def __init__(self, longest: int = MAX_DRAFTS, fixed_length: int | None = None) -> None:
        self._longest = longest if fixed_length is None else fixed_length
        self._fixed = fixed_length is not None
        self.costs = PassCosts()  # of verify passes
        self._estimators: dict[Drafter, Estimator] = {}

    def estimator(self, drafter: Drafter) -> Estimator:
        if drafter not in self._estimators:
            self._estimators[drafter] = drafter.new_estimator()
        return self._estimators[drafter]

    def observe(
        self,
        sequence: CachedSequence,
        drafters: Sequence[Drafter],
        choice: Choice,
        result: VerifyResult,
        ids: list[int],
    ) -> None:
        """A round has committed `ids`. The drafters that sat it out learn from that too."""
        self.costs.observe(result.submitted + 1, result.seconds)
        for drafter in drafters:
            self.estimator(drafter).observe(sequence, ids, result if drafter is choice.drafter else None)

    def reset(self) -> None:
        for estimator in self._estimators.values():
            estimator.reset()

    def plain_seconds(self) -> float | None:
        """What a round without drafts would take, judging by recent passes."""
        return self.costs.up_to(1)[0] if self.costs else None

    def choose(self, sequence: CachedSequence, drafters: Sequence[Drafter], remaining: int) -> Choice:
        """`remaining` is the most tokens that the reply may still take."""
        most = min(self._longest, remaining - 1)
        offers = [(each, self.estimator(each).offer(sequence, most)) for each in drafters if most]
        offers = [(drafter, offer) for drafter, offer in offers if offer.accept_probs]
        if self._fixed and offers:
            drafter, offer = max(offers, key=lambda pair: max(_expected_tokens(pair[1])))
            return Choice(drafter, len(offer.accept_probs))
        if not (offers and self.costs):
            return Choice()

        # Catching up pays back over the rest of the reply, taken to be as long again as the reply so far.
        horizon = min(remaining, max(sequence.num_generated, _SHORTEST_HORIZON))
        verify = self.costs.up_to(most + 1)
        best, best_seconds = None, verify[0]
        for drafter, offer in offers:
            for index, tokens in enumerate(_expected_tokens(offer)):
                seconds = (offer.seconds[index] + verify[index + 1]) / tokens + offer.catch_up_seconds / horizon
                if seconds < best_seconds:
                    best, best_seconds = (drafter, offer, index + 1), seconds
        return _with_stops(*best, verify, best_seconds) if best else Choice()


def _with_stops(drafter: Drafter, offer: Offer, length: int, verify: Sequence[float], token_seconds: float) -> Choice:
    """A draft is worth its time if the probability that it gives a token is at least that time's share of a token's."""
    if offer.doubted:
        return Choice(drafter, 1)
    if not offer.probs_by_bucket:
        return Choice(drafter, length)
    if offer.stepwise:
        length = min(length + _CONFIDENT_STEPS, len(offer.accept_probs))
    submit = [(more - fewer) / token_seconds for fewer, more in pairwise(verify[: length + 1])]
    # The next step is paid for whatever its draft is like, and its row only if that looks good.
    steps = [(more - fewer) / token_seconds for fewer, more in pairwise(offer.seconds[:length])] * offer.stepwise
    accept_probs = [max(probability, _LEAST_PROBABILITY) for probability in offer.accept_probs[1:]]
    go_on = [step / probability + row for step, probability, row in zip(steps, accept_probs, submit[1:], strict=False)]
    return Choice(drafter, length, StopRule(offer.probs_by_bucket, submit, go_on))


def _expected_tokens(offer: Offer) -> Iterator[float]:
    """Of a round with 1, 2, ... drafts, the target's own token included."""
    tokens = survival = 1.0
    for probability in offer.accept_probs:
        survival *= probability
        tokens += survival
        yield tokens
