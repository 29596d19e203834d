"""After a restart a conversation goes on as it would have with its cache in memory."""

import random
import shutil
from dataclasses import replace

import pytest
from support.cards import GuardedGpu
from support.crowds import serve
from support.disk_cache import END, entries, kill, on_disk, once, outcome, settle
from support.gguf_edit import with_noisy_output
from support.replies import GREEDY, open_engine

from localspec.backends.choice import open_device
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.placement import SplitOptions
from localspec.backends.routed import RoutedDevice
from localspec.engine.engine import Engine
from localspec.engine.events import Started, Swapped
from localspec.engine.requests import EngineOptions, Request

pytestmark = pytest.mark.usefixtures("cache_folder")

TYPES = [("f16", "f16"), ("q8_0", "q8_0"), ("q8_0", "q5_1"), ("q4_0", "q4_0"), ("f32", "f32")]
SETUPS = [("plain", each) for each in ("none", "lookup", "plain")]
SETUPS += [("hybrid", each) for each in ("none", "lookup", "plain", "hybrid", "mtp")]
SETUPS += [("trained", each) for each in ("mtp", "dflash1", "dflash2", "mtp,dflash2")]
QUICK_ON_A_GPU = [("plain", "plain", 0), ("hybrid", "mtp", 1), ("plain", "lookup", 2), ("trained", "dflash2", 3)]


@pytest.fixture
def files(request, tmp_path, words):
    """Gives a target, its --draft, and two turns."""

    def make(family, draft):
        if family == "trained":
            trained = request.getfixturevalue("trained")
            names = (each if each == "mtp" else str(getattr(trained, each)) for each in draft.split(","))
            return trained.target_with_mtp, ",".join(names), trained.prompts(1, 270)[0], []
        if draft in ("plain", "hybrid"):
            draft = with_noisy_output(request.getfixturevalue(draft), tmp_path / "draft.gguf")
        return request.getfixturevalue(family), draft, [*words(265), END, *words(3)], [END, *words(9)]

    return make


def check_restart(model, draft, prompt, more, new_device=lambda: None, **options):
    """The first engine goes on from memory, and the others from what the disk had before that."""
    options |= {"context": 512} | ({} if draft == "none" else {"draft_len": 3})
    with open_engine(model, draft, on=new_device(), **options) as engine:
        following = [*prompt, *outcome(engine, prompt)[1][0], *more]
        engine.forget_replies()
        cached, expected = outcome(engine, following)
    assert once(model, prompt, draft, on=new_device(), **options)[0] == 0
    assert once(model, following, draft, on=new_device(), **options) == (cached, expected)
    assert cached == len(prompt) + 11
    assert draft in ("none", "lookup") or sum(drafted for drafted, _ in expected[2])
    return expected


@pytest.mark.parametrize("types", TYPES, ids="-".join)
@pytest.mark.parametrize(("family", "draft"), SETUPS)
def test_on_the_cpu(files, family, draft, types):
    *_, rounds = check_restart(*files(family, draft), device="cpu", cache_type_k=types[0], cache_type_v=types[1])
    assert family != "trained" or sum(accepted for _, accepted in rounds) >= 6


@pytest.mark.parametrize(
    ("family", "draft", "types"),
    [
        pytest.param(*setup, TYPES[index], marks=[pytest.mark.full] * ((*setup, index) not in QUICK_ON_A_GPU))
        for setup in SETUPS
        for index in range(4)
    ],
)
def test_on_the_gpu_kernels(files, new_gpu, family, draft, types):
    check_restart(*files(family, draft), new_gpu, cache_type_k=types[0], cache_type_v=types[1])


def pair(split, shares=None):
    return Cluster([GuardedGpu(0), GuardedGpu(1)], SplitOptions(split, shares))


@pytest.mark.parametrize("setup", ["tensor", "layer", "drafting on the cpu"])
def test_on_two_devices(emulator, files, setup):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    cuts = iter([(1, 1), (1, 1), (1, 9)])  # by default the cut follows free memory, so it may move at a restart
    new_device = {
        "tensor": lambda: pair("tensor"),
        "layer": lambda: pair("layer", next(cuts)),
        "drafting on the cpu": lambda: RoutedDevice(GuardedGpu(0), open_device("cpu", 1)),
    }[setup]
    check_restart(*files("hybrid", "hybrid"), new_device)


def test_on_the_reference(files):
    check_restart(*files("hybrid", "mtp"), device="torch")


@pytest.mark.parametrize("cache_ram", [0, 64])
def test_a_hybrid_keeps_its_system_prompt_its_last_turn_and_its_reply(hybrid, words, cache_ram):
    system, asked = [*words(400), END], [*words(300), END]
    prompt = [*system, *asked, *words(3)]
    _, (ids, *_) = once(hybrid, prompt, cache_ram=cache_ram)
    others = [[*prompt, *ids, END], [*system, *asked, *words(30)], [*system, *words(30)]]
    with on_disk(hybrid, cache_ram=0) as engine:
        found = [outcome(engine, each) for each in others]
        assert [each for _, each in found] == [outcome(engine, each, cache_prompt=False)[1] for each in others]
    assert [cached for cached, _ in found] == [len(prompt) + 11, 702 if cache_ram else 401, 401]


