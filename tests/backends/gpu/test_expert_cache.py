"""Experts in the host's memory, with a cache of them on the card."""

import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.cards import GuardedGpu
from support.crowds import serve
from support.passes import same_bits
from support.replies import fix_length, generate, open_engine
from support.tiny_models import GEMMA_EXPERTS, make_gguf

from localspec.backends.gpu.checks.cases import ops as cases
from localspec.backends.gpu.checks.cases.rows import Rows, spans
from localspec.backends.gpu.expert_layers import Area
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.gpu.runtime.driver import ALIGNMENT, LaunchError
from localspec.backends.placement import SplitOptions
from localspec.cost_model.expert_cache import RoutedPass, SimulatedCache
from localspec.engine.events import Round
from localspec.engine.loading.fitting import fit
from localspec.engine.requests import EngineOptions, Request, Sampling
from localspec.gguf.random_blocks import random_weight
from localspec.program.batch import Span
from localspec.program.operands import Matrix
from localspec.program.ops import Trim
from localspec.program.recorder import PassKind
from localspec.server.metrics import Metrics
from localspec.speculation.saved_costs import SavedCosts

EXPERTS, USED, WIDTH = 45, 3, 64
SEEDED = Sampling(temperature=1, seed=4, logit_bias=dict.fromkeys(range(3, 9), 6.0))
THIRD = {"n_cpu_moe": 2}  # of the two layers and the MTP head
PROMPTS = [np.random.default_rng(seed).integers(3, 9, size).tolist() for seed, size in enumerate((40, 7, 21))]


class Layer:
    """One layer of experts, whose routes are the first columns of its 48 tokens' embeddings."""

    def __init__(self, device):
        rng = np.random.default_rng(0)
        self.x = rng.standard_normal((48, WIDTH)) + np.linspace(1, 0, WIDTH)

        def matrix():
            weight = random_weight(Type.Q4_0, EXPERTS * WIDTH, WIDTH, rng)
            return Matrix(replace(weight, shape=(EXPERTS, WIDTH, WIDTH)))

        matrices, router = [matrix() for _ in range(3)], Matrix(cases.as_tensor(np.eye(EXPERTS, WIDTH)))
        self.x = self.x.astype(np.float16)  # so that the router's product is exact

        def as_in_a_verify_pass(p, x):
            p._ops.insert(0, Trim(p._state.sampler.control, drafting=False))
            return p.experts(x, p.project(x, router), USED, *matrices)

        self.rows = Rows(self.x, as_in_a_verify_pass)
        self.device = device
        device.load_programs(self.rows.programs)
        self.rows.attach(device)

    def run(self, tokens, kind=PassKind.DECODE):
        self.rows.kind = kind
        self.device.write(self.rows.tokens, np.array(tokens))
        return self.rows.afresh([Span(0, len(tokens))])

    def chosen(self, tokens):
        return np.argsort(-self.x[tokens, :EXPERTS], kind="stable")[:, :USED]

    @property
    def record_bytes(self):
        [layer] = self.device.layout.pinned_for(Area.RECORDS)
        return layer.record_bytes


@pytest.mark.parametrize(("share", "prefetch"), [(0, True), (1 / 3, False), (1 / 3, True), (1, False)])
def test_a_layer_has_the_same_bits_wherever_its_experts_lie(new_gpu, share, prefetch):
    """With biases and scales, which go by an expert's number and not by its slot."""
    cached, resident = cases.experts(), cases.experts()
    for rows, device in ((cached, new_gpu(resident_experts=share, prefetch_experts=prefetch)), (resident, new_gpu())):
        device.load_programs(rows.programs)
        rows.attach(device)
    for sizes in ([1, 2, 5], [40], [1, 17, 3]):
        assert same_bits(cached.afresh(list(spans(40, sizes))), resident.afresh(list(spans(40, sizes))))


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("slots", [2, 15])
def test_the_simulator_counts_what_the_kernels_do(new_gpu, slots, prefetch):
    layer = Layer(new_gpu(resident_experts=slots / EXPERTS, prefetch_experts=prefetch))
    rng, simulated, prefetched = np.random.default_rng(1), SimulatedCache(1, EXPERTS, slots, prefetch=prefetch), 0
    for step in range(40):
        tokens, decoding = rng.integers(0, 20, rng.integers(1, 6)), step % 9 != 0
        layer.run(tokens, PassKind.DECODE if decoding else PassKind.PREFILL)
        traffic = simulated.run(RoutedPass(decoding, tokens, layer.chosen(tokens)[None]))
        assert not decoding or layer.device.expert_counts()[:2] == (*traffic.hits, *traffic.misses)
        prefetched += traffic.prefetched.sum()
    assert (prefetched > 10) == prefetch


