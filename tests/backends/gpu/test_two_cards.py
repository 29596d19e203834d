"""Two emulator cards, which take turns at random and cannot read each other's memory."""

import itertools
import re
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.cards import GuardedGpu
from support.crowds import serve, use_clock
from support.drafts import TRAINED_DRAFTERS, drafted_rounds, expected_draft, export_draft_logits, options_for
from support.gguf_edit import with_noisy_output
from support.passes import SIXTEEN_BIT_LIMIT, Rows, relative_error
from support.replies import acceptance, check_early_stops, fix_length, open_engine, reply
from support.tiny_models import make_gguf

from localspec.backends.device import DeviceFaultError
from localspec.backends.gpu.parallel import link_test
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.gpu.runtime import cuda_build
from localspec.backends.gpu.runtime.cards import survey
from localspec.backends.gpu.runtime.staging import HALF_BYTES
from localspec.backends.placement import SplitOptions
from localspec.backends.routed import RoutedDevice
from localspec.cli.main import execute
from localspec.doctor import examination
from localspec.engine.events import Round
from localspec.engine.loading.devices import survey_devices
from localspec.engine.loading.planning import plan_model
from localspec.engine.loading.sources import open_files
from localspec.engine.requests import EngineOptions, Request, Sampling
from localspec.errors import LocalspecError
from localspec.gguf.random_blocks import random_weight
from localspec.program import ops
from localspec.program.operands import Matrix, Ring, Tensor
from localspec.program.parallel.sharding import Sharding
from localspec.program.recorder import Program

PROMPT = np.random.default_rng(0).integers(3, 9, 70).tolist()
SEEDED = Sampling(temperature=1, seed=4, logit_bias=dict.fromkeys(range(3, 9), 6.0))
WAYS = {f"tensor, {each}": ("tensor", each) for each in ("fast", "host", "safe")} | {"layer": ("layer", "safe")}
# The host transport runs the launches of the fast one, and one test shows that it gives the same bits.
each_way = pytest.mark.parametrize("way", ["tensor, fast", "tensor, safe", "layer"])


@pytest.fixture(autouse=True)
def two_cards(emulator, monkeypatch):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    monkeypatch.setattr(link_test, "_WIDTH", 200)


@pytest.fixture
def new_pair():
    made = []

    def make(way, **options):
        split, transport = WAYS[way]
        cards = [GuardedGpu(index, **options) for index in (0, 1)]
        made.append(Cluster(cards, SplitOptions(split), transport=transport))
        return made[-1]

    yield make
    for pair in made:
        pair.close()


@each_way
@pytest.mark.parametrize("family", ["llama", "qwen35", "qwen35moe"])
def test_a_split_matches_one_card_and_keeps_the_contract(new_gpu, new_pair, small_model, tmp_path, family, way):
    model = small_model(family)
    drafts = f"{with_noisy_output(model, tmp_path / 'noisy.gguf')},lookup" + ",mtp" * (family != "llama")
    engine, alone = (
        open_engine(model, drafts, on=new_pair(way)),
        reply(open_engine(model, on=new_gpu()), PROMPT, SEEDED, 12),
    )
    plain = reply(engine, PROMPT, SEEDED, 12, drafters=[])
    assert f"{WAYS[way][0]} split" in engine.info.device and plain.ids == alone.ids
    np.testing.assert_allclose(plain.logprobs, alone.logprobs, atol=0 if way == "layer" else 0.02, rtol=0)
    for name, length in zip(engine.info.drafters, (7, 15, 2), strict=False):
        fix_length(engine, length)
        drafted = reply(engine, PROMPT, SEEDED, 12, drafters=[name])
        assert (drafted.ids, drafted.logprobs) == (plain.ids, plain.logprobs) and drafted.timings.draft_n
    check_early_stops(engine, PROMPT, SEEDED, plain, "noisy" if family == "llama" else "mtp")


