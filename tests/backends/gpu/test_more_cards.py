"""Three and four emulator cards, and cards of two vendors. They take turns at random, and share no memory."""

import functools
import json
import re
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from support.cards import GuardedGpu
from support.gguf_edit import with_noisy_output
from support.replies import acceptance, check_early_stops, fix_length, open_engine, reply
from support.tiny_models import make_gguf

from localspec.backends import choice
from localspec.backends.capacity import LinkSpeed
from localspec.backends.choice import open_device
from localspec.backends.device import DeviceFaultError
from localspec.backends.gpu.checks import isolation
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.parallel import link_test, peer_record
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.gpu.runtime import cuda_build
from localspec.backends.gpu.runtime.cards import named_cards, open_driver, survey
from localspec.backends.gpu.runtime.native_driver import NativeDriver
from localspec.backends.gpu.variants import Variants
from localspec.backends.placement import SplitOptions
from localspec.cli.main import execute
from localspec.doctor import examination
from localspec.engine.requests import Sampling
from localspec.errors import LocalspecError

PROMPT = np.random.default_rng(0).integers(3, 9, 24).tolist()
SEEDED = Sampling(temperature=1, seed=4, logit_bias=dict.fromkeys(range(3, 9), 6.0))
# Two KV heads, so that three cards and four replicate them. Its width is four units, which three share unevenly.
SHAPES = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32, "mtp": True}
SHAPES |= {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
}
SHAPES |= {"vocab_size": 448}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("qwen35"), "qwen35", "Q8_0", **SHAPES)


@pytest.fixture(autouse=True)
def five_cards(emulator, monkeypatch, tmp_path):
    emulator.set_cards(*["gfx1201:32624"] * 4, "sm_90:24000")
    monkeypatch.setattr(link_test, "_WIDTH", 200)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (compiled := cuda_build._cache_path("sm_90", safe=False)).parent.mkdir(parents=True)
    compiled.touch()  # the emulator reads only its name


@pytest.fixture
def cluster():
    def card(kind, index):
        return GuardedGpu(index) if kind == "hip" else GpuDevice(open_driver(kind, index), 1, Variants())

    def make(devices, split, transport, shares=None):
        cards = (card(*each) for each in named_cards(devices))
        return stack.enter_context(closing(Cluster(cards, SplitOptions(split, shares), transport=transport)))

    with ExitStack() as stack:
        yield make


@functools.cache
def on_one_card(model):
    with closing(GuardedGpu()) as card:
        return reply(open_engine(model, on=card), PROMPT, SEEDED, 10)


@pytest.mark.parametrize(
    ("devices", "split", "transport"),
    [
        ("hip:0,1,2", "tensor", "host"),
        ("hip:0,1,2,3", "tensor", "fast"),
        pytest.param("hip:3,1,2,0", "tensor", "safe", marks=pytest.mark.full),
        pytest.param("hip:0,1,2", "layer", "safe", marks=pytest.mark.full),
        ("hip:0,1,2,3", "layer", "safe"),
        ("hip:0,cuda:0", "layer", "relay"),
        pytest.param("cuda:0,hip:0,1", "layer", "relay", marks=pytest.mark.full),
    ],
)
def test_each_arrangement_matches_one_card_and_keeps_the_contract(cluster, model, devices, split, transport):
    engine, alone = open_engine(model, "mtp,lookup", on=cluster(devices, split, transport)), on_one_card(model)
    plain = reply(engine, PROMPT, SEEDED, 10, drafters=[])
    assert engine.info.device.endswith(f"{split} split, {transport} exchange") and plain.ids == alone.ids
    np.testing.assert_allclose(plain.logprobs, alone.logprobs, atol=0 if split == "layer" else 0.02, rtol=0)
    reply(engine, [100, 101], max_tokens=1)  # which sends the first prompt's cache to the host and, next, back
    for name, length in (("mtp", 2), ("lookup", 7)):
        fix_length(engine, length)
        drafted = reply(engine, PROMPT, SEEDED, 10, drafters=[name])
        assert (drafted.ids, drafted.logprobs) == (plain.ids, plain.logprobs)
        assert drafted.timings.draft_n and drafted.timings.cache_n == len(PROMPT) - 1
    check_early_stops(engine, PROMPT, SEEDED, plain, "mtp")


