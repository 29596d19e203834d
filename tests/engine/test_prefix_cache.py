"""Conversations that share, fork and return, on a hybrid and on a plain transformer."""

from itertools import chain

import numpy as np
import pytest
from support.disk_cache import END
from support.gguf_edit import with_noisy_output
from support.replies import GREEDY, generate, open_engine, reply

from localspec.backends.device import Device
from localspec.engine.requests import Request


def cached(engine, prompt):
    return reply(engine, prompt, max_tokens=2).timings.cache_n


def converse(engine, words, turns, length=300):
    history, evaluated = [*words(500), END], 0
    for _ in range(turns):
        history += [*words(length), END, *words(3)]
        finished = reply(engine, history, max_tokens=20)
        assert (finished.timings.cache_n, finished.timings.prompt_n) == (evaluated, len(history) - evaluated)
        history += [*finished.ids, END]
        evaluated = len(history) - 2  # all but the reply's last token and the END
    return history


@pytest.mark.parametrize("checkpoints", [1000, 24], ids=["roomy", "thinned"])
def test_an_edit_3000_tokens_from_the_end_of_30_turns(hybrid, words, checkpoints):
    engine = open_engine(hybrid, context=16384)
    cache = engine.scheduler.cache
    cache.host_budget = checkpoints * cache.layout.checkpoint_bytes
    history = converse(engine, words, 30)
    assert cache.host_bytes <= cache.host_budget
    change = len(history) - 3000
    edit = [*history[:change], history[change] ^ 1, *words(30)]
    resumed = reply(engine, edit)
    assert change - 2048 <= resumed.timings.cache_n <= change
    assert cached(engine, [*history[:501], *words(9)]) == 501  # the system text outlives the thinning
    assert resumed.logprobs == reply(engine, edit, cache_prompt=False).logprobs


@pytest.mark.parametrize("turns_back", [3, 5, 9])
@pytest.mark.parametrize("room", [1000, 40], ids=["roomy", "with the 27B's room"])
def test_an_edit_a_few_turns_back_in_a_replayed_history_resumes_near_it(hybrid, words, room, turns_back):
    engine = open_engine(hybrid, context=16384)
    engine.scheduler.cache.host_budget = room * engine.scheduler.cache.layout.checkpoint_bytes
    turns = [[*words(100), END] for _ in range(100)]
    assert cached(engine, [*chain(*turns), *words(3)]) == 0
    kept = [*chain(*turns[:-turns_back])]
    assert len(kept) - cached(engine, [*kept, *words(30)]) <= (0 if room == 1000 else 101)


def test_prompts_that_differ_in_a_closing_timestamp(hybrid, words):
    engine, text = open_engine(hybrid, context=8192), words(5000)
    assert [cached(engine, [*text, stamp, *words(12)]) for stamp in (10, 11, 12)] == [0, 4096, 5000]


def test_a_long_reply_has_checkpoints_too(hybrid, words):
    engine, prompt = open_engine(hybrid, context=4096), words(10)
    ids = reply(engine, prompt, max_tokens=2500).ids
    assert 2410 - 2048 <= cached(engine, [*prompt, *ids[:2400], END, END]) <= 2410


@pytest.mark.parametrize("opening_kept", [3, 1])
def test_a_turn_replayed_without_its_thinking_is_all_that_is_recomputed(hybrid, words, opening_kept):
    engine = open_engine(hybrid, context=4096)
    asked, opening = [*converse(engine, words, 3), *words(50), END], words(3)
    answer = reply(engine, [*asked, *opening], max_tokens=200).ids
    assert (
        len(asked)
        <= cached(engine, [*asked, *opening[:opening_kept], *answer[150:], END, *words(20)])
        <= len(asked) + 3
    )


@pytest.mark.parametrize("family", ["hybrid", "plain"])
@pytest.mark.parametrize("context", [4096, 1536], ids=["on the device", "through the host"])
def test_a_title_request_between_two_long_turns(request, words, family, context):
    engine = open_engine(request.getfixturevalue(family), context=context)
    history = converse(engine, words, 3)
    assert cached(engine, [*words(300), END, *words(3)]) == 0
    assert cached(engine, [*history, *words(10)]) == len(history) - 2


@pytest.mark.parametrize("family", ["hybrid", "plain"])
def test_conversations_share_the_pages_of_their_system_text(request, words, family):
    engine, system = open_engine(request.getfixturevalue(family), context=4096, cache_ram=2), [*words(2600), END]
    prompts = [[*system, *words(100)] for _ in range(5)]
    assert [cached(engine, prompt) for prompt in prompts] == [0, *[len(system)] * 4]
    assert engine.scheduler.cache.pages.host_bytes == 0
    assert [cached(engine, prompt) for prompt in prompts] == [len(system) + 99] * 5


