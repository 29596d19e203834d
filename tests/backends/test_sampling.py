"""The sampler chain and the verifier on given logits: against the reference, and against known answers."""

import numpy as np
import pytest
from support.passes import as_tensor, load

from localspec.cache.sequence import CachedSequence
from localspec.engine.requests import Sampling
from localspec.engine.sampling import SamplingParams
from localspec.program.batch import Batch, Span
from localspec.program.operands import MAX_DECODE_ROWS, Buffer, Table
from localspec.program.recorder import PassKind, Recorder
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, Fault, StepBuffers, dense_proposals
from localspec.speculation.policy import Choice

PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class Bench:
    """The logits at position i are row i of a table, whatever the tokens."""

    def __init__(self, device, target, draft=None):
        self.state = state = StepBuffers(target.shape[1], 64)
        rows = Buffer("rows", np.dtype(np.int32), (64,))
        self._programs = {}
        for name, table in (("verify", target), ("propose", target if draft is None else draft)):
            state.tokens = rows
            p = Recorder(state)
            getattr(p, name)(p.embed(Table(as_tensor(table))))
            self._programs[name] = p.finish(MAX_DECODE_ROWS, PassKind.DECODE)
        self.device = load(device, list(self._programs.values()))
        self.device.write(rows, np.arange(64) % len(target))

    def start(self, history, control=(), prompt=0, **sampling):
        self._anchor = len(history) - 1
        params = SamplingParams(self.state.sampler.vocabulary, Sampling(**PLAIN | sampling), {})
        sequence = CachedSequence(list(history))
        sequence.num_prompt_tokens = prompt
        values = params.control(sequence, Choice())
        if (bias := params.dense_bias()) is not None:
            self.device.write(self.state.sampler.bias, bias)
        for field, value in dict(control).items():
            values[field] = value
        self.device.write(self.state.sampler.control, values)
        self.device.write(self.state.sampler.tokens, np.array(history))
        return self

    def propose(self, count=1):
        for slot in range(count):
            self.device.run(self._programs["propose"], Batch(Span(self._anchor + slot, 1)))
        return dense_proposals(self.device.read(self.state.sampler.proposals)[:count])

    def verify(self, drafts=0):
        if not isinstance(drafts, int):
            self.device.write(self.state.sampler.tokens, np.array(drafts), self._anchor + 1)
            drafts = len(drafts)
        self.device.run(self._programs["verify"], Batch(Span(self._anchor, drafts + 1)))
        self.result = self.device.read(self.state.result)[0]
        return self.result["tokens"][: self.result["accepted"] + 1].tolist()


@pytest.fixture(params=["cpu", "torch", "gpu"])
def device(request):
    return request.getfixturevalue("new_gpu")() if request.param == "gpu" else request.param


def test_every_build_agrees_with_the_reference(new_device):
    rng = np.random.default_rng(0)
    target = 2.5 * rng.standard_normal((32, 301))
    draft = (target + 0.5 * rng.standard_normal(target.shape))[:, :290]
    ours, reference = Bench(new_device(), target, draft), Bench("torch", target, draft)
    accepted, extended = [], 0
    for key in range(150):
        settings = {
            "temperature": rng.choice([0, 0.6, 1.5]),
            "top_k": rng.choice([0, 1, 5, 40, 1000]),
            "top_p": rng.choice([1, 0.9, 0.3, 0]),
            "min_p": rng.choice([0, 0.05, 1]),
            "repeat_penalty": rng.choice([1, 1.4]),
            "presence_penalty": rng.choice([0, 1.5]),
            "frequency_penalty": rng.choice([0, -0.2]),
            "repeat_last_n": rng.choice([0, 3, -1]),
            "logit_bias": {3: 4.0, 7: -np.inf} if key % 3 else {},
            "seed": key if key % 2 else None,
        }
        history, count = rng.integers(0, 12, rng.integers(1, 30)), int(rng.integers(1, 16))
        settings["prompt"] = rng.integers(len(history) + 1)
        control = {"key": key, "top_logprobs": 5, "certain_drafts": key % 4 == 0}
        if key % 5 == 0:  # the second draft is held back, and lookup may take over
            floors = np.where(np.arange(MAX_DECODE_ROWS) < count, 0.3, 2)
            control |= {"accept_probs": 0.5, "submit_floors": floors, "match_probs": 1}
            settings["logit_bias"] |= dict.fromkeys(history[:3].tolist(), 9.0)
        proposals = [bench.start(history, control, **settings).propose(count) for bench in (ours, reference)]
        if settings["seed"] is None and settings["temperature"] > 0:
            np.testing.assert_allclose(*(each[: None if key % 5 else 1] for each in proposals), atol=1e-5)
        tokens = ours.verify(count)
        assert tokens == reference.verify(count), settings
        for field in ("logprobs", "top_tokens", "top_logprobs"):
            np.testing.assert_allclose(
                ours.result[field][: len(tokens)], reference.result[field][: len(tokens)], atol=1e-5
            )
        extended += ours.result["drafts"]["extended"] > 0 and settings["temperature"] > 0 and settings["seed"] is None
        accepted.append((len(tokens) - 1) / count)
    assert min(accepted) == 0 and max(accepted) == 1 and extended


