"""Company never changes an answer: each request gets the bits of plain decoding on an idle engine."""

import itertools
import os
import random
from dataclasses import replace

import numpy as np
import pytest
from support.crowds import serve, use_clock
from support.devices import ModelledDevice
from support.drafts import TRAINED_DRAFTERS, options_for
from support.gguf_edit import edited, with_noisy_output
from support.replies import GREEDY, extended, open_engine
from support.tiny_models import make_gguf

from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import DeviceFaultError
from localspec.engine.events import Progress, Round, Started, Swapped
from localspec.engine.requests import Request, Sampling
from localspec.engine.runner import ModelRunner
from localspec.errors import LocalspecError
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, StopRule, dense_proposals
from localspec.speculation.policy import Choice, Policy

MORE_CROWDS = int(os.environ.get("LOCALSPEC_CROWDS", "2"))
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 9}
END = 2
SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID = {"mtp": True, "num_hidden_layers": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
CONFIGS = {
    "llama": SMALL,
    "qwen35": SMALL | _HYBRID,
    "qwen35moe": SMALL | _HYBRID | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
}


class RandomPolicy(Policy):
    """Any drafter, any length, any early stop and any extension, for each sequence of each step."""

    def __init__(self, rng):
        super().__init__()
        self._rng = rng

    def choose(self, batch):
        rng, sure = self._rng, [1] * CONFIDENCE_BUCKETS
        rules = [None, None, StopRule(sure, [2]), StopRule(sure, [0, 0, 2]), StopRule(sure, go_on_floors=[0, 2])]
        choices = []
        for each in batch:
            offers = self._offers(each, min(rng.choice([1, 3, 3, 15]), 64 // len(batch) - 1))
            drafter, offer = rng.choice([*offers.items(), *offers.items(), (None, None)])
            choices.append(Choice(drafter, len(offer.accept_probs), rng.choice(rules)) if drafter else Choice())
            if drafter and not drafter.certain and len(each.sequence.tokens) % 2:
                choices[-1] = extended(drafter, 1, choices[-1].length)
        return choices


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    made = {}

    def model_of(family):
        """With its --draft."""
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            model = make_gguf(folder, family, "F32", **CONFIGS[family])
            draft = with_noisy_output(model, folder / "noisy.gguf")
            made[family] = model, f"{draft},lookup" + ",mtp" * (family != "llama")
        return made[family]

    return model_of


def random_requests(rng, count, drafters, longest_reply):
    """Prompts end just short of a page, and often share their start. None is the start of another, for a GPU's sake."""
    stems = [[*rng.choices(range(3, 9), k=40), END, *rng.choices(range(3, 9), k=470)] for _ in range(2)]
    requests = []
    for number in range(count):
        prompt = [*rng.choice(stems)[: rng.choice([0, 45, 236, 238, 238, 494, 494])], 20 + number, 3]
        prompt = requests[-1].prompt if requests and rng.random() < 0.2 else prompt
        bias = dict.fromkeys(range(3, 9), rng.choice([4.0, 9.0]))
        seeded = Sampling(1.0, rng.choice([0, 5]), seed=rng.randrange(99), presence_penalty=0.3, logit_bias=bias)
        constrained = rng.random() < 0.3
        requests.append(
            Request(
                prompt,
                rng.choice([GREEDY, replace(GREEDY, logit_bias=bias), seeded, seeded]),
                rng.choice([1, longest_reply // 2, longest_reply, longest_reply]),
                stop=rng.choice([(), (), ("&&&",)]),
                ignore_eos=not constrained,
                drafters=rng.choice([None, None, None, rng.sample(drafters, 1), []]),
                cache_prompt=rng.random() < 0.8,
                schema=SCHEMA if constrained else None,
                top_logprobs=rng.choice([0, 3]),
            )
        )
    return requests


def check_alone(plain, served, requests):
    for number, request in enumerate(requests):
        plain.reset_cache()
        alone, finished = serve(plain, [replace(request, drafters=None)]), served.finished(number)
        tokens, expected = (
            [t for each in run.of(i, Round) for t in each.tokens] for run, i in ((served, number), (alone, 0))
        )
        assert tokens == expected[: len(finished.ids)]
        if finished.finish_reason != "cancelled":
            assert replace(finished, timings=alone.finished(0).timings) == alone.finished(0)


def crowds(*usual):
    more = itertools.product(CONFIGS, range(100, 100 + MORE_CROWDS))
    return pytest.mark.parametrize(
        ("family", "seed"), [*usual, *(pytest.param(*c, marks=pytest.mark.full) for c in more)]
    )


def check_crowd(monkeypatch, model, draft, new_device, seed, count, longest_reply):
    """Four slots in a pool of five pages, which a sequence may enter with room for one round."""
    rng, ticks = random.Random(seed), itertools.count()
    monkeypatch.setattr("localspec.engine.admission.HEADROOM", 16)
    use_clock(monkeypatch, lambda: 0.1 * next(ticks) + 0.09 * rng.random())
    engine = open_engine(model, draft, on=new_device(), parallel=4, context=1280, cache_ram=64 * bool(seed % 4))
    engine.scheduler.policy = RandomPolicy(rng)
    requests = random_requests(rng, count, engine.info.drafters, longest_reply)
    arrivals = sorted(rng.randrange(4 * count) for _ in requests)
    served = serve(
        engine, requests, arrivals, {number: rng.randrange(9) for number in rng.sample(range(count), count // 5)}
    )
    assert engine.scheduler.cache.pages.num_available == 5
    check_alone(open_engine(model, on=new_device()), served, requests)

    events = [event for each in served.events.values() for event in each]
    assert Swapped(out=False) in events and max(map(len, served.steps)) >= 3
    assert {each.drafter for step in served.steps if len(step) > 1 for each in step} == {None, *engine.info.drafters}
    assert not seed % 4 or any(isinstance(event, Started) and event.cache_n for event in events)
    assert any(isinstance(event, Round) and event.accepted > 1 for event in events)


@crowds(("llama", 0), ("llama", 1), ("qwen35", 2), ("qwen35", 4), ("qwen35moe", 3))
def test_a_random_crowd_on_the_cpu(monkeypatch, model_of, family, seed):
    monkeypatch.setattr(CpuDevice, "asynchronous", seed > 1)  # so that each round is queued ahead, as on a card
    check_crowd(monkeypatch, *model_of(family), lambda: None, seed, count=60, longest_reply=40)


@crowds(("qwen35", 1), *(pytest.param(*each, marks=pytest.mark.full) for each in (("llama", 4), ("qwen35moe", 2))))
def test_a_random_crowd_on_the_gpu_kernels(monkeypatch, model_of, new_gpu, family, seed):
    check_crowd(monkeypatch, *model_of(family), new_gpu, seed, count=18, longest_reply=32)


def test_sixteen_slots(model_of, tmp_path):
    (model, draft), rng = model_of("qwen35"), random.Random(0)
    model = edited(model, tmp_path / "long.gguf", {"qwen35.context_length": 4096})
    engine = open_engine(model, draft, parallel=16, draft_len=15, context=4096)
    requests = [Request([3 + number] * 3, Sampling(seed=number), 30, top_logprobs=0) for number in range(16)]
    requests = [replace(each, ignore_eos=True, drafters=rng.sample(engine.info.drafters, 1)) for each in requests]
    served = serve(engine, requests)
    assert max(map(len, served.steps)) == 16
    check_alone(open_engine(model), served, requests)


@pytest.mark.parametrize("parallel", [0, 17])
def test_other_numbers_of_slots_are_refused(tiny_llama, parallel):
    with pytest.raises(LocalspecError, match="-np must be from 1 to 16"):
        open_engine(tiny_llama, parallel=parallel)


@pytest.mark.parametrize("which", TRAINED_DRAFTERS)
def test_a_drafter_drafts_in_company_as_it_does_alone(trained, monkeypatch, which):
    """A drafter that read another's hidden states would change no answer, and only be wrong more often."""

    class Watching(ModelRunner):
        def verify(self, parts, masked):
            q = self.programs.buffers.sampler.proposals
            for sequence, span in parts:
                drafted = dense_proposals(self.device.read(q, sequence.slot * q.slot_rows, span.rows - 1)).tobytes()
                proposals.setdefault(sequence.num_prompt_tokens, []).append(drafted)
            return super().verify(parts, masked)

    ticks, runs = itertools.count(), []
    monkeypatch.setattr("secrets.randbits", lambda _: 7)  # with a seed, q would not be kept
    use_clock(monkeypatch, lambda: 0.1 * next(ticks))
    prompts = [prompt[:length] for prompt, length in zip(trained.prompts(4, 400), (400, 333, 7, 130), strict=True)]
    requests = [Request(prompt, Sampling(1.0, 0, 1, 0), 600, ignore_eos=True) for prompt in prompts]
    for parallel in (1, 4):
        engine = open_engine(**options_for(trained, which), parallel=parallel, context=2048)
        engine.runner = Watching(engine.device, engine.runner.programs)
        runs.append(proposals := {})
        served = serve(engine, [replace(each, cache_prompt=False) for each in requests])
    assert max(map(len, served.steps)) > 2 and any(served.of(number, Swapped) for number in range(4))
    assert runs[0] == runs[1] and len(set(runs[0][7])) > 20


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_shared_prompt_is_prefilled_once(model_of, family):
    model, _ = model_of(family)
    requests = [Request([*[3, 4, 5] * 200, 9 + number, 3], GREEDY, 8, top_logprobs=0) for number in range(4)]
    served = serve(open_engine(model, parallel=4, context=2048), requests)
    assert [served.of(number, Progress)[-1].done for number in range(4)] == [601, 1, 1, 1]
    assert {served.of(number, Started)[0].slot for number in range(4)} == {0, 1, 2, 3}
    check_alone(open_engine(model), served, requests)


def test_a_request_that_fails_takes_nobody_with_it(model_of):
    model, draft = model_of("qwen35")
    engine = open_engine(model, draft, parallel=4, draft_len=3)
    requests = [Request([3 + number, 4, 5], GREEDY, 20, ignore_eos=True, top_logprobs=0) for number in range(2)]
    banned = Request([3], Sampling(logit_bias=dict.fromkeys(range(engine.runner.vocabulary), -np.inf)))
    broken = engine.prepare(Request([3], GREEDY, schema=SCHEMA))

    def masks(drafts):
        raise LocalspecError("too intricate")

    broken.constraints.grammar.masks = masks
    engine.add_request(9, broken)
    served = serve(engine, [*requests, banned])
    assert "banned" in str(served.events[2][-1]) and "intricate" in str(served.events[9][-1])
    check_alone(open_engine(model), served, requests)


def test_a_fault_of_the_device_ends_the_running_and_spares_the_waiting(tiny_llama):
    engine = open_engine(tiny_llama, on=(device := ModelledDevice()), parallel=2)
    run, calls = device.run, itertools.count()

    def faulty(program, batch):
        if next(calls) == 3:
            raise DeviceFaultError("lost")
        return run(program, batch)

    device.run = faulty
    requests = [Request([3 + number], GREEDY, 20, ignore_eos=True) for number in range(3)]
    served = serve(engine, requests)
    assert [str(served.events[number][-1]) for number in range(2)] == ["lost"] * 2
    assert served.finished(2).ids == serve(engine, requests[2:]).finished(0).ids


def test_a_round_in_company_tells_what_it_would_take_without_its_own_drafts(tiny_llama, monkeypatch):
    """Waiting for another's prefill is no fault of the drafts."""
    engine = open_engine(tiny_llama, on=(device := ModelledDevice()), parallel=2, context=2048)
    use_clock(monkeypatch, lambda: device.seconds)
    served = serve(engine, [Request([3], GREEDY, 99, ignore_eos=True), Request([4] * 900, GREEDY, 9)], [0, 5])
    rounds = served.of(0, Round)
    assert max(each.seconds for each in rounds) > 5 * rounds[0].seconds
    assert [each.plain_seconds for each in rounds] == pytest.approx([each.seconds for each in rounds], rel=0.01)
