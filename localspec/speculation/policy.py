"""The draft policy: allots a step's rows, as a drafter and a draft length for each sequence, by measured gain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

from localspec.cache.sequence import CachedSequence
from localspec.program.operands import MAX_DRAFTS, MAX_STEP_ROWS
from localspec.program.step_buffers import StopRule
from localspec.speculation.drafter import Drafter, Estimator, Offer, VerifyResult
from localspec.speculation.pass_costs import Load, PassCosts

_SHORTEST_HORIZON = 64
# How far a confident draft may run past the best fixed length. A card pays for the launches of steps that it skips.
_CONFIDENT_STEPS = 3
_LEAST_PROBABILITY = 1e-6  # the estimate for a draft that always misses falls to 0


@dataclass(frozen=True)
class Choice:
    drafter: Drafter | None = None
    length: int = 0
    rule: StopRule | None = None  # which may end the draft before its length


class Candidate(NamedTuple):
    """A sequence that is to decode."""

    sequence: CachedSequence
    drafters: Sequence[Drafter]  # that it may use
    remaining: int  # the most tokens that its reply may still take


class Outcome(NamedTuple):
    sequence: CachedSequence
    choice: Choice
    result: VerifyResult
    ids: list[int]  # that it has committed


class Policy:
    """Takes the choices with the fewest expected seconds a token. Not drafting is always among them."""

    def __init__(self, longest: int = MAX_DRAFTS, fixed_length: int | None = None) -> None:
        self._longest = longest if fixed_length is None else fixed_length
        self._fixed = fixed_length is not None
        self.costs = PassCosts()  # of verify passes
        self._latest: dict[Drafter, Estimator] = {}  # from which a new sequence's are forked
        self._own = WeakKeyDictionary[CachedSequence, dict[Drafter, Estimator]]()

    def estimator(self, drafter: Drafter, sequence: CachedSequence) -> Estimator:
        if drafter not in (own := self._own.setdefault(sequence, {})):
            if drafter not in self._latest:
                self._latest[drafter] = drafter.new_estimator()
            own[drafter] = self._latest[drafter].fork()
        return own[drafter]

    def observe(self, drafters: Sequence[Drafter], outcomes: Sequence[Outcome]) -> list[float | None]:
        """Learns from a step, as do the drafters that sat it out.

        Returns, for each sequence, what the verify pass would have taken without its drafts.
        """
        rows = [each.result.submitted + 1 for each in outcomes]
        contexts = [len(each.sequence.tokens) - len(each.ids) for each in outcomes]
        self.costs.observe(sum(rows), outcomes[0].result.seconds, Load.of(contexts, rows))
        for drafter in drafters:
            for sequence, choice, result, ids in outcomes:
                self._latest[drafter] = estimator = self.estimator(drafter, sequence)
                estimator.observe(sequence, ids, result if drafter is choice.drafter else None)
            if results := [each.result for each in outcomes if drafter is each.choice.drafter]:
                self._latest[drafter].observe_step(results)
        seconds = self.costs.up_to(sum(rows) - min(rows) + 1)
        return [seconds[sum(rows) - own] if self.costs else None for own in rows]

    def reset(self) -> None:
        for estimator in self._latest.values():
            estimator.reset()

    def choose(self, batch: Sequence[Candidate]) -> list[Choice]:
        """Their drafts and one more row for each come to at most MAX_STEP_ROWS."""
        most = min(self._longest, MAX_STEP_ROWS // len(batch) - 1) if self._fixed else self._longest
        offers = [self._offers(*each, most) for each in batch]
        if self._fixed:
            best = [max(own, key=lambda pair: max(_expected_tokens(pair[1])), default=None) for own in offers]
            return [Choice(pair[0], len(pair[1].accept_probs)) if pair else Choice() for pair in best]
        if not (any(offers) and self.costs):
            return [Choice()] * len(batch)
        return _Allotment(batch, offers, self.costs).choices()

    def _offers(
        self, sequence: CachedSequence, drafters: Sequence[Drafter], remaining: int, longest: int
    ) -> list[tuple[Drafter, Offer]]:
        most = min(longest, remaining - 1)
        offers = ((each, self.estimator(each, sequence).offer(sequence, most)) for each in drafters if most)
        return [(drafter, offer) for drafter, offer in offers if offer.accept_probs]


class _Draft(NamedTuple):
    """What one sequence is to draft."""

    drafter: Drafter
    offer: Offer
    length: int
    gain: float  # the tokens that it is expected to add
    amortized: float  # the seconds that its catching up adds to each token of the step


class _Allotment:
    """One step's search. Sequences that use the same drafter share its passes, so a draft may pay only in company.

    So each sequence first chooses as if all the others would do the same, and then again, given what they chose.
    """

    def __init__(
        self, batch: Sequence[Candidate], offers: Sequence[list[tuple[Drafter, Offer]]], costs: PassCosts
    ) -> None:
        self._offers, self._count = offers, len(batch)
        contexts = [len(each.sequence.tokens) for each in batch]
        self._longest = [max((len(offer.accept_probs) for _, offer in own), default=0) for own in offers]
        self._verify = costs.up_to(min(MAX_STEP_ROWS, self._count * (1 + max(self._longest))), contexts)
        # What a row of each sequence costs beyond one at the mean context.
        self._dearer = [costs.score_seconds * (context - sum(contexts) / self._count) for context in contexts]
        # Catching up pays back over the rest of the reply, taken to be as long again as the reply so far.
        self._horizons = [min(each.remaining, max(each.sequence.num_generated, _SHORTEST_HORIZON)) for each in batch]

    def choices(self) -> list[Choice]:
        count = self._count
        drafts = [self._if_all_did(index) if count > 1 else None for index in range(count)]
        choices = [Choice(each.drafter, each.length) if each else Choice() for each in drafts]
        for index in range(count):
            drafts[index], choices[index] = None, Choice()
            spare = len(self._verify) - count - sum(each.length for each in choices)
            drafts[index], choices[index], seconds = self._beside(drafts, index, min(spare, self._longest[index]))
        return choices if seconds < self._verify[count - 1] / count else [Choice()] * count

    def _if_all_did(self, index: int) -> _Draft | None:
        count = self._count
        verify = self._own_rows(index, self._verify[count - 1 :: count], count)
        offers = [(drafter, _sharing(offer, copies=count)) for drafter, offer in self._offers[index]]
        best, _ = self._best(index, offers, verify, count, 0.0, copies=count)
        return best and best._replace(offer=dict(self._offers[index])[best.drafter])

    def _beside(self, drafts: Sequence[_Draft | None], index: int, most: int) -> tuple[_Draft | None, Choice, float]:
        """With the seconds that a token of the step then takes."""
        rows, tokens, seconds, amortized = self._count, float(self._count), 0.0, 0.0
        longest: dict[Drafter, _Draft] = {}
        for other, draft in enumerate(drafts):
            if draft:
                rival = longest.get(draft.drafter)
                seconds += _sharing(draft.offer, rival).seconds[draft.length - 1] + self._dearer[other] * draft.length
                rows, tokens, amortized = rows + draft.length, tokens + draft.gain, amortized + draft.amortized
                longest[draft.drafter] = rival if rival and rival.length >= draft.length else draft
        verify = self._own_rows(index, [seconds + each for each in self._verify[rows - 1 : rows + most]])
        offers = [(drafter, _sharing(offer, longest.get(drafter))) for drafter, offer in self._offers[index]]
        best, token_seconds = self._best(index, offers, verify, tokens, amortized)
        if best is None:
            return None, Choice(), token_seconds
        offer = replace(best.offer, accept_probs=best.offer.accept_probs[: len(verify) - 1])
        choice = _with_stops(best.drafter, offer, best.length, verify, token_seconds)
        return best._replace(offer=dict(self._offers[index])[best.drafter]), choice, token_seconds

    def _own_rows(self, index: int, seconds: list[float], copies: int = 1) -> list[float]:
        """The step's `seconds` with 0, 1, ... of this sequence's drafts, at its own context. No row saves time."""
        if dearer := copies * self._dearer[index]:
            return list(accumulate((each + dearer * drafts for drafts, each in enumerate(seconds)), max))
        return seconds

    def _best(
        self,
        index: int,
        offers: Sequence[tuple[Drafter, Offer]],
        verify: Sequence[float],
        tokens: float,
        amortized: float,
        copies: int = 1,
    ) -> tuple[_Draft | None, float]:
        """`tokens` and `amortized` are the step's without this draft. Returns the seconds of a token too."""
        best, best_seconds = None, verify[0] / tokens + amortized
        for drafter, offer in offers:
            own = offer.catch_up_seconds / (self._horizons[index] * self._count)
            lengths = zip(range(1, len(verify)), _expected_tokens(offer), offer.seconds, strict=False)
            for length, expected, drafting in lengths:
                seconds = (drafting + verify[length]) / (tokens + copies * (expected - 1)) + amortized + copies * own
                if seconds < best_seconds:
                    best, best_seconds = _Draft(drafter, offer, length, expected - 1, own), seconds
        return best, best_seconds


def _sharing(offer: Offer, rival: _Draft | None = None, copies: int = 1) -> Offer:
    """With the seconds that it adds to the passes that draft for `rival`, or that it takes for several sequences."""
    if rival is None and copies == 1:
        return offer
    paid, shared = (rival.offer.seconds[rival.length - 1], rival.length) if rival else (0.0, 0)
    seconds = [
        max(0.0, alone - paid) + offer.row_seconds * (min(length, shared) + (copies - 1) * length)
        for length, alone in enumerate(offer.seconds, 1)
    ]
    return replace(offer, seconds=seconds)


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
