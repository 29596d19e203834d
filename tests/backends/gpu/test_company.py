"""Several requests go through the engine together, with every drafter, however the back end is set up."""

import itertools
from dataclasses import replace

import pytest
from support.cards import GuardedGpu
from support.crowds import serve, use_clock
from support.gguf_edit import with_noisy_output
from support.replies import GREEDY, check_extensions, extended, generate, open_engine

from localspec.backends.choice import open_device
from localspec.backends.gpu.parallel import link_test
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.placement import SplitOptions
from localspec.backends.routed import RoutedDevice
from localspec.engine.events import Round, Swapped
from localspec.engine.requests import Request, Sampling
from localspec.program.operands import PAGE_TOKENS
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, StopRule
from localspec.speculation.policy import Choice, Policy

SLOTS = 4
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 9}
SURE = [1] * CONFIDENCE_BUCKETS
RULES = [None, StopRule(SURE, go_on_floors=[0, 2]), None, StopRule(SURE, [2]), StopRule(SURE, [0, 2])]
QUANTIZED = {"cache_type_k": "q8_0", "cache_type_v": "q4_0"}


def pair(split, transport="safe"):
    return Cluster([GuardedGpu(0), GuardedGpu(1)], SplitOptions(split), transport=transport)


# What opens the device, and the engine's options. With no device of the test's own, loading checks the cards too.
SETUPS = {
    "tensor, fast": (lambda: pair("tensor", "fast"), {}),
    "tensor, safe": (lambda: pair("tensor"), QUANTIZED),
    "layer": (lambda: pair("layer"), {}),
    "drafting on a card": (lambda: RoutedDevice(GuardedGpu(0), GuardedGpu(1)), {}),
    "drafting on the cpu": (lambda: RoutedDevice(pair("layer"), open_device("cpu", 1)), QUANTIZED),
    "safe kernels": (lambda: GuardedGpu(safe=True), {}),
    "int8 prefill": (lambda: GuardedGpu(int8_prefill=True), {}),
    "quantized cache": (GuardedGpu, QUANTIZED),
    "quantized cache, cpu": (lambda: None, {"device": "cpu", "cache_type_k": "q5_1", "cache_type_v": "q8_0"}),
    "torch": (lambda: None, {"device": "torch"}),
    "checked tensor": (lambda: None, {"device": "hip:0,1", "split": "tensor"}),
    "checked layer": (lambda: None, {"device": "hip:0,1", "split": "layer"}),
    "checked drafting": (lambda: None, {"device": "hip:0", "device_draft": "hip:1"}),
}
QUICK = [("qwen35moe", "tensor, fast"), ("llama", "layer"), ("llama", "drafting on a card"), ("llama", "int8 prefill")]
QUICK += [("llama", "torch"), ("trained", "quantized cache, cpu")]
FULL = [("trained", setup) for setup in ("checked layer", "tensor, fast", "tensor, safe", "torch", "quantized cache")]
FULL += [("qwen35moe", setup) for setup in ("checked tensor", "drafting on the cpu", "int8 prefill", "safe kernels")]
FULL += [("llama", "checked drafting"), ("trained", "safe kernels")]


class OwnPolicy(Policy):
    """A sequence's draft, early stop and extension follow from its own length, so they are the same in any company."""

    steps = 0

    def choose(self, batch):
        choices, self.steps = [], self.steps + 1
        for each in batch:
            turn = len(each.sequence.tokens)
            drafter, offer = next(iter(self._offers(each, 3 + turn % 4).items()), (None, None))
            choices.append(Choice(drafter, len(offer.accept_probs), RULES[turn % len(RULES)]) if drafter else Choice())
            if drafter and not drafter.certain and turn % 3 == 0 and each.remaining > 6:
                choices[-1] = extended(drafter, 1, 6)
        return choices


@pytest.fixture(autouse=True)
def two_cards(emulator, monkeypatch):
    emulator.set_cards("gfx1201:32624", "gfx1201:32624")
    monkeypatch.setattr(link_test, "_WIDTH", 200)


