"""On hybrids and experts: the ids of plain decoding for every drafter, cache type and way of being wrong."""

import itertools

import numpy as np
import pytest
from support.gguf_edit import with_noisy_output
from support.replies import GREEDY, ScriptedDrafter, acceptance, fix_length, generate, open_engine, reply
from support.tiny_models import make_gguf
from text.vocabularies import decode

from localspec.engine.requests import Sampling
from localspec.gguf.reader import open_gguf
from localspec.text.tokenizer.tokenizer import Tokenizer

PROMPT = np.random.default_rng(0).integers(3, 9, 240).tolist()  # the reply crosses a page boundary
SEEDED = Sampling(temperature=1, seed=4, presence_penalty=0.2, logit_bias=dict.fromkeys(range(3, 9), 6.0))
CACHES = [("f16", "f16"), ("q8_0", "q5_1"), ("q5_1", "q4_0"), ("q4_0", "q8_0")]


@pytest.fixture(scope="module", params=["qwen35", "qwen35moe", "qwen3moe"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return make_gguf(folder, request.param, "Q8_0", mtp=request.param != "qwen3moe")


@pytest.mark.parametrize(("keys", "values"), CACHES)
def test_every_drafter_and_cache_type(model, tmp_path, keys, values):
    drafts = f"{with_noisy_output(model, tmp_path / 'noisy.gguf')},lookup" + ",mtp" * ("qwen35" in model.name)
    plain = reply(open_engine(model, cache_type_k=keys, cache_type_v=values), PROMPT, SEEDED, 32)
    engine = open_engine(model, drafts, cache_type_k=keys, cache_type_v=values)
    for name, length in itertools.product(engine.info.drafters, (2, 15)):
        fix_length(engine, length)
        drafted = reply(engine, PROMPT, SEEDED, 32, drafters=[name])
        assert (drafted.ids, drafted.logprobs) == (plain.ids, plain.logprobs)
        assert acceptance(drafted) > 0


def test_every_pair_of_rejection_places_in_neighbouring_rounds(model):
    """What one round keeps is what the next replays."""
    engine, places = open_engine(model), [0, 1, 2, 3, 7, 15]
    pattern = [place for pair in itertools.combinations_with_replacement(places, 2) for place in pair]
    ends = 20 + np.cumsum(np.add(pattern, 1))
    plain = reply(engine, PROMPT[:20], GREEDY, int(ends[-1]) - 20)
    text = [*PROMPT[:20], *plain.ids]
    ScriptedDrafter(engine, lambda position: text[position] ^ (position + 1 in ends))
    fix_length(engine, 15)
    rounds, drafted = generate(engine, PROMPT[:20], GREEDY, len(plain.ids))
    assert [each.accepted for each in rounds] == pattern
    assert (drafted.ids, drafted.logprobs) == (plain.ids, plain.logprobs)


def test_the_state_ends_at_the_last_kept_token(model):
    engine = open_engine(model)
    sampling = Sampling(temperature=0, presence_penalty=5)
    plain = reply(engine, PROMPT[:20], sampling, 30)
    text = [*PROMPT[:20], *plain.ids]
    ScriptedDrafter(engine, text.__getitem__)
    fix_length(engine, 15)
    words = [decode(Tokenizer(open_gguf(model).metadata), [token]) for token in plain.ids[:12]]
    stop = next(word for word in words[2:] if word.isascii() and word and word not in "".join(words[:2]))
    stopped = reply(engine, PROMPT[:20], sampling, 30, stop=[stop])
    assert stopped.timings.rounds == 1 and len(stopped.ids) < 13

    following = [*PROMPT[:20], *stopped.ids, 7, 8]
    resumed = reply(engine, following, GREEDY, 6, drafters=[])
    assert resumed.timings.cache_n == len(following) - 3 or "qwen35" not in model.name
    assert resumed.logprobs == reply(engine, following, GREEDY, 6, drafters=[], cache_prompt=False).logprobs


def test_a_hybrid_draft_model_is_rolled_back_exactly(model, tmp_path):
    """Its drafts in a long reply are those that it makes afresh after each round's text."""
    engine = open_engine(model, with_noisy_output(model, tmp_path / "noisy.gguf"), draft_len=6)
    sampling = Sampling(temperature=0, repeat_penalty=5)  # which treats prompt and reply alike
    rounds, finished = generate(engine, PROMPT[:20], sampling, 60)
    assert 0.2 < acceptance(finished) < 0.9
    text = PROMPT[:20]
    for each in rounds[:-3]:
        engine.reset_cache()
        assert generate(engine, text, sampling, 7)[0][0].ids == each.ids
        text += each.ids