def test_a_transformer_resumes_wherever_the_prompt_parts(plain, words):
    prompt = words(700)
    once(plain, prompt)
    assert [once(plain, [*prompt[:at], END, END])[0] for at in (699, 512, 300, 5)] == [699, 512, 300, 5]


def test_other_slots_context_and_threads_share_the_entries(hybrid, words):
    _, expected = once(hybrid, prompt := words(600), "mtp", draft_len=3)
    assert once(hybrid, prompt, "mtp", draft_len=3, parallel=3, context=1024, threads=2) == (599, expected)


def test_another_draft_option_does_not_empty_the_cache(hybrid, plain, words):
    """MTP reads the target's hidden states, so the first time that it is loaded the prompt is read again."""
    prompt, turns = words(600), ["none", plain, "mtp", "lookup", f"mtp,{plain}", "none"]
    found = [once(hybrid, prompt, draft) for draft in turns]
    assert [cached for cached, _ in found] == [0, 599, 0, 599, 599, 599]
    assert len({each[:2] for _, each in found}) == 1


def test_a_draft_model_need_not_catch_up_again(plain, words, tmp_path):
    draft, prompt = with_noisy_output(plain, tmp_path / "draft.gguf"), words(900)
    once(plain, prompt)
    once(plain, prompt, draft, draft_len=2)
    with on_disk(plain, draft, draft_len=2) as engine:
        engine.add_request(0, sequence := engine.prepare(Request(prompt)))
        while not engine.step():
            pass
        assert [cursor.num_computed for cursor in sequence.draft_cursors.values()] == [899]


@pytest.mark.parametrize("family", ["hybrid", "plain"])
def test_what_ram_has_dropped_comes_back_from_the_disk(request, words, family):
    with on_disk(request.getfixturevalue(family), context=5120, cache_ram=0) as engine:
        prompts = [words(4200) for _ in range(2)]
        first = [outcome(engine, each)[1] for each in prompts]
        settle(engine)
        cached, again = outcome(engine, prompts[0])
    assert cached == 4096 and again == first[0]


@pytest.mark.parametrize("family", ["hybrid", "plain"])
def test_a_reply_that_is_under_way_at_closing_is_kept(request, words, family):
    model, prompt = request.getfixturevalue(family), words(1500)
    with on_disk(model) as engine:
        engine.add_request(0, sequence := engine.prepare(Request(prompt)))
        while sequence.cursor.num_computed < 600:
            engine.step()
    cached, found = once(model, prompt)
    assert cached == 640 and found == once(model, prompt, cache_disk=0)[1]


@pytest.mark.parametrize("family", ["hybrid", "plain"])
def test_subagents_that_arrive_together_read_their_system_prompt_once(request, words, family, monkeypatch):
    model, system = request.getfixturevalue(family), [*words(1100), END]
    once(model, [*system, *words(20)])
    with on_disk(model, parallel=4, context=2304) as engine:  # too small for two copies beside the replies
        store, read = engine.scheduler.cache.disk.store, []
        monkeypatch.setattr(store, "read", lambda *given, real=store.read: read.append(given[0]) or real(*given))
        served = serve(engine, [Request([*system, *words(20)], GREEDY, 30, ignore_eos=True) for _ in range(4)])
    assert [served.of(number, Started)[0].cache_n for number in range(4)] == [len(system)] * 4
    assert len(read) == len(set(read)) and max(map(len, served.steps)) == 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("family", "draft"), [("hybrid", "mtp"), ("hybrid", "plain"), ("plain", "plain")])
