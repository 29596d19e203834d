"""With the policy on, both acceptance rules keep the target's distribution over whole replies."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare
from support import passes
from support.crowds import serve
from support.devices import ModelledDevice
from support.drafts import read_drafts
from support.gguf_edit import edited
from support.replies import Extending, fix_rules, open_engine

from localspec.engine.requests import Request, Sampling
from localspec.engine.runner import ModelRunner
from localspec.program.batch import Span
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, StopRule, dense_proposals

TOKENS, LENGTH, TEMPERATURE, PRESENCE = (5, 6, 7), 4, 1.5, 0.4
PROMPT = [5, 6, 7, 7, 5, 6, 6, 5, 7, 5, 6, 7, 7, 5]
REPLIES, AT_ONCE = 2500, 20
SIGNIFICANCE = 1e-3


@pytest.fixture(scope="module")
def exact(tiny_llama):
    """The probability of every possible reply, from the target's logits alone."""
    runner, accept_probs = passes.ModelRunner(tiny_llama, "cpu"), {}
    for ids in itertools.product(TOKENS, repeat=LENGTH):
        logits = runner.logits([*PROMPT, *ids])[len(PROMPT) - 1 :, TOKENS]
        penalties = [PRESENCE * np.equal(TOKENS, last) for last in (-1, *ids)]
        steps = softmax((logits.astype(np.float64) - penalties) / TEMPERATURE, axis=1)
        accept_probs[ids] = np.prod([steps[index, TOKENS.index(token)] for index, token in enumerate(ids)])
    return accept_probs


def sample(target, draft, exact, *, seeded, rules=None, runner=ModelRunner, parallel=1, policy=None):
    """The p-value of the replies under the exact distribution, and the rounds that made them."""
    engine = open_engine(target, draft, on=ModelledDevice(draft_share=0.03), parallel=parallel)
    engine.runner = runner(engine.device, engine.runner.programs)
    if policy:
        engine.scheduler.policy = policy
    if rules:
        fix_rules(engine, LENGTH - 1, rules)
    sampling = Sampling(
        temperature=TEMPERATURE,
        top_k=len(TOKENS),
        top_p=1,
        min_p=0,
        presence_penalty=PRESENCE,
        repeat_last_n=1,
        logit_bias=dict.fromkeys(TOKENS, 50.0),
    )
    counts, rounds = Counter(), []
    for first in range(0, REPLIES, AT_ONCE):
        engine.reset_cache()
        seeds = range(first, first + AT_ONCE) if seeded else [None] * AT_ONCE
        served = serve(
            engine, [Request(PROMPT, replace(sampling, seed=each), LENGTH, ignore_eos=True) for each in seeds]
        )
        counts.update(served.finished(number).ids for number in range(AT_ONCE))
        rounds += [each for step in served.steps for each in step]
        assert max(map(len, served.steps)) == parallel
    observed, expected = np.array([[counts[ids], probability * REPLIES] for ids, probability in exact.items()]).T
    # The rarest replies share one cell, as the test needs about five expected in each.
    cells = np.maximum(np.argsort(np.argsort(expected)), max(1, (expected < 5).sum()))
    cells -= cells.min()
    return chisquare(np.bincount(cells, observed), np.bincount(cells, expected)).pvalue, rounds


@pytest.mark.parametrize("seeded", [False, True], ids=["rejection", "seeded"])
@pytest.mark.parametrize("drafters", ["{draft}", "lookup", "{draft},lookup"])
def test_replies_follow_the_target(tiny_llama, useless_draft, exact, seeded, drafters, seeded_keys):
    p_value, rounds = sample(tiny_llama, drafters.format(draft=useless_draft), exact, seeded=seeded)
    assert p_value > SIGNIFICANCE
    assert len({each.drafter for each in rounds} - {None}) == len(drafters.split(","))
    assert sum(each.accepted > 0 for each in rounds) > REPLIES / 4
    assert sum(each.accepted < each.drafted for each in rounds) > REPLIES / 4
    assert len({each.drafted for each in rounds}) > 2


def test_replies_in_company_follow_the_target(tiny_llama, useless_draft, exact, seeded_keys):
    """Neighbours draft to other lengths, and each is judged against its own drafter's distribution."""
    sure = [1] * CONFIDENCE_BUCKETS
    rules = [StopRule(), StopRule(sure, [0, 2]), StopRule(sure, [2])]
    p_value, rounds = sample(tiny_llama, useless_draft, exact, seeded=False, rules=rules, parallel=4)
    assert p_value > SIGNIFICANCE
    assert min(Counter(each.accepted < each.drafted for each in rounds if each.drafted).values()) > REPLIES / 4


def test_stopping_on_confidence_keeps_the_distribution(tiny_llama, useless_draft, exact, tmp_path, seeded_keys):
    """Every other confidence bucket stops the draft, so where it ends is a wild function of the drafts before."""
    sharp = edited(useless_draft, tmp_path / "sharp.gguf", tensors={"output_norm.weight": np.full(256, 4.0)})
    accept_probs, floors = np.arange(CONFIDENCE_BUCKETS) % 2, [0.5] * LENGTH
    rules = [
        StopRule(accept_probs, floors),
        StopRule(1 - accept_probs, floors),
        StopRule(accept_probs, go_on_floors=floors),
    ]
    p_value, rounds = sample(tiny_llama, sharp, exact, seeded=False, rules=rules)
    assert p_value > SIGNIFICANCE
    assert min(Counter(each.drafted for each in rounds if each.drafter)[length] for length in range(3)) > REPLIES / 10


def test_extending_a_draft_keeps_the_distribution(tiny_llama, useless_draft, exact, seeded_keys):
    """The extension's tokens must be judged as certain, and not by what the drafter last left in their places."""
    p_value, rounds = sample(tiny_llama, useless_draft, exact, seeded=False, policy=Extending(), parallel=4)
    assert p_value > SIGNIFICANCE
    assert min(Counter(each.accepted for each in rounds if each.drafted == 3)[count] for count in range(4)) > 50


def test_dropping_unlikely_drafts_is_caught(tiny_llama, useless_draft, exact, seeded_keys):
    """Deciding by the token that was drawn is the slip that the contract forbids."""

    class LikelyDraftsOnly(ModelRunner):
        def verify(self, parts, masked):
            [(sequence, span)] = parts
            drafts = read_drafts(self, sequence, span)
            proposals = dense_proposals(self.device.read(self.programs.buffers.sampler.proposals))
            likely = proposals[np.arange(len(drafts)), np.array(drafts, int)] >= 0.3
            return super().verify([(sequence, Span(span.position, 1 + int(likely.cumprod().sum()), span.replayed))])

    assert sample(tiny_llama, useless_draft, exact, seeded=False, runner=LikelyDraftsOnly)[0] < SIGNIFICANCE**2