def test_four_cards_sample_alike_and_keep_equal_copies_of_a_kv_head(cluster, model):
    engine = open_engine(model, on=(four := cluster("hip:0,1,2,3", "tensor", "fast")))
    reply(engine, PROMPT, Sampling(temperature=1), 4)
    verify = engine.runner.programs.verify.ops[-1]
    assert len({card.read(verify.sampler.tokens).tobytes() for card in four.cards}) == 1
    for whole in engine.runner.programs.layout.paged:
        parts = zip(four.cards, four._shards.parts[whole], strict=True)
        first, second, third, fourth = (card.read(part.buffer).tobytes() for card, part in parts)
        assert first == second != third == fourth


@pytest.mark.parametrize(
    ("devices", "transport", "fault"),
    [("hip:0,1,2,3", "fast", "damaged"), ("hip:0,1,2,3", "fast", 2), ("hip:0,1,2", "host", 0)],
)
def test_a_corrupt_or_stalled_link_is_an_error_and_then_the_right_answer(
    emulator, cluster, model, devices, transport, fault
):
    engine = open_engine(model, on=cluster(devices, "tensor", transport))
    expected = reply(engine, PROMPT[:5], SEEDED, 3)
    emulator.set_bus("late")
    assert reply(engine, PROMPT[:5], SEEDED, 3, cache_prompt=False).logprobs == expected.logprobs
    emulator.set_bus("damaged" * (fault == "damaged"))
    emulator.stall_card(-1 if fault == "damaged" else fault)
    with pytest.raises(DeviceFaultError, match="damaged or came too late"):
        reply(engine, PROMPT[:5], SEEDED, 3, cache_prompt=False)
    assert reply(engine, PROMPT[:5], SEEDED, 3).logprobs == expected.logprobs


@pytest.mark.parametrize(("devices", "transport"), [("hip:0,1,2", "safe"), ("hip:0,cuda:0", "relay")])
def test_a_layer_split_waits_for_a_stalled_card_and_refuses_damaged_data(emulator, cluster, model, devices, transport):
    engine = open_engine(model, on=cluster(devices, "layer", transport))
    expected = reply(engine, PROMPT[:5], SEEDED, 3)
    emulator.stall_card(0)
    assert reply(engine, PROMPT[:5], SEEDED, 3, cache_prompt=False).logprobs == expected.logprobs
    emulator.set_bus("damaged on the host")
    with pytest.raises(DeviceFaultError, match="damaged in the host's memory"):
        reply(engine, PROMPT[:5], SEEDED, 3, cache_prompt=False)
    emulator.set_bus("")
    assert reply(engine, PROMPT[:5], SEEDED, 3).logprobs == expected.logprobs


@pytest.mark.parametrize(
    ("options", "described"),
    [
        ({"device": "hip:0,cuda:0"}, r"hip:0 .* and cuda:0 .*, layer split, relay exchange"),
        ({"device": "hip:0", "device_draft": "cuda:0"}, "drafting on cuda:0"),
        ({"device": "hip:0,1,2,3"}, "hip:3 .*, tensor split, fast exchange"),
    ],
)
def test_from_the_options_to_a_reply(model, tmp_path, options, described):
    draft = with_noisy_output(model, tmp_path / "noisy.gguf")
    with open_engine(model, draft, draft_len=3, context=256, **options) as engine:
        assert re.search(described, engine.info.device) and not engine.info.warnings
        drafted = reply(engine, PROMPT, SEEDED, 10)
    assert drafted.ids == on_one_card(model).ids and acceptance(drafted) > 0


def test_nvidia_cards_of_two_architectures_never_split_by_tensors(emulator):
    emulator.set_cards("sm_75:24000", "sm_90:24000")
    cuda_build._cache_path("sm_75", safe=False).touch()
    with closing(open_device("cuda:0,1")) as device:
        assert device.split_options.split == "layer"
    with pytest.raises(LocalspecError, match="round differently"):
        open_device("cuda:0,1", split_options=SplitOptions("tensor"))