@pytest.fixture
def files(request, small_model, tmp_path):
    """A target, its --draft, and a prompt."""
    if request.param == "trained":
        trained = request.getfixturevalue("trained")
        model, others = trained.target_with_mtp, ["mtp", trained.dflash1, trained.dflash2]
        [prompt] = trained.prompts(1, 300)
    else:
        model, others = small_model(request.param, "Q4_0"), ["mtp"] * (request.param != "llama")  # which int8 takes
        prompt = [3 + i * i % 6 for i in range(300)]
    return model, ",".join(map(str, [with_noisy_output(model, tmp_path / "noisy.gguf"), *others, "lookup"])), prompt


def requests_for(drafters, prompt):
    """Two for each drafter, side by side. The first grows into a second page, for which a neighbour is swapped out."""
    requests = []
    for number, name in enumerate(name for name in drafters for _ in range(2)):
        own = prompt[number : number + (6 + number if number else 249)]
        sampling = Sampling(temperature=number % 3 / 2, seed=number, logit_bias=dict.fromkeys(own[-9:], 2.0))
        schema = SCHEMA if number % 4 == 3 else None
        length = 24 if 0 < number < SLOTS else 10
        requests.append(Request(own, sampling, length, drafters=[name], ignore_eos=not schema, schema=schema))
    return [replace(each, top_logprobs=2, cache_prompt=each is requests[0]) for each in requests]


@pytest.mark.parametrize(
    ("files", "setup"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.full) for case in FULL)],
    indirect=["files"],
)
def test_company_changes_no_draft_and_no_answer(monkeypatch, files, setup):
    (model, draft, prompt), (new_device, options), policy = files, SETUPS[setup], OwnPolicy()
    monkeypatch.setattr("localspec.engine.admission.HEADROOM", 7)  # the longest round
    ticks = itertools.count()
    use_clock(monkeypatch, lambda: policy.steps + 1e-6 * next(ticks))  # prefill seems cheap, so requests start together
    with open_engine(model, draft, on=new_device(), parallel=SLOTS, context=SLOTS * PAGE_TOKENS, **options) as engine:
        engine.scheduler.policy = policy
        requests = requests_for(engine.info.drafters, prompt)
        served = serve(engine, requests, [100 * (number // SLOTS) for number in range(len(requests))])
        alone = [serve(engine, [each]) for each in requests]
        plain = serve(engine, [replace(each, drafters=[]) for each in requests])

    def rounds(run, number):
        return [(each.tokens, each.drafted, each.accepted) for each in run.of(number, Round)]

    for number in range(len(requests)):
        assert rounds(served, number) == rounds(alone[number], 0)
        ours, theirs = served.finished(number), plain.finished(number)
        assert ours.ids == theirs.ids
        assert ours.logprobs == (pytest.approx(theirs.logprobs, abs=1e-3) if setup == "torch" else theirs.logprobs)
    drafting = [[each.drafter for each in step if each.drafted] for step in served.steps]
    assert {name for step in drafting for name in step if step.count(name) > 1} >= {*engine.info.drafters} - {"lookup"}
    assert any(served.of(number, Swapped) for number in range(len(requests)))
    assert any(each.accepted for step in served.steps for each in step)


@pytest.mark.parametrize(
    ("setup", "draft"), [("tensor, fast", "dflash2"), ("layer", "dflash2"), ("drafting on a card", "target")]
)
def test_long_and_extended_drafts_reach_every_card(trained, setup, draft):
    [prompt] = trained.prompts(1, 120)
    with open_engine(trained.target, getattr(trained, draft), on=SETUPS[setup][0](), draft_len=15) as engine:
        rounds, long = generate(engine, prompt, max_tokens=32)
        assert rounds[0].drafted == 15 and list(long.ids) == trained.continuation(prompt, 32)
        engine.reset_cache()
        check_extensions(engine, prompt, GREEDY, long, engine.info.drafters[0])