def test_random_crowds_through_restarts_kills_and_damage(files, words, cache_folder, monkeypatch, family, draft, seed):
    monkeypatch.setattr("localspec.cache.disk.restore.STEP_BYTES", 1)  # so that much happens in the middle of a restore
    monkeypatch.setattr("localspec.cache.disk.tier.CHECKPOINT_GAP", 300)
    monkeypatch.setattr("localspec.engine.admission.HEADROOM", 7)
    (model, draft, *_), rng, texts, hits = files(family, draft), random.Random(seed), [words(600)], 0
    with open_engine(model, draft, draft_len=2, context=2048) as fresh:
        for _ in range(8):
            options = {"cache_ram": rng.choice([0, 1, 64]), "cache_disk": rng.choice([3, 256, 256])}
            engine, requests = on_disk(model, draft, draft_len=2, parallel=3, context=1536, **options), []
            cached, alone = outcome(engine, prompt := rng.choice(texts[-5:]))  # alone, its drafts must be the same too
            assert alone == outcome(fresh, prompt, cache_prompt=False)[1]
            hits += cached > 0
            for _ in range(5):
                earlier = rng.choice(texts[-6:])
                kept = earlier[: min(1000, rng.choice([len(earlier), len(earlier), rng.randint(0, len(earlier)), 512]))]
                prompt = [*kept, *words(rng.choice([0, 1, 200])), *[END] * rng.randint(0, 1), *words(1)]
                requests.append(Request(prompt, GREEDY, rng.choice([3, 60]), ignore_eos=True))
            aborted = rng.randrange(5)
            served = serve(engine, requests, [rng.randrange(8) for _ in range(5)], {aborted: rng.randrange(3)})
            for number, each in enumerate(requests):
                ours, theirs = (
                    served.finished(number),
                    outcome(fresh, each.prompt, each.max_tokens, cache_prompt=False)[1],
                )
                assert (ours.ids, ours.logprobs) == (theirs[0][: len(ours.ids)], theirs[1][: len(ours.ids)])
                assert number == aborted or isinstance(served.events[number][0], Started)
                texts.append([*each.prompt, *ours.ids])
            settle(engine)
            rng.choice([kill, type(engine).close, type(engine).close])(engine)
            for path in (each for each in entries(cache_folder) if rng.random() < 0.04):
                path.write_bytes(path.read_bytes()[:-1])
    assert hits >= 3


@pytest.mark.parametrize("family", ["hybrid", "plain"])
def test_a_restore_may_be_aborted_and_is_never_swapped_out(request, words, monkeypatch, family):
    monkeypatch.setattr("localspec.cache.disk.restore.STEP_BYTES", 1)
    monkeypatch.setattr("localspec.engine.admission.HEADROOM", 1)
    model, prompt = request.getfixturevalue(family), words(1700)
    _, expected = once(model, prompt)
    wanted = Request(prompt, GREEDY, 12, ignore_eos=True)
    with on_disk(model, parallel=2) as engine:
        engine.add_request(0, sequence := engine.prepare(wanted))
        assert [engine.step() for _ in range(3)] == [[]] * 3 and sequence.restore
        engine.abort(0)
        [(_, finished)] = engine.step()
        assert finished.finish_reason == "cancelled"
        assert outcome(engine, prompt) == (1699, expected)
    with on_disk(model, parallel=2) as engine:  # the older one needs a second page while the pool is full
        engine.add_request(9, older := engine.prepare(replace(wanted, prompt=words(255))))
        while older.num_to_prefill:
            engine.step()
        served = serve(engine, [wanted])
    assert served.finished(0).logprobs == expected[1] and served.of(0, Swapped)
    assert isinstance(served.events[0][0], Started)


def test_weights_are_known_by_their_content(plain, words, tmp_path):
    """A copy finds the entries. A file that is changed in place does not, though its size and mtime are as before."""
    _, expected = once(plain, prompt := words(300))
    copy = shutil.copy2(plain, tmp_path / "copy.gguf")
    assert once(copy, prompt) == (299, expected)
    with copy.open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"\1\2\3\4")
    shutil.copystat(plain, copy)
    assert once(copy, prompt)[0] == 0


def test_a_digest_is_remembered_until_its_file_changes(plain, tmp_path, monkeypatch):
    monkeypatch.setattr("localspec.gguf.digest._TIME_GRAIN_NS", 0)
    copy = shutil.copy2(plain, tmp_path / "copy.gguf")

    def is_hashed():
        stages = []
        Engine(EngineOptions(str(copy), threads=1, context=256, cache_disk=9), stages.append).close()
        return "hash" in {each.stage for each in stages}

    assert (is_hashed(), is_hashed()) == (True, False)
    copy.write_bytes(plain.read_bytes())
    shutil.copystat(plain, copy)
    assert is_hashed()


def test_other_cache_types_kernels_and_code_find_nothing(plain, words, monkeypatch):
    once(plain, prompt := words(300), device="cpu")
    others = [{"cache_type_k": "q8_0"}, {"cache_type_v": "q8_0"}, {"device": "cpu:portable"}, {"device": "torch"}]
    assert [once(plain, prompt, **{"device": "cpu"} | each)[0] for each in (*others, {})] == [0, 0, 0, 0, 299]
    monkeypatch.setattr("localspec.engine.loading.disk_cache._source_digest", lambda: "upgraded")
    assert once(plain, prompt, device="cpu")[0] == 0


def test_each_split_and_each_kind_of_prefill_has_entries_of_its_own(emulator, hybrid):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    devices = [GuardedGpu, lambda: GuardedGpu(int8_prefill=True), lambda: pair("tensor"), lambda: pair("layer")]
    namespaces = []
    for new_device in (*devices, lambda: GuardedGpu(1)):
        with on_disk(hybrid, on=new_device()) as engine:
            namespaces.append(engine.scheduler.cache.disk.parts[0].namespace)
    assert len(set(namespaces[:-1])) == 4 and namespaces[-1] == namespaces[0]