def test_fit_says_how_three_and_four_cards_split(model, small_model, capsys):
    def device_of(path, cards):
        assert execute(["fit", str(path), "--cards", str(cards), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["device"]

    assert device_of(model, 3) == "three R9700s, tensor split" and device_of(model, 4) == "four R9700s, tensor split"
    too_few = "three R9700s, layer split (too few DeltaNet key heads to share among 3 cards: only 2)"
    assert device_of(small_model("qwen35"), 3) == too_few


@pytest.mark.parametrize("effect", ["hang", "abort"])
def test_peer_access_that_hangs_or_crashes_is_never_tried_in_this_process_nor_again(monkeypatch, effect):
    monkeypatch.setenv("EMULATOR_NO_PEERS", effect)
    if effect == "hang":
        call = isolation.ChildProcess.call

        def impatient(child, message, seconds, waiting):
            return call(child, message, 3 if b"\x04fast" in message else seconds, waiting)

        monkeypatch.setattr(isolation.ChildProcess, "call", impatient)
    monkeypatch.delattr(NativeDriver, "reach")
    warnings, cards = [], survey("hip").cards
    with closing(open_device("hip:0,1,2,3", warn=warnings.append)) as device:
        assert device.capacities().transport == "host"
    assert re.search(
        "peer access did not finish: it " + ("was stopped" if effect == "hang" else "crashed"), warnings[0]
    )
    monkeypatch.delenv("EMULATOR_NO_PEERS")
    assert "doctor tries it again" in peer_record.PeerRecord(cards).fault()
    peer_record.forget_peer_faults(cards)
    assert peer_record.PeerRecord(cards).fault() is None


def test_peer_access_is_not_tried_again_after_it_took_the_machine_down(monkeypatch, tmp_path):
    monkeypatch.setattr(peer_record, "_BOOT_ID", boot := tmp_path / "boot_id")
    boot.write_text("first")
    record = peer_record.PeerRecord(cards := survey("hip").cards)
    with record.attempt():
        assert record.fault() is None  # as when the process was killed
        boot.write_text("second")
        report = link_test.try_link(cards, safe_kernels=False)
    assert report.way == "host" and "the machine went down" in report.why_not_fast


def test_planning_and_a_layer_split_never_touch_peer_access(model, monkeypatch):
    monkeypatch.setattr(NativeDriver, "reach", None)
    assert execute(["fit", str(model), "--device", "hip:0,1,2,3"]) == 0
    with open_engine(model, device="hip:0,1,2", split="layer", context=256) as engine:
        assert "layer split" in engine.info.device


def test_cards_that_differ_try_peer_access_only_for_a_tensor_split_that_is_asked_for(monkeypatch):
    def choose_card(found, index):
        return replace(found.cards[index], compute_units=64 >> index)

    tried, report = [], link_test.LinkReport("fast", None, {"fast": LinkSpeed()})
    monkeypatch.setattr(choice, "choose_card", choose_card)
    monkeypatch.setattr(choice, "try_link", lambda cards, **_: tried.append(cards) or report)
    for name in ("auto", "hip:0,1"):
        open_device(name).close()
    assert not tried
    open_device("hip:0,1", split_options=SplitOptions("tensor")).close()
    assert len(tried) == 1


@pytest.mark.parametrize(("graphs", "cause"), [("refused", "refused the test"), ("faulting", "did not finish")])
def test_cards_whose_graphs_fail_still_find_an_exchange(emulator, monkeypatch, graphs, cause):
    emulator.refuse_graphs() if graphs == "refused" else emulator.set_defects("collective:fault:graph")
    report = link_test.try_link(cards := survey("hip").cards[:2], safe_kernels=False)
    assert report.way == "safe" and cause in report.why_not_fast.partition(";")[0]
    peer_record.forget_peer_faults(cards)
    monkeypatch.setenv("LOCALSPEC_GRAPHS", "0")
    assert link_test.try_link(cards, safe_kernels=False).way == "fast"


def test_doctor_tests_each_vendors_cards_together_and_the_relay(monkeypatch, capfd):
    monkeypatch.setattr(examination, "run_self_test", lambda *_: None)  # which is tested elsewhere, and is slow here
    assert execute(["doctor"]) == 0
    found = re.findall(r"Link +the (\w+) exchange is in use: .* on (\S+)", capfd.readouterr().out)
    assert found == [("fast", "hip:0,hip:1,hip:2,hip:3"), ("relay", "hip:0,cuda:0")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "hip:0,1,2,3,cuda:0"}, "up to 4"),
        ({"device": "hip:0,cuda:0", "split": "tensor"}, "two vendors"),
        ({"device": "hip:0,cuda:0,hip:0"}, "twice"),
        ({"device": "hip:0,cpu"}, "Name cards as in"),
        ({"device": "hip:0,cuda:1"}, "no cuda:1"),
        ({"device": "hip:0,1,2", "tensor_split": "3,1"}, "2 shares for 3 cards"),
    ],
)
def test_bad_options_are_refused(emulator, model, options, message):
    with pytest.raises(LocalspecError, match=message):
        open_engine(model, **options)
    assert emulator.counters.handles == 0