@pytest.mark.parametrize("way", ["tensor, fast", "layer"])
@pytest.mark.parametrize("which", TRAINED_DRAFTERS)
def test_the_trained_drafters_before_and_after_a_trip_through_the_host(new_pair, trained, monkeypatch, which, way):
    ring, (prompt, other) = export_draft_logits(monkeypatch), trained.prompts(2, 40)
    engine = open_engine(**options_for(trained, which), on=new_pair(way), context=256)
    rounds, finished = drafted_rounds(engine, ring, prompt, 30)
    assert list(finished.ids) == trained.continuation(prompt, 30) and acceptance(finished) > 0.6
    for text, drafts, logits in rounds:
        assert relative_error(logits, expected_draft(trained, which, text, len(drafts))[1]) ** 2 < SIXTEEN_BIT_LIMIT
    reply(engine, [5, *other[:9]], max_tokens=2)
    again, resumed = drafted_rounds(engine, ring, prompt, 30)
    assert resumed.timings.cache_n == 39 and resumed.logprobs == finished.logprobs
    assert [each[2].tobytes() for each in again] == [each[2].tobytes() for each in rounds]


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=() if way == "tensor, fast" else pytest.mark.full) for way in WAYS]
)
def test_a_pass_of_64_rows_gives_each_request_its_own_answer(new_pair, small_model, monkeypatch, way):
    model, pair, sizes, ticks = small_model("qwen35moe"), new_pair(way), [], itertools.count()
    engine, run = open_engine(model, "mtp", on=pair, parallel=4, draft_len=15), pair.run
    use_clock(monkeypatch, lambda: len(sizes) + 1e-6 * next(ticks))  # prefill seems free, so all four start together

    def noting(program, batch):
        sizes.extend([batch.rows] * program.verifies)
        return run(program, batch)

    monkeypatch.setattr(pair, "run", noting)
    requests = [
        Request(PROMPT[i : i + 4], replace(SEEDED, seed=i), 19, top_logprobs=0, ignore_eos=True) for i in range(4)
    ]
    served = serve(engine, requests)
    assert max(sizes) == 64
    for number, request in enumerate(requests):
        alone, together = serve(engine, [replace(request, drafters=[])]).finished(0), served.finished(number)
        assert (together.ids, together.logprobs) == (alone.ids, alone.logprobs)


@each_way
def test_a_round_waits_once(emulator, new_pair, trained, way):
    engine = open_engine(**options_for(trained, "mtp"), on=new_pair(way))
    events = engine.generate(Request(trained.prompts(1, 10)[0], Sampling(temperature=0.7), 20, ignore_eos=True))
    waits = [emulator.counters.waits for event in events if isinstance(event, Round)]
    assert set(np.diff(waits)) == {1}


@pytest.mark.parametrize(
    ("devices", "waits"),
    [
        ({"device": "hip:0"}, 1),
        ({"device": "hip:0,1", "split": "tensor"}, 1),
        ({"device": "hip:0,1", "split": "layer"}, 1),
        ({"device": "hip:0", "device_draft": "hip:1"}, 2),
    ],
)
def test_many_regions_are_read_with_one_wait_for_each_device(emulator, small_model, devices, waits):
    options = EngineOptions(str(small_model("qwen35")), draft=str(small_model("qwen35")), context=512, **devices)
    main = Cluster([GuardedGpu(index) for index in range(1 + ("split" in devices))], SplitOptions(options.split))
    with closing(RoutedDevice(main, GuardedGpu(1)) if options.device_draft else main) as device:
        plan = plan_model(options, open_files(options), device.capacities(), device.split_options)
        device.load(plan.placement, lambda *_: None)
        layout, rng = plan.programs.layout, np.random.default_rng(0)
        regions = [(buffer, 1, 1) for buffer in layout.paged] + [(buffer, 0, 1) for buffer in layout.states]
        written = [rng.integers(0, 99, (1, buffer.shape[1])).astype(buffer.dtype) for buffer, _, _ in regions]
        for (buffer, start, _), values in zip(regions, written, strict=True):
            device.write(buffer, values, start)
        before = emulator.counters.waits
        read = device.read_many(regions)
        assert emulator.counters.waits - before == waits < len(regions)
        assert [each.tobytes() for each in read] == [each.tobytes() for each in written]


