"""Speculation never changes the answer: equal ids at temperature 0 and with a seed, and stops that fall mid-block."""

import dataclasses

import numpy as np
import pytest
from support.devices import ModelledDevice
from support.replies import GREEDY, ScriptedDrafter, acceptance, fix_length, generate, open_engine, reply

from localspec.engine.requests import Chat, Sampling

# The replies cross a page boundary, and the repeats give lookup something to propose.
PROMPT = np.random.default_rng(0).integers(3, 40, 235).tolist()
FEW_TOKENS = dict.fromkeys(range(3, 9), 6.0)
SAMPLERS = {
    "greedy": Sampling(temperature=0, logit_bias=FEW_TOKENS),
    "greedy with penalties": Sampling(temperature=0, logit_bias=FEW_TOKENS, presence_penalty=1, frequency_penalty=0.2),
    "seeded": Sampling(temperature=0.7, seed=5, logit_bias=FEW_TOKENS),
    "seeded, uncut": Sampling(
        temperature=1, seed=0, top_k=0, top_p=1, min_p=0, repeat_penalty=1.05, logit_bias=FEW_TOKENS
    ),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_every_length_gives_the_ids_of_plain_decoding(tiny_llama, tiny_draft, drafter, sampler):
    engine = open_engine(tiny_llama, tiny_draft if drafter == "model" else drafter)
    plain = reply(engine, PROMPT, SAMPLERS[sampler], 96, drafters=[])
    assert plain.timings.rounds == len(plain.ids) == 96
    for length in range(16):
        fix_length(engine, length)
        engine.reset_cache()
        drafted = reply(engine, PROMPT, SAMPLERS[sampler], 96)
        assert (drafted.ids, drafted.logprobs, drafted.text) == (plain.ids, plain.logprobs, plain.text)
        assert 0 < acceptance(drafted) < 1 if length else drafted.timings.draft_n == 0


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_policy_switching_drafters_gives_the_same_ids(tiny_llama, tiny_draft, sampler):
    engine = open_engine(tiny_llama, f"{tiny_draft},lookup", on=ModelledDevice())
    sampling = dataclasses.replace(SAMPLERS[sampler], logit_bias={})
    plain = reply(engine, PROMPT[:30], sampling, 200, drafters=[])
    engine.reset_cache()
    reply(engine, PROMPT[:30], sampling, 80)  # so lookup knows how the reply starts, and no more
    rounds, drafted = generate(engine, PROMPT[:30], sampling, 200)
    assert drafted.ids == plain.ids
    assert {each.drafter for each in rounds} >= set(engine.info.drafters)


def test_the_reference_back_end_speculates_too(tiny_llama, tiny_draft):
    engine = open_engine(tiny_llama, tiny_draft, device="torch", draft_len=3)
    plain, drafted = (reply(engine, PROMPT[:20], SAMPLERS["seeded"], 24, drafters=each) for each in ([], None))
    assert plain.ids == drafted.ids and acceptance(drafted) > 0


def test_seeds_differ_and_no_seed_is_never_the_same_twice(tiny_llama):
    engine = open_engine(tiny_llama)
    assert len({reply(engine, PROMPT, Sampling(seed=seed)).ids for seed in (1, 2, None, None, -1, -1)}) == 6


def test_a_real_quantized_pair(smollm_gguf):
    engine = open_engine(smollm_gguf("Q8_0"), f"{smollm_gguf('Q4_0')},lookup")
    chat = Chat([{"role": "user", "content": "List the days of the week twice."}])
    for sampling in (GREEDY, Sampling(temperature=0.7, seed=1)):
        plain = reply(engine, chat, sampling, 32, drafters=[])
        for length in (1, 4, 15):
            fix_length(engine, length)
            assert reply(engine, chat, sampling, 32, cache_prompt=False).ids == plain.ids


@pytest.mark.parametrize("rule", ["seeded", "rejection"])
def test_acceptance_falls_gradually_with_temperature(tiny_llama, tiny_draft, rule, seeded_keys):
    engine, rates = open_engine(tiny_llama, tiny_draft, draft_len=1), []
    for temperature in (0, 0.2, 0.4, 0.6, 0.8, 1.0):
        sampling = Sampling(temperature=temperature, seed=1 if rule == "seeded" else None)
        rates.append(np.mean([acceptance(reply(engine, PROMPT[:length], sampling, 600)) for length in (30, 20, 10)]))
    # A rate comes from some 1,000 drafts, so the standard error of a step is 0.02.
    assert min(rates) > 0.6 and max(abs(np.diff(rates))) < 0.08 and np.ptp(rates) < 0.2


def test_a_stop_string_inside_an_accepted_block(smollm_gguf):
    engine = open_engine(smollm_gguf("Q8_0"), "lookup", draft_len=8)
    prompt = "x a b END c d e\n" * 4 + "x"
    rounds, stopped = generate(engine, prompt, GREEDY, 5, stop=[" END"])
    assert (stopped.text, stopped.finish_reason) == (" a b", "stop")
    assert [(each.drafted, each.accepted, len(each.ids)) for each in rounds] == [(4, 3, 3)]
    assert stopped.timings.predicted_n == 3

    following = [*stopped.prompt_ids, *stopped.ids, 30]
    resumed = reply(engine, following, max_tokens=8)
    assert resumed.timings.cache_n == len(following) - 2
    assert resumed.logprobs == reply(engine, following, max_tokens=8, cache_prompt=False).logprobs


def test_end_of_sequence_inside_an_accepted_block(tiny_llama):
    engine = open_engine(tiny_llama)
    sampling = Sampling(temperature=1, seed=3, logit_bias={2: 6.0})
    plain = reply(engine, PROMPT, sampling, ignore_eos=False)
    assert plain.finish_reason == "stop" and plain.ids[-1] == 2 and 2 < len(plain.ids) < 15
    beyond = [*PROMPT, *plain.ids]
    beyond += reply(engine, beyond, sampling, 16, ignore_eos=False).ids * 100
    ScriptedDrafter(engine, beyond.__getitem__)
    fix_length(engine, 15)

    engine.reset_cache()
    drafted = reply(engine, PROMPT, sampling, ignore_eos=False)
    assert dataclasses.replace(drafted, timings=plain.timings) == plain
    assert (drafted.timings.rounds, drafted.timings.draft_n_accepted) == (1, len(plain.ids))
    assert reply(engine, beyond[: len(PROMPT) + 20]).timings.cache_n == len(PROMPT) + len(plain.ids) - 1


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=2), Sampling()])
def test_a_banned_token_that_the_drafter_keeps_proposing(tiny_llama, sampling):
    engine = open_engine(tiny_llama)
    favourite = reply(engine, PROMPT).ids[0]
    ScriptedDrafter(engine, lambda _: favourite)
    fix_length(engine, 4)
    finished = reply(engine, PROMPT, dataclasses.replace(sampling, logit_bias={favourite: -np.inf}))
    assert favourite not in finished.ids and acceptance(finished) == 0


def test_a_presence_penalty_with_a_repeating_draft(tiny_llama):
    engine = open_engine(tiny_llama)
    ScriptedDrafter(engine, lambda _: 99)
    fix_length(engine, 6)
    assert set(reply(engine, PROMPT, Sampling(temperature=0, logit_bias={99: 30})).ids) == {99}
    ids = reply(engine, PROMPT, Sampling(temperature=0, logit_bias={99: 30}, presence_penalty=60)).ids
    assert ids[0] == 99 and 99 not in ids[1:]


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_openais_penalties_count_the_whole_reply_and_none_of_the_prompt(tiny_llama, penalty):
    sampling = Sampling(temperature=0, logit_bias={99: 30}, **{penalty: 60})
    ids = reply(open_engine(tiny_llama), [*PROMPT, 99, 5], sampling, 80).ids
    assert (len(ids), ids[0], ids.count(99)) == (80, 99, 1)
