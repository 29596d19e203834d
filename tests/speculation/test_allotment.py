"""The policy divides a step's rows among its sequences. Times here are modelled, never measured."""

import itertools
import random
from operator import mul

import pytest
from support.crowds import serve, use_clock
from support.devices import ModelledDevice
from support.replies import GREEDY, open_engine

from localspec.backends.device import ExpertCounts
from localspec.cache.sequence import CachedSequence
from localspec.engine.requests import Request
from localspec.program.operands import MAX_STEP_ROWS
from localspec.speculation.drafter import Estimator, Offer, VerifyResult
from localspec.speculation.pass_costs import Load, PassCosts
from localspec.speculation.policy import Candidate, Choice, Outcome, Policy


class Steady(Estimator):
    """A drafter whose drafts are accepted with the probability that is a sequence's first token."""

    def __init__(self, step_seconds=0.0, **fields):
        self.step_seconds, self._fields = step_seconds, fields

    def new_estimator(self):
        return self

    def offer(self, sequence, most):
        return Offer([sequence.tokens[0]] * most, [self.step_seconds * (i + 1) for i in range(most)], **self._fields)


def policy_for(row_seconds):
    policy = Policy()
    for rows in (MAX_STEP_ROWS, 16, 5, 1, 4, 3):
        policy.costs.observe(rows, 1 + row_seconds * (rows - 1))
    return policy


def lengths(policy, drafter, probabilities, contexts=None):
    sequences = [CachedSequence([p] * n) for p, n in zip(probabilities, contexts or itertools.repeat(1), strict=False)]
    return [each.length for each in policy.choose([Candidate(sequence, [drafter], 999) for sequence in sequences])]


def test_under_load_it_drafts_less():
    found = [max(lengths(policy_for(0.1), Steady(), [0.7] * count)) for count in (1, 4, 16)]
    assert found[0] > found[1] > found[2]


def test_one_slow_pass_does_not_bar_drafting():
    policy = Policy()
    for rows, seconds in [(1, 1), (5, 1), (9, 2), (8, 1), (8, 1)]:
        policy.costs.observe(rows, seconds)
    first = lengths(policy, Steady(0.1), [0.7] * 8)
    assert min(first) > 0
    policy.costs.observe(8 + sum(first), 1)
    assert min(lengths(policy, Steady(0.1), [0.7] * 8)) > 1


def test_a_reply_that_is_ahead_gets_only_the_rows_that_cost_the_others_little():
    def first_length(row_seconds, lead):
        policy, drafter = policy_for(row_seconds), Steady()
        sequences = [CachedSequence([p] * 99) for p in (0.99, 0, 0, 0)]
        for _ in range(20):
            results = [VerifyResult([], [], None, None, 1 + row_seconds * (3 + lead), n, []) for n in (lead, 0, 0, 0)]
            pairs = zip(sequences, results, strict=True)
            policy.observe(
                [], [Outcome(each, Choice(), result, [0] * (1 + result.submitted)) for each, result in pairs]
            )
        return policy.choose([Candidate(each, [drafter], 999) for each in sequences])[0].length

    assert first_length(0.2, lead=0) > first_length(0.2, lead=3) == 0
    assert first_length(0.01, lead=3) == 15


def test_any_offers_fit_in_a_step():
    rng = random.Random(0)
    for _ in range(300):
        drafters = [
            Steady(rng.choice([0, 0.01]), doubted=rng.random() < 0.5, probs_by_bucket=[0.9] * stops, stepwise=stops)
            for stops in rng.choices([False, True], k=3)
        ]
        batch = [
            Candidate(
                CachedSequence([rng.random() ** 0.2]), rng.sample(drafters, rng.randint(0, 3)), rng.randint(1, 30)
            )
            for _ in range(rng.randint(1, 16))
        ]
        choices = policy_for(rng.choice([0, 0.005, 0.05])).choose(batch)
        assert sum(1 + each.length for each in choices) <= MAX_STEP_ROWS
        assert all(choice.length < each.remaining for choice, each in zip(choices, batch, strict=True))


def test_rows_go_where_they_gain():
    sure, likely, hopeless = lengths(policy_for(0.1), Steady(), [0.95, 0.7, 0.1])
    assert sure > likely > hopeless == 0


@pytest.mark.parametrize("count", [4, 5, 16])
def test_free_rows_are_all_used_and_no_more(count):
    drafter = Steady(probs_by_bucket=[0.9], stepwise=True)
    assert count + sum(lengths(policy_for(0), drafter, [0.99] * count)) == MAX_STEP_ROWS


def test_the_search_comes_near_the_best_allotment(monkeypatch):
    monkeypatch.setattr("localspec.speculation.policy._DISCOUNT_IN_COMPANY", 0)
    rng = random.Random(0)
    for _ in range(60):
        row, drafter = rng.choice([0.01, 0.05, 0.2]), Steady(rng.choice([0, 0.05, 0.3]))
        probabilities = [rng.uniform(0.05, 0.9) for _ in range(3)]
        tokens = [list(itertools.accumulate(p**n for n in range(16))) for p in probabilities]

        def speed(counts, row=row, drafter=drafter, tokens=tokens):
            seconds = 1 + row * (2 + sum(counts)) + drafter.step_seconds * max(counts)
            return sum(own[count] for own, count in zip(tokens, counts, strict=True)) / seconds

        best = max(map(speed, itertools.product(range(16), repeat=3)))
        assert speed(lengths(policy_for(row), drafter, probabilities)) > 0.97 * best