def test_the_misses_of_drafts_are_those_that_the_first_row_does_not_share(new_gpu):
    layer, tokens = Layer(new_gpu(resident_experts=1 / 3)), [0, 1, 2, 3, 0]
    layer.run(tokens)
    distinct = len(np.unique(layer.chosen(tokens)))
    assert layer.device.expert_counts() == (0, distinct, distinct - USED)


def test_prefill_fetches_each_absent_expert_once_and_evicts_none(emulator, new_gpu):
    cached, resident, recent, prompt = Layer(new_gpu(resident_experts=0.1)), Layer(new_gpu()), [47], list(range(40))

    def streamed(layer):
        before = emulator.counters.streamed
        layer.run(prompt, PassKind.PREFILL)
        return emulator.counters.streamed - before

    cached.run(recent)
    absent = np.setdiff1d(cached.chosen(prompt), cached.chosen(recent))
    assert len(absent) > 20 and streamed(cached) - streamed(resident) == len(absent) * cached.record_bytes
    assert streamed(cached) - streamed(resident) == (len(absent) - 1) * cached.record_bytes  # one slot was empty
    cached.run(recent)
    assert cached.device.expert_counts() == (USED, 0, 0)


def test_a_pass_that_fails_between_placing_and_fetching_leaves_no_slot_with_the_wrong_weights(emulator, new_gpu):
    layer, expected = Layer(new_gpu(resident_experts=1 / 3, graphs=False)), Layer(new_gpu()).run([1, 2])
    emulator.fail_launches_of("fetch_experts")
    with pytest.raises(LaunchError):
        layer.run([1, 2])
    emulator.fail_launches_of("")
    assert same_bits(layer.run([1, 2]), expected)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "head_dim": 32, "num_experts": 12, "moe_intermediate_size": 64}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 64}
    return make_gguf(tmp_path_factory.mktemp("experts"), "qwen35moe", "Q8_0", mtp=True, **sizes)


def has_hits_and_misses(served):
    return all(sum(getattr(each, name) for each in served.of(0, Round)) for name in ("expert_hits", "expert_misses"))


def answers(engine, company):
    fix_length(engine, 2)
    requests = [Request(prompt, SEEDED, 8, ignore_eos=True, cache_prompt=False) for prompt in PROMPTS[:company]]
    served = serve(engine, requests)
    return [(each.ids, each.logprobs) for each in map(served.finished, range(company))], served


@pytest.mark.parametrize("prefetch", [False, True])
def test_with_a_third_of_the_experts_resident_every_bit_is_as_with_all(new_gpu, model, prefetch):
    options = {"draft": "mtp", "parallel": 3, "context": 1024}
    with open_engine(model, on=new_gpu(), **options) as resident:
        expected, served = answers(resident, 3)
    assert not any(each.expert_hits or each.expert_misses for step in served.steps for each in step)
    with open_engine(model, on=new_gpu(prefetch_experts=prefetch), **options, **THIRD) as cached:
        assert cached.info.device.endswith("33% of the experts in VRAM")
        assert answers(cached, 1)[0] == expected[:1]
        [alone], _ = generate(cached, [5], max_tokens=1)
        assert alone.expert_hits + alone.expert_misses == 2 * 3  # none is the drafter's
        found, served = answers(cached, 3)
    assert found == expected and max(map(len, served.steps)) == 3
    assert has_hits_and_misses(served)


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_two_cards_each_cache_their_own_part_with_the_same_bits(emulator, model, split):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    found = []
    for limit in ({}, THIRD):
        pair = Cluster([GuardedGpu(index, prefetch_experts=True) for index in (0, 1)], SplitOptions(split, [1, 3]))
        with open_engine(model, "mtp", on=pair, parallel=2, **limit) as engine:
            found.append(answers(engine, 2)[0])
            assert [bool(card.expert_counts().misses) for card in pair.cards] == [bool(limit)] * 2
    assert found[0] == found[1]


