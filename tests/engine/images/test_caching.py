"""The contract with images: a reply is that of an idle engine with an empty cache, however its prefix was come by."""

from dataclasses import replace

import pytest
from support.crowds import serve
from support.disk_cache import on_disk
from support.replies import GREEDY, acceptance, fix_length, generate, open_engine, reply
from support.vision_models import SMALL, asking, make_seeing_model, picture

from localspec.engine.events import Round, Swapped
from localspec.engine.images import encoder
from localspec.engine.images.programs import TowerPrograms
from localspec.engine.requests import Request, Sampling
from localspec.engine.scheduler import Task

A, B, WIDE = picture(seed=1), picture(seed=2), picture(1024, 288, seed=3)  # WIDE takes more than a page
WORDS = "A small model guesses the next few words. "
TURNS = [[WORDS, WIDE, WORDS * 3], "It is wide.", ["And", A, "this?"], "That too.", "Compare them. " + WORDS]


@pytest.fixture
def encodings(monkeypatch):
    """The size of each image that a tower has begun on."""
    begun, passes = [], TowerPrograms.passes
    monkeypatch.setattr(TowerPrograms, "passes", lambda self, *size: begun.append(size) or passes(self, *size))
    return begun


def opened(seeing, draft="none", **options):
    return open_engine(seeing.path, draft, mmproj=str(seeing.mmproj), **{"context": 2048} | options)


def answer(finished):
    return finished.ids, finished.logprobs


@pytest.fixture(scope="module")
def cold(seeing):
    with opened(seeing) as engine:

        def of(chat, max_tokens=12, sampling=GREEDY):
            engine.reset_cache()
            return answer(reply(engine, chat, sampling, max_tokens))

        yield of


def test_a_history_that_resends_its_images_encodes_each_once(seeing, cold, encodings):
    chats = [asking(*TURNS[:count]) for count in (1, 3, 5)]
    with opened(seeing) as engine:
        replies = [reply(engine, chat, max_tokens=12) for chat in chats]
    assert encodings == [(9, 32), (8, 10)]
    assert replies[1].timings.cache_n > 9 * 32 and replies[2].timings.cache_n > 9 * 32 + 80
    assert [*map(answer, replies)] == [*map(cold, chats)]


def test_an_edit_before_an_image_prefills_it_again_but_does_not_encode_it(seeing, cold, encodings):
    edited = asking(["Well. " + WORDS, *TURNS[0][1:]], *TURNS[1:])
    with opened(seeing) as engine:
        reply(engine, asking(*TURNS))
        again = reply(engine, edited, max_tokens=12)
        assert len(encodings) == 2 and again.timings.cache_n < 20
        reply(engine, edited, cache_prompt=False)
        assert len(encodings) == 4
    assert answer(again) == cold(edited)


def test_a_fork_after_an_image_resumes_at_the_right_positions(seeing, cold):
    forks = [asking(*TURNS[:2], ["And", A, f"this? {WORDS * 2}{ending}"]) for ending in ("One", "Two", "Three")]
    with opened(seeing) as engine:
        replies = [reply(engine, chat, max_tokens=12) for chat in forks]
    assert replies[2].timings.prompt_n < 20  # from the checkpoint that the second took where they part
    assert [*map(answer, replies)] == [*map(cold, forks)]


def test_a_restart_resumes_after_the_images_without_encoding_them(seeing, cold, cache_folder, encodings):
    with on_disk(seeing.path, "mtp", mmproj=str(seeing.mmproj)) as engine:
        reply(engine, asking(*TURNS[:3]))
    encodings.clear()
    with on_disk(seeing.path, "mtp", mmproj=str(seeing.mmproj)) as engine:
        restored = reply(engine, asking(*TURNS), max_tokens=12)
    assert not encodings and restored.timings.cache_n > 9 * 32 + 80
    assert answer(restored) == cold(asking(*TURNS))


def test_two_images_of_one_size_are_never_confused(seeing, cold, cache_folder):
    nearly_a = picture(seed=1, kind="WEBP")
    chats = [asking([WORDS * 20, each, "What is it?"]) for each in (A, B, nearly_a, picture(256, 320, seed=1))]
    expected = [*map(cold, chats)]
    assert len(set(expected)) == len(chats)
    for chat, alone in zip(chats, expected, strict=True):  # on disk
        with on_disk(seeing.path, mmproj=str(seeing.mmproj)) as engine:
            assert answer(reply(engine, chat, max_tokens=12)) == alone
    with opened(seeing, parallel=4) as engine:
        for _ in range(2):  # side by side, and then from memory
            served = serve(engine, [Request(chat, GREEDY, 12, ignore_eos=True) for chat in chats])
            assert [answer(served.finished(number)) for number in range(len(chats))] == expected
        assert {served.finished(number).timings.prompt_n for number in range(len(chats))} == {1}