TRUE_SHARES = Load(0.02, 2e-5, 4e-6)


def true_seconds(contexts, rows):
    return 1 + 0.01 * sum(rows) + sum(map(mul, TRUE_SHARES, Load.of(contexts, rows)))


def trained_costs(prior):
    rng, costs = random.Random(0), PassCosts(shares=prior)
    for _ in range(40):
        contexts = [rng.choice([1000, 20_000, 100_000]) for _ in range(rng.randint(1, 4))]
        for _ in range(10):
            rows = [rng.randint(1, 6) for _ in contexts]
            costs.observe(
                sum(rows), true_seconds(contexts, rows) * rng.lognormvariate(0, 0.03), Load.of(contexts, rows)
            )
    return costs


@pytest.mark.parametrize("wrong_by", [0.3, 1, 3])
def test_costs_follow_the_contexts_from_a_wrong_prior(wrong_by):
    costs = trained_costs(Load(0.02, 2e-5 / wrong_by, 4e-6 * wrong_by))
    for contexts in ([20_000], [150_000], [20_000] * 4):
        for rows in (2, 4):
            expected = true_seconds(contexts, [rows] * len(contexts))
            assert costs.up_to(rows * len(contexts), contexts)[-1] == pytest.approx(expected, rel=0.15)


def test_a_long_context_gets_fewer_rows_than_its_short_neighbour():
    policy = Policy()
    policy.costs = trained_costs(TRUE_SHARES)
    short, long = lengths(policy, Steady(), [0.7, 0.7], [1000, 150_000])
    assert short > long + 2


@pytest.mark.parametrize("count", [4, 8])
def test_speculation_does_not_lose_in_company(tiny_llama, tiny_draft, useless_draft, monkeypatch, count):
    def seconds(draft):
        engine = open_engine(tiny_llama, draft, on=(device := ModelledDevice()), parallel=count, context=2048)
        use_clock(monkeypatch, lambda: device.seconds)
        device.seconds = 0
        serve(engine, [Request([3 + number, 9], GREEDY, 200, ignore_eos=True) for number in range(count)])
        return device.seconds

    plain = seconds("none")
    assert plain / seconds(tiny_draft) > 0.99 and plain / seconds(useless_draft) > 0.97


def test_each_sequence_has_its_own_acceptance_rates(tiny_llama, useless_draft):
    engine = open_engine(tiny_llama, useless_draft, draft_len=3, parallel=2)
    sequences = [engine.prepare(Request([3, 4], GREEDY, 99, ignore_eos=True, drafters=each)) for each in (None, [])]
    for number, sequence in enumerate(sequences):
        engine.add_request(number, sequence)
    [drafter], policy = engine.runner.programs.drafters, engine.scheduler.policy
    drafter.trial = ()
    policy.estimator(drafter, sequences[1])  # before its neighbour has any rates to inherit
    while sequences[0].num_generated < 60:
        engine.step()
    tried, idle = (policy.estimator(drafter, each).offer(each, 3).accept_probs for each in sequences)
    assert tried[0] < 0.1 and min(idle) > 0.75


@pytest.mark.parametrize("fixed", [0, 2, 15])
def test_a_fixed_length_holds_beside_requests_under_the_policy(fixed):
    def chosen(count):
        drafter, wanted = Steady(), [fixed, *[None] * (count - 1)]
        batch = [Candidate(CachedSequence([0.95 if each is None else 0.01]), [drafter], 999, each) for each in wanted]
        return [each.length for each in policy_for(0.001).choose(batch)]

    for count in (2, 4, 8):
        own, *others = chosen(count)
        assert own == min(fixed, MAX_STEP_ROWS // count - 1)
        assert min(others) > 2 and own + sum(others) + count <= MAX_STEP_ROWS


def fetching_experts(policy, draft_misses, passes=60, longest=6):
    """A first row misses about 20 experts, each draft about `draft_misses` more, and each miss takes 0.02."""
    rng = random.Random(0)
    for _ in range(passes):
        drafts, luck = rng.randint(0, longest), rng.uniform(0.3, 1.7)
        counts = ExpertCounts(0, round(luck * (20 + drafts * draft_misses)), round(luck * drafts * draft_misses))
        result = VerifyResult([0], [0], None, None, 1 + 0.01 * drafts + 0.02 * counts.misses, drafts, [])
        policy.observe_costs([Outcome(CachedSequence([0, 0]), Choice(), result, [0])], counts)
    return policy


def test_the_experts_that_drafts_miss_shorten_them():
    shared, apart = Policy(), Policy()
    shared.costs, apart.costs = (PassCosts(shares=Load(misses=0.01)) for _ in range(2))
    [long], [short] = (lengths(fetching_experts(*each), Steady(), [0.7]) for each in ((shared, 0), (apart, 20)))
    assert long >= short + 4 and short >= 1
    plain, *_, five_rows = apart.costs.up_to(5, [1])
    assert (plain, five_rows) == pytest.approx((1.4, 1.4 + 4 * 0.41), rel=0.15)
    assert apart.costs.up_to(5)[-1] == pytest.approx(1.04, rel=0.15)  # which is what is saved for the next run


def test_drafts_that_once_missed_much_are_tried_again():
    policy = Policy()
    policy.costs = PassCosts(shares=Load(misses=0.01))
    assert lengths(fetching_experts(policy, 200), Steady(), [0.7]) == [0]
    assert lengths(fetching_experts(policy, 0, longest=0), Steady(), [0.7]) != [0]