def test_loading_as_planned_leaves_no_expert_on_the_card_but_in_its_cache(emulator, model):
    """Through the self-test and the rehearsal, which leave the cache empty."""
    options = EngineOptions(str(model), device="hip:0", draft="none", context=256, threads=1)
    [whole], [card, host] = fit(options).places, fit(replace(options, **THIRD)).places
    assert (
        card.expert_bytes * 3 == host.expert_bytes and whole.weight_bytes - card.weight_bytes > 0.7 * host.expert_bytes
    )
    with open_engine(model, device="hip:0", context=256, **THIRD) as engine:
        [warning] = engine.info.warnings  # and no step down
        assert warning.startswith("Without -cmoe")
        assert 0 <= card.total_bytes - emulator.counters.device_bytes <= ALIGNMENT
        [first], _ = generate(engine, [5], max_tokens=1)
        assert (first.expert_hits, first.expert_misses) == (0, 2 * 3)
    assert fit(replace(options, expert_vram=1000)).places == [whole]


def test_a_round_still_waits_once_and_the_metrics_count_each_pass_once(emulator, new_gpu, model):
    with open_engine(model, on=(device := new_gpu()), parallel=3, **THIRD) as engine:
        for number, prompt in enumerate(PROMPTS):
            engine.add_request(number, engine.prepare(Request(prompt[:1], SEEDED, 9, ignore_eos=True)))
        metrics, counted, read = Metrics(), [], device.expert_counts
        device.expert_counts = lambda: counted.append(read()) or counted[-1]
        while len(counted) < 5:
            before = emulator.counters
            for _, event in engine.step():
                metrics.follow(Mock(evaluated=0), event)
        after = emulator.counters
    assert [getattr(after, name) - getattr(before, name) for name in ("waits", "uploads", "downloads")] == [1, 0, 1]
    shown = re.findall(r"^localspec_expert_cache_(?:hits|misses)_total (.*)", metrics.render().decode(), re.MULTILINE)
    assert list(map(float, shown)) == np.sum(counted, axis=0)[:2].tolist() and min(counted[-1][:2]) > 0


def test_pass_costs_are_saved_for_each_size_of_cache_and_the_disk_cache_is_shared(new_gpu, model):
    arithmetics = []
    for limit in ({}, THIRD, {"expert_vram": 0}):
        with open_engine(model, "lookup", on=new_gpu(), context=256, **limit) as engine:
            generate(engine, [5], max_tokens=2)
            arithmetics.append(engine.device.arithmetic())
    assert len(list(SavedCosts({}).path.parent.iterdir())) == 3 and arithmetics == [arithmetics[0]] * 3


OTHER_FAMILIES = {
    "qwen4exp": {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "moe_intermediate_size": 64},
    "gemma4": GEMMA_EXPERTS | {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 2},
    "gpt-oss": {"head_dim": 32},
    "granitemoe": {"num_attention_heads": 2},
}


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_every_family_with_experts_keeps_its_bits(new_gpu, tmp_path, family):
    path = make_gguf(tmp_path, family, "F16", hidden_size=64, intermediate_size=64, **OTHER_FAMILIES[family])
    found = []
    for limit in ({}, {"n_cpu_moe": 1}):
        with open_engine(path, "lookup", on=new_gpu(prefetch_experts=True), context=256, **limit) as engine:
            replies, served = answers(engine, 1)
            found.append(replies)
    assert found[0] == found[1] and has_hits_and_misses(served)
