"""Speculation does not lose. Times here are modelled, never measured."""

import numpy as np
import pytest
from support.devices import ModelledDevice
from support.replies import GREEDY, ScriptedDrafter, acceptance, generate, open_engine, reply

from localspec.backends.cpu.device import CpuDevice
from localspec.engine.requests import Request

PROMPT = np.random.default_rng(0).integers(3, 400, 900).tolist()


def modelled_run(target, draft, prompt, tokens, draft_share=0.08, **options):
    device = ModelledDevice(draft_share)
    engine = open_engine(target, draft, on=device, **options)
    device.seconds = 0
    return generate(engine, prompt, max_tokens=tokens)[0], device.seconds


def test_a_good_drafter_gains(tiny_llama, tiny_draft):
    plain, drafted = (modelled_run(tiny_llama, draft, PROMPT[:20], 300)[1] for draft in ("none", tiny_draft))
    assert plain / drafted > 1.4


def test_a_drafter_that_is_always_wrong_is_paused_and_tried_again(tiny_llama, wrong_draft):
    """Its catching up is nearly free, so it is soon worth another try."""
    rounds, seconds = modelled_run(tiny_llama, wrong_draft, PROMPT[:20], 1000, draft_share=0.01)
    lengths = [each.drafted for each in rounds]
    assert not any(lengths[:64]) and max(lengths) == 1 and np.count_nonzero(lengths) < 80
    assert modelled_run(tiny_llama, "none", PROMPT[:20], 1000)[1] / seconds > 0.98


def test_a_drafter_that_is_always_wrong_costs_little_from_the_first_reply_on(tiny_llama, wrong_draft):
    """Catching up on every token would cost 3%."""
    engine, retried = open_engine(tiny_llama, wrong_draft, on=(device := ModelledDevice(0.15))), []
    for start in range(8):
        seconds = []
        for drafters in (None, []):
            device.seconds = 0
            rounds, _ = generate(engine, PROMPT[start:][:60], max_tokens=128, drafters=drafters, cache_prompt=False)
            seconds.append(device.seconds)
            retried.append((any(each.drafted for each in rounds), device.seconds))
        assert start or seconds[0] == seconds[1]
    assert any(tried for tried, _ in retried)
    assert sum(each for _, each in retried[1::2]) / sum(each for _, each in retried[::2]) > 0.98


def test_a_draft_model_is_tried_at_load_until_its_first_hit(tiny_llama, wrong_draft):
    for draft, hits in ((tiny_llama, [True]), (wrong_draft, [False] * 10)):
        assert open_engine(tiny_llama, draft).runner.programs.drafters[0].trial == hits


def test_a_miss_in_the_trial_leaves_both_models_in_step(tiny_llama, monkeypatch):
    runner = open_engine(tiny_llama, tiny_llama).runner
    [drafter], propose = runner.programs.drafters, runner.programs.drafters[0].propose

    def spoil_three(runner, batch):
        propose(runner, batch)
        if (length := len((sequence := batch[0][0]).tokens)) < 7:
            runner.write_tokens(sequence, [0], length)

    monkeypatch.setattr(drafter, "propose", spoil_three)
    assert runner.try_out(drafter, PROMPT[:4], 9) == [False, False, False, True]


def test_a_long_prompt_with_a_short_answer_is_not_read_by_the_drafter(tiny_llama, tiny_draft):
    rounds, seconds = modelled_run(tiny_llama, tiny_draft, PROMPT, 10)
    assert not any(each.drafted for each in rounds)
    assert seconds == modelled_run(tiny_llama, "none", PROMPT, 10)[1]


def test_a_long_prompt_with_a_long_answer_is(tiny_llama, tiny_draft):
    rounds, _ = modelled_run(tiny_llama, tiny_draft, PROMPT, 500, context=2048)
    assert sum(each.accepted for each in rounds) > 100


@pytest.mark.parametrize("doubling_depth", [200, 1e9])
def test_the_cost_of_catching_up_counts_the_depth(tiny_llama, tiny_draft, doubling_depth):
    engine = open_engine(tiny_llama, tiny_draft, on=(device := ModelledDevice(doubling_depth=doubling_depth)))
    engine.add_request(0, sequence := engine.prepare(Request(PROMPT, GREEDY)))
    while sequence.cursor.num_computed < len(PROMPT) - 1:
        engine.step()
    [drafter] = engine.runner.programs.drafters
    expected = engine.scheduler.policy.estimator(drafter, sequence).offer(sequence, 1).catch_up_seconds
    device.seconds = 0
    drafter.catch_up(engine.runner, [sequence], whole=True)
    assert expected == pytest.approx(device.seconds, rel=0.15)


def test_a_catch_up_that_proves_dearer_than_it_looked_is_given_up(tiny_llama, tiny_draft):
    def seconds_of(drafters):
        engine = open_engine(tiny_llama, tiny_draft, on=(device := ModelledDevice(0.001)), context=2048)
        device.draft_share, device.seconds = 0.5, 0
        return reply(engine, PROMPT * 2, max_tokens=100, drafters=drafters), device.seconds

    (finished, seconds), (_, plain_seconds) = seconds_of(None), seconds_of([])
    one_pass = ModelledDevice.pass_seconds(CpuDevice.prefill_rows) * 0.5
    assert finished.timings.draft_n == 0 and seconds - plain_seconds == pytest.approx(one_pass)


def test_a_drafter_as_slow_as_the_target_is_hardly_used(tiny_llama, tiny_draft):
    rounds, _ = modelled_run(tiny_llama, tiny_draft, PROMPT[:20], 200, draft_share=1)
    assert sum(each.drafted for each in rounds) < 5


@pytest.mark.parametrize(("cap", "longest"), [(None, 15), (3, 3), (0, 0)])
def test_a_drafter_that_is_always_right_runs_up_to_the_cap(tiny_llama, cap, longest):
    engine = open_engine(tiny_llama, "lookup", on=ModelledDevice(), draft_max=cap)
    truth = [*PROMPT[:20], *reply(engine, PROMPT[:20], max_tokens=200).ids]
    drafter = ScriptedDrafter(engine, truth.__getitem__)
    drafter.probability = 1.0
    assert max(each.drafted for each in generate(engine, PROMPT[:20], max_tokens=200)[0]) == longest


def test_a_drafter_paused_for_500_tokens_drafts_as_if_it_had_run_all_along(tiny_llama, tiny_draft):
    def after_500_tokens(drafters):
        engine = open_engine(tiny_llama, tiny_draft, draft_len=3)
        first = reply(engine, PROMPT[:20], max_tokens=500, drafters=drafters)
        rounds, finished = generate(engine, [*first.prompt_ids, *first.ids], max_tokens=100)
        assert 0 < acceptance(finished) < 1
        return [each.ids for each in rounds]

    assert after_500_tokens([]) == after_500_tokens(None)


def test_a_reply_can_be_cancelled_while_the_drafter_catches_up(tiny_llama, tiny_draft):
    engine = open_engine(tiny_llama, tiny_draft, draft_len=3)
    plain = reply(engine, PROMPT, drafters=[])
    answers = iter([False, False, True])
    _, finished = engine.generate(Request(PROMPT, GREEDY), lambda: next(answers))
    assert (finished.finish_reason, finished.ids) == ("cancelled", ())
    assert reply(engine, PROMPT).ids == plain.ids