def test_a_gpu_finds_the_cpus_candidates_in_a_whole_vocabulary(new_gpu):
    """The likely tokens crowd into a few of its slices, some tie, and penalties and biases change which are best."""
    rng, size = np.random.default_rng(0), 248_320
    target = 2 * rng.standard_normal((2, size))
    likely = np.r_[rng.choice(600, 30, replace=False), rng.choice(size, 30), size - 1]
    target[:, likely] = np.round(rng.uniform(11, 16, (2, len(likely))), 1)
    draft = target + 0.3 * rng.standard_normal(target.shape)
    benches = Bench(new_gpu(), target, draft), Bench("cpu", target, draft)
    cases = [
        {"top_k": 20, "top_p": 0.95},
        {"top_k": 20, "top_p": 0.95, "seed": 1},
        {"top_k": 20, "presence_penalty": 9, "logit_bias": {100_000: 20.0}},
        {"temperature": 0, "repeat_penalty": 2},
        {"top_k": 2000, "temperature": 3},
        {"top_p": 0.97, "frequency_penalty": -1},
        {"top_p": 0.9, "min_p": 0.01},
        {"min_p": 1e-4},
    ]
    for key, settings in enumerate(cases):
        control = {"key": key, "top_logprobs": 20}
        proposals = [bench.start(likely[:40], control, **settings).propose(2) for bench in benches]
        assert np.array_equal(*(each > 0 for each in proposals)), settings
        np.testing.assert_allclose(*proposals, atol=1e-5)
        ours, theirs = (bench.verify(2) for bench in benches)
        assert ours == theirs, settings
        assert np.array_equal(*(bench.result["top_tokens"][: len(ours)] for bench in benches))
        np.testing.assert_allclose(*(bench.result["logprobs"][: len(ours)] for bench in benches), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 2}, [4, 2, 0, 0, 0]),
        ({"top_p": 0.75}, [4, 2, 2, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [4, 2, 0, 0, 0]),
        ({"min_p": 0.3}, [4, 2, 2, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.85}, [16, 4, 4, 1, 0]),
        ({"logit_bias": {0: -np.inf, 4: np.log(3)}}, [0, 2, 2, 1, 3]),
        ({"repeat_penalty": 2}, [2, 2**0.5, 2, 1, 1]),
        ({"presence_penalty": np.log(2)}, [2, 1, 2, 1, 1]),
        ({"frequency_penalty": np.log(2)}, [1, 1, 2, 1, 1]),
        ({"frequency_penalty": np.log(2), "repeat_last_n": 1}, [2, 2, 2, 1, 1]),
        ({"presence_penalty": np.log(2), "prompt": 1}, [2, 2, 2, 1, 1]),
        ({"frequency_penalty": np.log(2), "prompt": 2}, [2, 2, 2, 1, 1]),
        ({"presence_penalty": 9, "frequency_penalty": 9, "prompt": 3}, [4, 2, 2, 1, 1]),
        ({"repeat_penalty": 2, "presence_penalty": np.log(2), "prompt": 2}, [1, 2**0.5, 2, 1, 1]),
    ],
)
def test_known_distributions(device, settings, expected):
    bench = Bench(device, np.log([[4, 2, 2, 1, 1]])).start([1, 0, 0], **settings)
    np.testing.assert_allclose(bench.propose()[0], np.divide(expected, sum(expected)), atol=1e-6)


def test_the_nucleus_of_a_flat_distribution_has_no_cap(device):
    size = 248_320
    assert np.array_equal(
        Bench(device, np.zeros((1, size))).start([0], top_p=0.99).propose()[0] > 0, np.arange(size) < 245_837
    )


def test_ties_go_to_the_lowest_id(device):
    logits = np.zeros((1, 500))
    logits[0, [499, 130, 257]] = 1
    assert Bench(device, logits).start([0], temperature=0).verify() == [130]


def test_a_banned_draft_is_never_accepted(device):
    bench = Bench(device, np.array([[0.0, 9.0, 1.0]]))
    for key in range(20):
        assert 1 not in bench.start([0], {"key": key, "certain_drafts": 1}, logit_bias={1: -np.inf}).verify([1, 1])