def test_the_same_pixels_in_another_file_are_the_same_image(seeing, encodings):
    with opened(seeing) as engine:
        reply(engine, asking([A]))
        assert reply(engine, asking([A + b"trailing bytes"])).timings.prompt_n == len(encodings) == 1


def test_another_tower_does_not_take_this_ones_images_from_the_disk(seeing, cache_folder, tmp_path):
    other, chat = make_seeing_model(tmp_path, tower_seed=1, **SMALL).mmproj, asking(*TURNS[:3])
    with opened(seeing._replace(mmproj=other)) as engine:
        expected = answer(reply(engine, chat))
    for mmproj in (seeing.mmproj, other):
        with on_disk(seeing.path, mmproj=str(mmproj)) as engine:
            assert (answer(reply(engine, chat)) == expected) == (mmproj == other)


@pytest.mark.parametrize("drafter", ["mtp", "lookup", "model"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.7, "seed": 5}])
def test_speculation_stays_on_and_changes_nothing(seeing, cold, drafter, sampling):
    sampling, chat = Sampling(**sampling, logit_bias=dict.fromkeys(range(3, 7), 8.0)), asking(*TURNS[:3])
    with opened(seeing, seeing.path if drafter == "model" else drafter) as engine:
        for length in (1, 4, 15):
            fix_length(engine, length)
            drafted = reply(engine, chat, sampling, 60)
            assert answer(drafted) == cold(chat, 60, sampling) and acceptance(drafted) > 0


def test_a_reply_under_a_grammar_has_the_same_positions(seeing):
    with opened(seeing, "mtp", draft_len=2) as engine:
        free = generate(engine, asking(*TURNS[:1]), GREEDY, 1, top_logprobs=5)[0]
        bound = generate(
            engine, asking(*TURNS[:1]), GREEDY, 1, top_logprobs=5, grammar="root ::= [a-z]+", ignore_eos=False
        )[0]
    assert free[0].tokens[0].top == bound[0].tokens[0].top  # which are before any mask


def test_how_the_prefill_is_cut_changes_no_bit(seeing, cold):
    with opened(seeing) as engine:
        engine.scheduler._chunk.rows, engine.scheduler._chunk.observe = 37, lambda *_: None
        assert answer(reply(engine, asking(*TURNS), max_tokens=12)) == cold(asking(*TURNS))


def test_a_sequence_that_is_swapped_out_keeps_its_positions(seeing, cold):
    chats = [asking([each, WORDS]) for each in (A, B)]
    with opened(seeing, parallel=2, context=1024) as engine:
        served = serve(engine, [Request(chat, GREEDY, 600, ignore_eos=True) for chat in chats])
    assert served.of(1, Swapped)
    assert [answer(served.finished(number)) for number in range(2)] == [cold(chat, 600) for chat in chats]


@pytest.fixture
def a_pass_a_step(monkeypatch):
    monkeypatch.setattr(encoder, "SLICE_SECONDS", 0)


def test_other_replies_go_on_while_an_image_is_encoded(seeing, cold, a_pass_a_step):
    with opened(seeing, parallel=2) as engine:
        tasks, schedule = [], engine.scheduler.schedule
        engine.scheduler.schedule = lambda: (work := schedule(), tasks.append(work and work.task))[0]
        engine.scheduler._shares.charge = lambda _, charge=engine.scheduler._shares.charge: charge(1.0)
        talking, looking = (Request(chat, GREEDY, 200, ignore_eos=True) for chat in (asking("Hi"), asking([WIDE])))
        served = serve(engine, [talking, replace(looking, max_tokens=12)], arrivals=[0, 10])
    first, count = tasks.index(Task.ENCODE), tasks.count(Task.ENCODE)
    assert count > 50 and tasks[first : first + 2 * count] == [Task.ENCODE, Task.DECODE] * count
    assert answer(served.finished(1)) == cold(looking.prompt) and len(served.of(0, Round)) == 200


def test_images_take_the_tower_in_turn_and_an_abort_frees_it(seeing, cold, a_pass_a_step, encodings):
    chats = [asking([each, ending]) for each, ending in ((WIDE, "?"), (A, "?"), (B, "?"))]
    with opened(seeing, parallel=4) as engine:
        engine.add_request(9, aborted := engine.prepare(Request(asking([picture(640, 640)]))))
        while not aborted.encoding:
            engine.step()
        engine.abort(9)
        requests = [Request(chat, GREEDY, 12, ignore_eos=True) for chat in [*chats, asking(["So", WIDE])]]
        served = serve(engine, requests, arrivals=[0, 9, 12, 14])
    assert len(encodings) == 4  # the last request finds the first's image encoded
    assert [answer(served.finished(number)) for number in range(4)] == [cold(each.prompt) for each in requests]