@pytest.mark.parametrize("family", ["hybrid", "plain"])
@pytest.mark.parametrize("context", [4096, 1024], ids=["on the device", "through the host"])
def test_a_request_that_skips_the_cache_leaves_every_conversation_in_it(request, words, family, context):
    engine, prompts = open_engine(request.getfixturevalue(family), context=context), [words(700), words(900)]
    replies = [reply(engine, prompt) for prompt in prompts]
    for prompt, expected in zip(prompts, replies, strict=True):
        skipping = reply(engine, prompt, cache_prompt=False)
        assert (skipping.timings.cache_n, skipping.logprobs) == (0, expected.logprobs)
    reply(engine, third := words(300), cache_prompt=False)
    assert [cached(engine, prompt) for prompt in (*prompts, third)] == [699, 899, 299]


def test_a_request_that_skips_the_cache_is_not_drafted_from_earlier_replies(plain, words):
    """Benchmarks send it, and would otherwise time the copying of the reply before."""
    engine, prompt = open_engine(plain, "lookup", draft_len=8), words(20)
    first, skipping, retried = (reply(engine, prompt, cache_prompt=each).timings for each in (True, False, True))
    assert first.rounds == skipping.rounds > 2 * retried.rounds


def test_the_least_recently_used_conversation_goes_first(plain, words):
    engine = open_engine(plain, context=1024, cache_ram=1)  # four pages on the device, and eight on the host
    first, second, third, fourth = (words(1000) for _ in range(4))
    for prompt in (first, second, third, first, fourth):
        reply(engine, prompt, max_tokens=1)
    assert [cached(engine, prompt) > 0 for prompt in (fourth, first, second)] == [True, True, False]


def test_with_no_host_memory_a_conversation_still_goes_on(hybrid, words):
    engine = open_engine(hybrid, context=2048, cache_ram=0)
    history = converse(engine, words, 2)
    assert cached(engine, [*history, *words(10)]) == len(history) - 2
    assert (cached(engine, history[:700]), engine.scheduler.cache.host_bytes) == (0, 0)


@pytest.mark.parametrize("cache_ram", [0, 2, 100])
@pytest.mark.parametrize(
    ("family", "draft"), [("hybrid", "mtp"), ("hybrid", "hybrid"), ("hybrid", "plain"), ("plain", "plain")]
)
def test_any_history_of_forks_and_cancels_gives_the_rounds_of_an_empty_cache(
    request, tmp_path, words, family, draft, cache_ram
):
    """Equal rounds show that the drafter's cache and state came back too."""
    model = request.getfixturevalue(family)
    if draft != "mtp":
        draft = with_noisy_output(request.getfixturevalue(draft), tmp_path / "draft.gguf")
    engine, fresh = (open_engine(model, draft, draft_len=3, cache_ram=cache_ram) for _ in range(2))
    rng, texts, hits = np.random.default_rng(1), [[]], 0
    for _ in range(40):
        earlier = texts[-min(len(texts), rng.geometric(0.4))]
        kept = rng.choice([len(earlier), len(earlier), rng.integers(len(earlier) + 1), 256, 512])
        prompt = [*earlier[: min(kept, 700)], *words(rng.choice([0, 1, 200])), *[END] * rng.integers(2), *words(1)]
        if rng.random() < 0.2:
            answers = iter([False] * rng.integers(4) + [True] * 9)
            list(engine.generate(Request(prompt, GREEDY, 20), answers.__next__))
        drafters = [] if rng.random() < 0.2 else None
        rounds, finished = generate(engine, prompt, max_tokens=20, drafters=drafters)
        fresh.reset_cache()
        expected_rounds, expected = generate(fresh, prompt, max_tokens=20, drafters=drafters)
        assert finished.logprobs == expected.logprobs
        assert [each.ids for each in rounds] == [each.ids for each in expected_rounds]
        assert engine.scheduler.cache.host_bytes <= cache_ram << 20
        texts.append([*prompt, *finished.ids])
        hits += finished.timings.cache_n > 0
    assert hits > (20 if cache_ram else 3)


@pytest.mark.parametrize(("cache_ram", "checkpoints"), [(64, 2), (0, 0)])
def test_memory_is_pinned_for_checkpoints_only_if_any_are_kept(hybrid, monkeypatch, cache_ram, checkpoints):
    sizes = []
    monkeypatch.setattr(Device, "open_copy_stream", lambda _, size: sizes.append(size))
    with open_engine(hybrid, cache_ram=cache_ram) as engine:
        assert sizes == [checkpoints * engine.runner.programs.layout.checkpoint_bytes]