def test_the_penalty_sees_earlier_drafts_of_the_block(device):
    bench = Bench(device, np.array([[0.0, 3.0, 2.0, 1.5]])).start([0], temperature=0, presence_penalty=2)
    assert bench.verify([1, 1, 1]) == [1, 2]
    assert bench.verify([1, 2, 3]) == [1, 2, 3, 1]


def test_each_row_has_its_own_mask_and_forced_token(device):
    bench = Bench(device, np.arange(40.0)[None])
    bench.start([0], {"masked": 1, "forced": [-1, 5, *[-1] * 14]}, temperature=0)
    bench.device.write(bench.state.masks, np.array([[0, 0b10], [0, 0], [0b110, 0]]))
    assert bench.verify([33, 5]) == [33, 5, 2]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_a_fault(device, bad):
    bench = Bench(device, np.array([[0.0, bad, 1.0]])).start([0])
    bench.verify()
    assert bench.result["fault"] == Fault.NOT_FINITE


@pytest.mark.parametrize(
    ("submit", "go_on", "scored", "submitted"),
    [(0, 0, 4, 4), (0.5, 0, 2, 1), (0.1, 0, 3, 2), (0, 0.5, 2, 2), (0.95, 0, 1, 0)],
)
def test_a_draft_stops_where_its_survival_falls_below_a_floor(device, submit, go_on, scored, submitted):
    """The survivals are 0.9, 0.45, 0.09 and 0.063."""
    confidences, buckets = np.array([0.99, 0.7, 0.2, 0.9, 0.5]), [7, 3, 0, 5]
    logits = np.log(np.column_stack([*[(1 - confidences) / 9] * 9, confidences]))
    accept_probs = np.interp(np.arange(CONFIDENCE_BUCKETS), [0, 3, 5, 7], [0.2, 0.5, 0.7, 0.9])
    rule = {"accept_probs": accept_probs, "submit_floors": submit, "go_on_floors": go_on}
    bench = Bench(device, logits).start([0], rule, temperature=0)
    bench.propose(4)
    assert bench.verify(4) == [9] * (submitted + 1)
    drafts = bench.result["drafts"]
    assert (drafts["submitted"], drafts["buckets"][: drafts["scored"]].tolist()) == (submitted, buckets[:scored])
    assert np.count_nonzero(bench.device.read(bench.state.sampler.tokens)) == submitted


@pytest.mark.parametrize(
    ("history", "floors", "extension"),
    [
        ([1, 9, 9, 2, 3, 4, 5, 6], [0] * 6 + [2], [2, 3, 4, 5]),
        ([1, 9, 9, 2, 3, 4, 5, 6], [0, 0, 0.4, 0.3, 0.3], [2, 3]),  # the survivals are 0.405, 0.324 and 0.259
        ([1, 9, 9, 2, 3, 4, 5, 6], [0, 0, 0.41], []),
        ([6, 9, 9, 2, 1, 9, 9, 3, 6], [0] * 4 + [2], [2, 1]),  # the longest match
        ([9, 9, 2, 1, 9, 9, 3, 6], [0] * 4 + [2], [3, 6]),  # the latest of those
        ([9, 9, 2], [0] * 16, [2, 9, 9] * 4 + [2]),  # round again, up to a pass's rows
        ([1, 9, 2], [0] * 16, []),  # a match of one token has a probability of 0
    ],
)
def test_lookup_extends_a_draft_that_has_stopped(device, history, floors, extension):
    rule = {"accept_probs": 0.9, "submit_floors": np.pad(floors, (0, 16 - len(floors))), "go_on_floors": [0, 2] * 8}
    bench = Bench(device, np.arange(10.0)[None]).start(history, rule | {"match_probs": [0, 0.5] + [0.8] * 14}, top_k=1)
    bench.propose(2)
    assert bench.verify(15) == [9, 9, 9]
    drafts = bench.result["drafts"]
    assert (drafts["scored"], drafts["submitted"], drafts["extended"]) == (2, 2 + len(extension), len(extension))
    assert np.trim_zeros(bench.device.read(bench.state.sampler.tokens)).tolist() == [*history, 9, 9, *extension]


def test_a_later_draft_makes_up_for_an_earlier_one(device):
    """p / q is 1/2 for the first draft and 2 for the second. Judged one at a time, both would stand half the time."""
    target, draft = np.log([[1, 3], [1, 1], [1, 1]]), np.log([[1, 1], [1, 3], [1, 1]])
    bench = Bench(device, target, draft)
    for key in range(12):
        bench.start([0], {"key": key}).propose(2)
        assert bench.verify([0, 0])[:2] == [0, 0]
        np.testing.assert_allclose(bench.result["logprobs"][:2], np.log([0.25, 0.5]), rtol=1e-5)
