"""The draft policy: allots a step's rows, as a drafter and a draft length for each sequence, by measured gain."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, pairwise
from operator import mul
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from localspec.backends.device import NO_EXPERTS, ExpertCounts
from localspec.cache.sequence import CachedSequence
from localspec.program.operands import MAX_DRAFTS, MAX_STEP_ROWS
from localspec.program.step_buffers import StopRule
from localspec.speculation.drafter import Drafter, Estimator, Offer, VerifyResult
from localspec.speculation.pass_costs import Load, PassCosts

_SHORTEST_HORIZON = 64
# How far a confident draft may run past the best fixed length. A card pays for the launches of steps that it skips.
_CONFIDENT_STEPS = 3
_PACE_KEPT_PER_ROUND = 0.9
# The share of a draft's gain that is not counted in a large batch. A reply that ends sooner leaves the others' steps
# dearer by the token, unless another request is there to take its slot.
_DISCOUNT_IN_COMPANY = 0.2
_LEAST_PROBABILITY = 1e-6  # the estimate for a draft that always misses falls to 0


@dataclass(frozen=True)
class Choice:
    drafter: Drafter | None = None
    length: int = 0
    rule: StopRule | None = None  # which may end the draft before its length
    extension: int = 0  # the end of that length, which only lookup may fill, on the device

    @property
    def asked(self) -> int:
        """Of the drafter itself."""
        return self.length - self.extension


class Candidate(NamedTuple):
    """A sequence that is to decode."""

    sequence: CachedSequence
    drafters: Sequence[Drafter]  # that it may use
    remaining: int  # the most tokens that its reply may still take
    draft_len: int | Literal["auto"] | None = None  # in place of the policy's `fixed_length`; auto is no fixed length


class Outcome(NamedTuple):
    sequence: CachedSequence
    choice: Choice
    result: VerifyResult
    ids: list[int]  # that it has committed


class Policy:
    """Takes the choices with the fewest expected seconds a token. Not drafting is always among them."""

    def __init__(self, longest: int = MAX_DRAFTS, fixed_length: int | None = None) -> None:
        self._longest, self._fixed_length = longest, fixed_length
        self.costs = PassCosts()  # of verify passes
        self._latest: dict[Drafter, Estimator] = {}  # from which a new sequence's are forked
        self._paces = WeakKeyDictionary[CachedSequence, float]()  # the tokens of a recent round
        self._own = WeakKeyDictionary[CachedSequence, dict[Drafter, Estimator]]()

    def estimator(self, drafter: Drafter, sequence: CachedSequence) -> Estimator:
        if drafter not in (own := self._own.setdefault(sequence, {})):
            if drafter not in self._latest:
                self._latest[drafter] = drafter.new_estimator()
            own[drafter] = self._latest[drafter].fork()
        return own[drafter]

    def observe(self, drafters: Sequence[Drafter], outcomes: Sequence[Outcome]) -> None:
        """Learns from a step's tokens, as do the drafters that sat it out."""
        for sequence, _, _, ids in outcomes:
            self._paces[sequence] = len(ids) + _PACE_KEPT_PER_ROUND * (self._paces.get(sequence, 1) - len(ids))
        for drafter in drafters:
            for sequence, choice, result, ids in outcomes:
                self._latest[drafter] = estimator = self.estimator(drafter, sequence)
                own, asked = (result, choice.asked) if drafter is choice.drafter else (None, 0)
                estimator.observe(sequence, ids, own, asked, len(outcomes))

    def observe_costs(self, outcomes: Sequence[Outcome], experts: ExpertCounts = NO_EXPERTS) -> list[float | None]:
        """Learns from the same step's times. They change slowly, so the next step may have been chosen without them.

        Returns, for each sequence, what the verify pass would have taken without its drafts.
        """
        rows = [each.result.submitted + 1 for each in outcomes]
        contexts = [len(each.sequence.tokens) - len(each.ids) for each in outcomes]
        self.costs.observe(sum(rows), outcomes[0].result.seconds, Load.of(contexts, rows, experts.misses))
        self.costs.misses.observe(experts, len(rows), sum(rows) - len(rows))
        for drafter, estimator in self._latest.items():
            if results := [each.result for each in outcomes if drafter is each.choice.drafter]:
                estimator.observe_step(results)
        seconds = self.costs.up_to(sum(rows) - min(rows) + 1, contexts)
        return [seconds[sum(rows) - each] if self.costs else None for each in rows]

    def reset(self) -> None:
        for estimator in self._latest.values():
            estimator.reset()

    def choose(self, batch: Sequence[Candidate]) -> list[Choice]:
        """Their drafts and one more row for each come to at most MAX_STEP_ROWS."""
        weights, share = self._weights(batch), MAX_STEP_ROWS // len(batch) - 1
        offers: list[dict[Drafter, Offer]] = []
        fixed: dict[int, _Draft | None] = {}  # by index in the batch. The others are allotted around these
        for index, each in enumerate(batch):
            length = self._fixed_length if each.draft_len is None else each.draft_len
            if isinstance(length, int):
                fixed[index] = _likeliest(self._offers(each, min(length, share)), weights[index])
            offers.append({} if index in fixed else self._offers(each, self._longest))
        if not (any(offers) and self.costs):
            return [_choice(fixed.get(index)) for index in range(len(batch))]
        [plain] = self.costs.up_to(1)
        offers = [
            {key: each for key, each in own.items() if each.catch_up_seconds <= each.patience * plain} for own in offers
        ]
        # In company, the rows that are set aside for an extension, and mostly trimmed, would be lost to the others.
        alone = [self.estimator(each, batch[0].sequence) for each in batch[0].drafters] * (len(batch) == 1)
        match_probs = [probability for each in alone for probability in each.match_probs()]
        return _Allotment(batch, offers, fixed, weights, self.costs, match_probs).choices()

    def _weights(self, batch: Sequence[Candidate]) -> list[float]:
        """What an accepted draft is worth to each sequence, in tokens. A lone sequence's is 1.

        This is proportional fairness. A batch takes as many steps as its slowest reply, which the others' drafts delay.
        """
        slowness = [1 / self._paces.get(each.sequence, 1) for each in batch]
        total = len(batch) - _DISCOUNT_IN_COMPANY * (len(batch) - 1)
        return [total * each / sum(slowness) for each in slowness]

    def _offers(self, candidate: Candidate, longest: int) -> dict[Drafter, Offer]:
        sequence, drafters, remaining, _ = candidate
        most = min(longest, remaining - 1)
        offers = ((each, self.estimator(each, sequence).offer(sequence, most)) for each in drafters if most)
        return {drafter: offer for drafter, offer in offers if offer.accept_probs}