def test_a_long_read_waits_once_for_each_staging_area(emulator, new_gpu):
    device, ring = new_gpu(), Ring.of("rows", 40, HALF_BYTES // 32)  # eight rows fill half of the area
    device.load_programs([Program((ops.LoadHidden(ring, 0, Tensor(ring.width)),), 1)])
    device.write(ring.buffer, values := np.arange(40 * ring.width, dtype=np.int32).reshape(40, -1).view(np.float32))
    device.wait()
    before = emulator.counters.waits
    read = device.read_many([(ring.buffer, row, 1) for row in range(40)])
    assert emulator.counters.waits - before == 3 and np.vstack(read).tobytes() == values.tobytes()


def test_every_transport_gives_the_same_bits_and_only_the_safe_one_lacks_graphs(emulator, new_pair, small_model):
    def logprobs_and_graphs(way, **options):
        engine, before = (
            open_engine(small_model("qwen35"), on=new_pair(way, **options)),
            emulator.counters.graph_launches,
        )
        return reply(engine, PROMPT[:9], SEEDED, 5).logprobs, emulator.counters.graph_launches > before

    expected, _ = logprobs_and_graphs("tensor, fast", graphs=False)
    emulator.deny_peer_access()
    assert [logprobs_and_graphs(f"tensor, {way}") for way in ("host", "safe")] == [(expected, True), (expected, False)]


def test_without_peer_access_the_host_way_is_used_and_said_so(emulator, small_model):
    with open_engine(small_model("qwen35"), device="hip:0,1") as engine:
        assert engine.info.device.endswith("tensor split, fast exchange") and not engine.info.warnings
        expected = reply(engine, PROMPT[:9], SEEDED, 5)
    emulator.deny_peer_access()
    with open_engine(small_model("qwen35"), device="hip:0,1") as engine:
        assert engine.info.device.endswith("host exchange") and "no peer access" in engine.info.warnings[0]
        assert reply(engine, PROMPT[:9], SEEDED, 5).logprobs == expected.logprobs
    assert (emulator.counters.device_bytes, emulator.counters.handles) == (0, 0)


@pytest.mark.parametrize("way", ["tensor, fast", "tensor, host"])
def test_a_torn_packet_changes_nothing(emulator, new_pair, small_model, way):
    engine = open_engine(small_model("llama"), on=new_pair(way))
    expected = reply(engine, PROMPT[:9], SEEDED, 5)
    emulator.set_bus("late")
    assert reply(engine, PROMPT[:9], SEEDED, 5, cache_prompt=False).logprobs == expected.logprobs


@pytest.mark.parametrize(("way", "fault"), [("fast", "damaged"), ("fast", "stalled first"), ("host", "stalled second")])
def test_a_damaged_payload_or_a_stalled_peer_is_an_error_and_never_a_token(emulator, new_pair, small_model, way, fault):
    engine = open_engine(small_model("qwen35"), on=new_pair(f"tensor, {way}"))
    expected = reply(engine, PROMPT[:9], SEEDED, 5)
    emulator.set_bus("damaged") if fault == "damaged" else emulator.stall_card(int(fault.endswith("second")))
    with pytest.raises(DeviceFaultError, match="damaged or came too late"):
        reply(engine, PROMPT[:9], SEEDED, 5)
    recovered = reply(engine, PROMPT[:9], SEEDED, 5)  # the safe way, on the same bad bus
    assert (recovered.timings.cache_n, recovered.logprobs) == (0, expected.logprobs)


def test_the_fast_way_must_pass_its_test_on_the_pair(emulator, monkeypatch):
    def link_check():
        examination.run_link_test(survey("hip").cards, False, result := examination.SelfTest())
        return result.checks[0]

    sound = link_check()
    assert sound.name == "the fast exchange is in use" and "us the fast way" in sound.detail
    emulator.set_bus("damaged")
    damaged = link_check()
    assert damaged.name == "the host exchange is in use" and "damaged" in damaged.detail


@pytest.mark.parametrize(
    ("setting", "safe_kernels", "stalled", "way", "reason"),
    [
        ("host", False, False, "host", "LOCALSPEC_EXCHANGE is host"),
        ("safe", False, False, "safe", "LOCALSPEC_EXCHANGE is safe"),
        ("host", True, False, "safe", "--kernels is safe"),
        ("host", False, True, "safe", "is host; a running kernel did not see"),
    ],
)
def test_the_ways_down_never_try_peer_access(emulator, monkeypatch, setting, safe_kernels, stalled, way, reason):
    monkeypatch.setenv("LOCALSPEC_EXCHANGE", setting)
    monkeypatch.setenv("EMULATOR_NO_PEERS", "abort")
    if stalled:
        emulator.stall_card(1)
    report = link_test.try_link(survey("hip").cards, safe_kernels=safe_kernels)
    assert report.way == way and reason in report.why_not_fast and "peer access" not in report.why_not_fast


def test_a_bad_setting_and_damage_in_the_hosts_memory_are_errors(emulator, monkeypatch):
    emulator.set_bus("damaged on the host")
    with pytest.raises(LocalspecError, match="through the host's memory comes out wrong"):
        link_test.try_link(survey("hip").cards, safe_kernels=False)
    monkeypatch.setenv("LOCALSPEC_EXCHANGE", "quick")
    with pytest.raises(LocalspecError, match="must be auto, host or safe"):
        link_test.try_link(survey("hip").cards, safe_kernels=False)


def test_two_nvidia_cards(emulator, small_model, monkeypatch, tmp_path):
    emulator.set_cards("sm_90:80000", "sm_90:80000")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (compiled := cuda_build._cache_path("sm_90", safe=False)).parent.mkdir(parents=True)
    compiled.touch()  # the emulator reads only its name
    for split in ("tensor", "layer"):
        with open_engine(small_model("llama"), device="cuda:0,1", split=split) as engine:
            assert len(reply(engine, [5, 6], max_tokens=2).ids) == 2


@pytest.mark.parametrize(("split", "expected"), [("tensor", "tensor"), ("layer", "layer"), (None, "layer")])
def test_even_shares_suit_either_split(split, expected):
    options = EngineOptions("unused", split=split, tensor_split="31,31")
    assert survey_devices(options, print, cards=2)[1].split == expected


def test_shapes_that_do_not_divide_take_a_layer_split(tmp_path):
    model = make_gguf(tmp_path, "llama", "Q8_0", hidden_size=64, num_attention_heads=1, num_key_value_heads=1)
    with pytest.raises(LocalspecError, match=r"(?s)KV heads.*only 1.*--split layer"):
        open_engine(model, device="hip:0,1", split="tensor")
    with open_engine(model, device="hip:0,1") as engine:
        assert "layer split (too few KV heads" in engine.info.device


@pytest.mark.parametrize(
    ("device", "draft_device"), [("hip:0", "cpu"), ("hip:0", "hip:1"), ("cpu", "hip:0"), ("hip:0,1", "hip:0")]
)
def test_a_draft_model_on_another_device(small_model, tmp_path, device, draft_device, seeded_keys):
    model = small_model("qwen35")
    draft = with_noisy_output(model, tmp_path / "noisy.gguf")
    with open_engine(model, draft, device=device, device_draft=draft_device, draft_len=3, context=256) as engine:
        assert f"drafting on {draft_device}" in engine.info.device
        plain = reply(engine, PROMPT[:9], SEEDED, 12, drafters=[])
        reply(engine, [100, 101], max_tokens=2)
        drafted = reply(engine, PROMPT[:9], SEEDED, 12)
        assert (drafted.ids, drafted.timings.cache_n) == (plain.ids, 8) and acceptance(drafted) > 0.4
        check_early_stops(engine, PROMPT[:9], SEEDED, plain, "noisy")
        fix_length(engine, 3)
        # With the wrong distributions every draft would be accepted.
        assert 0.4 < acceptance(reply(engine, PROMPT[:9], Sampling(temperature=1), 50)) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "hip:0", "split": "tensor"}, "need two cards"),
        ({"device": "cpu", "tensor_split": "1,1"}, "need two cards"),
        ({"device": "hip:0,0"}, "twice"),
        ({"device": "hip:0,1,2"}, "no hip:2"),
        ({"split": "row"}, "tensor or layer"),
        ({"split": "tensor", "tensor_split": "3,1"}, "goes with --split layer"),
        *(({"tensor_split": shares}, "such as 3,1") for shares in ("3", "1,0", "a,b", "nan,1", "inf,1", "1,1,1")),
        ({"device_draft": "cpu", "draft": "mtp"}, "stay with it"),
        ({"device_draft": "hip:0,1"}, "one device"),
    ],
)
def test_bad_options_are_refused(emulator, small_model, options, message):
    with pytest.raises(LocalspecError, match=message):
        open_engine(small_model("qwen35"), **options)
    assert emulator.counters.handles == 0


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.IQ4_XS, Type.NVFP4], ids=lambda kind: kind.name)
def test_a_cut_falls_between_quantization_blocks(new_pair, kind):
    rng = np.random.default_rng(0)

    def feed_forward(hidden):
        gate, up = (Matrix(random_weight(Type.Q8_0, hidden, 64, rng)) for _ in range(2))
        down = Matrix(random_weight(kind, 64, hidden, rng))
        sharding = Sharding("quantization blocks in a row", hidden, granule=down.block)
        return lambda p, x: p.project(p.swiglu(x, gate, up, sharding=sharding), down, add_to=x)

    block = gguf.GGML_QUANT_SIZES[kind][0]
    x, three_blocks = rng.standard_normal((5, 64)), feed_forward(3 * block)
    outputs = (Rows(device, x, three_blocks).in_passes_of() for device in (new_pair("tensor, fast"), "torch"))
    assert relative_error(*outputs) ** 2 < SIXTEEN_BIT_LIMIT
    with pytest.raises(LocalspecError, match=r"quantization blocks .* only 1"):
        Rows(new_pair("tensor, fast"), x, feed_forward(block))


def test_doctor_reports_the_exchange_in_use(monkeypatch, capfd):
    monkeypatch.setattr(examination, "run_self_test", lambda *_: None)  # which is tested elsewhere, and is slow here
    assert execute(["doctor"]) == 0
    assert re.search(r"Link +the fast exchange is in use: \d+ us the fast way", capfd.readouterr().out)
