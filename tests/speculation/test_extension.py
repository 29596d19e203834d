"""Lookup extends a neural draft. Times here are modelled, never measured."""

import math

import pytest
from support.devices import ModelledDevice
from support.drafts import TRAINED_DRAFTERS, options_for
from support.replies import GREEDY, check_extensions, open_engine, reply
from support.tiny_models import make_gguf

from localspec.engine.requests import Sampling
from localspec.program.step_buffers import StopRule
from localspec.speculation import policy


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_draft_model_is_extended_and_catches_up(tmp_path, family):
    model = make_gguf(tmp_path, family, "F32")
    engine, prompt, sampling = (
        open_engine(model, model),
        list(range(3, 20)),
        Sampling(seed=1, logit_bias={3: 9.0, 4: 9.0}),
    )
    check_extensions(
        engine, prompt, sampling, reply(engine, prompt, sampling, 60, drafters=[]), engine.info.drafters[0]
    )


@pytest.mark.parametrize("which", TRAINED_DRAFTERS)
def test_attached_drafters_are_extended_too(trained, which):
    engine, [prompt] = open_engine(**options_for(trained, which)), trained.prompts(1, 120)
    check_extensions(engine, prompt, GREEDY, reply(engine, prompt, max_tokens=90, drafters=[]), engine.info.drafters[0])


def test_rows_are_set_aside_as_far_as_the_best_match_would_repay_them():
    own = policy.Choice(None, 2, StopRule([0.9], [0.2, 0.2]))
    choice = policy._extended(own, 0.9, [0, 0.5], [20, 22, 24, 26, 28, 30, 32], token_seconds=10)
    assert (choice.asked, choice.length) == (2, 4)
    assert choice.rule == StopRule([0.9], [*[0.2] * 4, math.inf], [0, math.inf], [0, 0.5])


def test_the_policy_extends_drafts_and_the_reply_is_the_same(trained, monkeypatch):
    """Lookup is poor at this task, so a reply has about two accepted extensions, and training differs by processor."""
    monkeypatch.setattr(ModelledDevice, "pass_seconds", staticmethod(lambda rows: 0.03 + 0.0003 * rows))
    results = []
    for prompt in trained.prompts(6, 400):
        engine = open_engine(trained.target_with_mtp, "mtp,lookup", on=ModelledDevice(0.15))
        observe = engine.scheduler.policy.observe
        engine.scheduler.policy.observe = lambda drafters, own, observe=observe: (
            results.append(own[0].result) or observe(drafters, own)
        )
        assert reply(engine, prompt, max_tokens=200).ids == reply(engine, prompt, max_tokens=200, drafters=[]).ids
    assert sum(each.accepted > each.submitted - each.extended for each in results) >= 3