class _Draft(NamedTuple):
    """What one sequence is to draft."""

    drafter: Drafter
    offer: Offer
    length: int
    gain: float  # the tokens that it is expected to add, times its sequence's weight


def _likeliest(offers: dict[Drafter, Offer], weight: float) -> _Draft | None:
    """The whole offer that is expected to give the most tokens, whatever it costs."""
    drafts = (_Draft(key, each, len(each.accept_probs), [*_gains(each, weight)][-1]) for key, each in offers.items())
    return max(drafts, key=lambda each: each.gain, default=None)


def _choice(draft: _Draft | None) -> Choice:
    return Choice(draft.drafter, draft.length) if draft else Choice()


class _Allotment:
    """One step's search. Sequences that use the same drafter share its passes, so a draft may pay only in company.

    So it starts from each drafter's best length for all of them. Then each in turn chooses, given the others' drafts.
    """

    def __init__(
        self,
        batch: Sequence[Candidate],
        offers: Sequence[dict[Drafter, Offer]],
        fixed: dict[int, _Draft | None],
        weights: list[float],
        costs: PassCosts,
        match_probs: Sequence[float],
    ) -> None:
        self._match_probs, self._fixed = match_probs, fixed
        self._offers, self._weights, self._count = offers, weights, (count := len(batch))
        contexts = [len(each.sequence.tokens) for each in batch]
        self._longest = [max((len(offer.accept_probs) for offer in own.values()), default=0) for own in offers]
        rows = count + sum(self._longest) + sum(each.length for each in fixed.values() if each)
        self._verify = costs.up_to(min(MAX_STEP_ROWS, rows), contexts)
        # What a row of each sequence costs beyond one at the mean context.
        self._dearer = [costs.score_seconds * (context - sum(contexts) / count) for context in contexts]
        # Catching up pays back over the tokens of all, until this reply is as long again as it is so far.
        self._horizons = [
            count * min(each.remaining, max(each.sequence.num_generated, _SHORTEST_HORIZON)) for each in batch
        ]

    def choices(self) -> list[Choice]:
        count, drafts = self._count, [self._fixed.get(index) for index in range(self._count)]
        for drafter in dict.fromkeys(drafter for own in self._offers for drafter in own) if count > 1 else ():
            for index, draft in self._at_one_length(drafter).items():
                drafts[index] = max(drafts[index] or draft, draft, key=lambda each: each.gain)
        choices = list(map(_choice, drafts))
        for index in (index for index in range(count) if index not in self._fixed):
            drafts[index], choices[index] = None, Choice()
            spare = len(self._verify) - count - sum(each.length for each in choices)
            drafts[index], choices[index] = self._beside(drafts, index, min(spare, self._longest[index]))
        return choices

    def _at_one_length(self, drafter: Drafter) -> dict[int, _Draft]:
        """Lengthens the drafts for as long as that pays. None is longer than an equal share of the rows."""
        users = {index: own[drafter] for index, own in enumerate(self._offers) if drafter in own}
        gains = {index: list(_gains(offer, self._weights[index])) for index, offer in users.items()}
        best, best_seconds = {}, self._verify[self._count - 1] / self._count
        for length in range(1, min(MAX_STEP_ROWS // self._count, 1 + max(map(len, gains.values())))):
            own = {index: each[:length] for index, each in gains.items()}
            drafts = {index: _Draft(drafter, users[index], len(each), each[-1]) for index, each in own.items()}
            rows, tokens, seconds, amortized, _ = self._totals(drafts.items())
            if (token_seconds := (seconds + self._verify[rows - 1]) / tokens + amortized) < best_seconds:
                best, best_seconds = drafts, token_seconds
            elif best:
                break
        return best

    def _beside(self, drafts: Sequence[_Draft | None], index: int, most: int) -> tuple[_Draft | None, Choice]:
        """The best for one sequence. The draft is never longer than the choice, whose rows are set aside."""
        rows, tokens, seconds, amortized, longest = self._totals(enumerate(drafts))
        # The step's seconds with 0, 1, ... rows of drafts from this sequence, of which none can save time.
        passes = enumerate(self._verify[rows - 1 : rows + most])
        verify = list(accumulate((seconds + each + self._dearer[index] * extra for extra, each in passes), max))
        best, best_seconds, weight = None, verify[0] / tokens + amortized, self._weights[index]
        for drafter, offer in self._offers[index].items():
            catching_up = amortized + offer.catch_up_seconds / self._horizons[index]
            added = _added_seconds(offer, longest.get(drafter))
            for length, gain, drafting in zip(range(1, most + 1), _gains(offer, weight), added, strict=False):
                token_seconds = (drafting + verify[length]) / (tokens + gain) + catching_up
                if token_seconds < best_seconds:
                    best, best_seconds = _Draft(drafter, offer, length, gain), token_seconds
        if best is None:
            return None, Choice()
        if best.offer.doubted:
            return best._replace(length=1, gain=next(_gains(best.offer, weight))), Choice(best.drafter, 1)
        added = _added_seconds(best.offer, longest.get(best.drafter))
        offer = replace(best.offer, accept_probs=best.offer.accept_probs[:most], seconds=added)
        choice = _with_stops(best.drafter, offer, best.length, verify, weight * best_seconds)
        if self._match_probs and choice.rule:
            survival = math.prod(offer.at(best.length).accept_probs[: best.length])
            choice = _extended(choice, survival, self._match_probs, verify, best_seconds)
        return best, choice

    def _totals(
        self, drafts: Iterable[tuple[int, _Draft | None]]
    ) -> tuple[int, float, float, float, dict[Drafter, _Draft]]:
        """The step's rows, its tokens, its seconds beyond a verify pass at the mean context, what catching up adds to
        each token, and each drafter's longest draft."""
        rows, tokens, seconds, amortized = self._count, float(self._count), 0.0, 0.0
        longest: dict[Drafter, _Draft] = {}
        for index, draft in drafts:
            if draft:
                rival, length = longest.get(draft.drafter), draft.length
                rows, tokens = rows + length, tokens + draft.gain
                seconds += _added_seconds(draft.offer, rival, length, length)[0] + self._dearer[index] * length
                amortized += draft.offer.catch_up_seconds / self._horizons[index]
                longest[draft.drafter] = rival if rival and rival.length >= length else draft
        return rows, tokens, seconds, amortized, longest


def _added_seconds(offer: Offer, rival: _Draft | None, fewest: int = 1, most: int = MAX_DRAFTS) -> Sequence[float]:
    """What `fewest` to `most` drafts add to the passes that their drafter runs for `rival` anyway."""
    if rival is None:
        return offer.seconds[fewest - 1 : most]
    paid, shared, row = rival.offer.seconds[rival.length - 1], rival.length, offer.row_seconds
    return [  # without max and min, whose calls would be most of a batch's search
        (seconds - paid if seconds > paid else 0.0) + row * (length if length < shared else shared)
        for length, seconds in enumerate(offer.seconds[fewest - 1 : most], fewest)
    ]


def _with_stops(drafter: Drafter, offer: Offer, length: int, verify: Sequence[float], token_seconds: float) -> Choice:
    """A draft is worth its time if the probability that it gives a token is at least that time's share of a token's."""
    if not offer.probs_by_bucket:
        return Choice(drafter, length)
    if offer.stepwise:
        length = min(length + _CONFIDENT_STEPS, len(offer.accept_probs))
    submit = [(more - fewer) / token_seconds for fewer, more in pairwise(verify[: length + 1])]
    # The next step is paid for whatever its draft is like, and its row only if that looks good.
    steps = [(more - fewer) / token_seconds for fewer, more in pairwise(offer.seconds[:length])] * offer.stepwise
    accept_probs = [max(probability, _LEAST_PROBABILITY) for probability in offer.accept_probs[1:]]
    go_on = [step / probability + row for step, probability, row in zip(steps, accept_probs, submit[1:], strict=False)]
    return Choice(drafter, length, StopRule(offer.at(length).probs_by_bucket, submit, go_on))


def _extended(
    choice: Choice, survival: float, match_probs: Sequence[float], verify: Sequence[float], token_seconds: float
) -> Choice:
    """Sets aside the rows that the best of matches would repay, after a draft with the usual `survival`."""
    assert choice.rule
    floors, length = [(more - fewer) / token_seconds for fewer, more in pairwise(verify)], choice.length
    while length < len(floors) and (survival := survival * max(match_probs)) > floors[length]:
        length += 1
    go_on = choice.rule.go_on_floors
    go_on = [*go_on, *[0.0] * (choice.length - 1 - len(go_on)), math.inf]  # only a draft that has stopped is extended
    rule = StopRule(choice.rule.accept_probs, [*floors[:length], math.inf], go_on, match_probs)
    return Choice(choice.drafter, length, rule, length - choice.length)


def _gains(offer: Offer, weight: float = 1.0) -> Iterator[float]:
    """The accepted drafts that are expected of 1, 2, ... drafts, times the weight."""
    gains = (weight * each for each in accumulate(accumulate(offer.accept_probs, mul)))
    if offer.shorter is None:
        return gains
    return chain(_gains(offer.shorter, weight), islice(gains, len(offer.shorter.accept_probs), None))
