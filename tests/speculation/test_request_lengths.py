"""What a request may say about its drafts, and what a round says of where they came from."""

import pytest
from support.replies import generate, open_engine
from support.tiny_models import make_gguf

from localspec.engine.events import Round
from localspec.errors import LocalspecError


def test_a_request_overrides_the_draft_length_and_keeps_its_answer(tmp_path):
    model = make_gguf(tmp_path, "llama")
    with open_engine(model, model, draft_len=3, cache_ram=0) as engine:
        replies = {each: generate(engine, "Hello", max_tokens=40, draft_len=each) for each in (None, 0, 7, "auto")}
        with pytest.raises(LocalspecError, match="from 0 to 15"):
            generate(engine, "Hello", draft_len=16)
    lengths = {each: {done.drafted for done in rounds} for each, (rounds, _) in replies.items()}
    assert (lengths[None], lengths[0], lengths[7]) == ({3}, {0}, {7}) and lengths["auto"] != {3}
    assert len({finished.ids for _, finished in replies.values()}) == 1


def test_a_length_needs_a_drafter(tiny_llama):
    with open_engine(tiny_llama) as engine, pytest.raises(LocalspecError, match="needs a drafter"):
        generate(engine, "Hello", draft_len=2)


def test_a_round_says_when_lookup_replays_an_earlier_reply(tiny_llama):
    def replayed(prompt):
        rounds, finished = generate(engine, prompt, draft_len=7)
        return sum(done.accepted for done in rounds if done.replayed), finished

    with open_engine(tiny_llama, "lookup") as engine:
        count, first = replayed("Hello world, again")
        assert count == 0
        assert replayed("Hello world, again")[0] > 30
        engine.forget_replies()
        count, last = replayed("Hello world, again")
        assert (count, last.ids) == (0, first.ids) and last.timings.cache_n > 0
        assert replayed([*first.prompt_ids, *first.ids, *first.prompt_ids])[0] == 0  # the prompt holds it


def test_the_drafts_that_extend_another_drafters_are_lookups():
    done = Round("", (0,) * 5, "mtp", drafted=5, accepted=4, seconds=1, extended=2)
    assert [done.origin(index) for index in range(5)] == ["mtp", "mtp", "mtp", "lookup", None]
