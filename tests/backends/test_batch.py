"""Sequences that share a pass get the bits that they get alone, whatever their slots and pages."""

from dataclasses import replace

import numpy as np
import pytest
from support.passes import as_tensor, load, relative_error, same_bits
from support.tiny_models import make_gguf

from localspec.backends.gpu.calls import interface
from localspec.gguf.reader import open_gguf
from localspec.models.families import read_model
from localspec.program.batch import Batch, Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Ring, Rope, Table
from localspec.program.recorder import PassKind, record, state_committing
from localspec.program.step_buffers import CONTROL, StepBuffers

CONTEXT, VOCABULARY = 288, 64
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
DELTA = SMALL | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
SHAPES = {
    "llama": SMALL,
    "qwen35": DELTA,
    "qwen35moe": DELTA | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
}
PLACES = [{"slot": 2, "blocks": [3, 0]}, {"slot": 0, "blocks": [2]}, {"slot": 3, "blocks": [1]}]
FREQUENCIES = np.geomspace(1, 1e-4, 8, dtype=np.float32)


@pytest.fixture(params=["torch", "cpu", "gpu"])
def make_device(request):
    return request.getfixturevalue("new_gpu") if request.param == "gpu" else lambda: request.param


def write(device, buffer, slot, values):
    device.write(buffer, values, slot * buffer.slot_rows)


def read(device, buffer, slot):
    return device.read(buffer, slot * buffer.slot_rows, buffer.slot_rows)


def control(**fields):
    values = np.zeros(1, CONTROL)
    for name, value in ({"top_p": 1, "repeat_penalty": 1, "forced": -1} | fields).items():
        (values["drafts"] if name in ("stopped", "submitted") else values)[name] = value
    return values


def verified(device, buffers, slot):
    [result] = read(device, buffers.result, slot)
    kept = slice(result["accepted"] + 1)
    return int(result["fault"]), result["tokens"][kept].tolist(), result["logprobs"][kept].tobytes()


def table(seed, width):
    return Table(as_tensor(np.random.default_rng(seed).standard_normal((VOCABULARY, width))))


class Network:
    """build(layout) gives the width of its outputs and a function that records them. They are kept, and verified."""

    def __init__(self, device, build, slots):
        layout = CacheLayout(4 * 256, slots=slots)
        width, function = build(layout)
        self.buffers, self.outputs = StepBuffers(width, CONTEXT, slots), Ring.of("outputs", CONTEXT, width, slots)

        def decode(p):
            p.save_hidden(out := function(p), self.outputs)
            p.verify(out)

        prefill = record(self.buffers, CONTEXT, lambda p: p.save_hidden(function(p), self.outputs), PassKind.PREFILL)
        programs = {"prefill": prefill, "decode": record(self.buffers, 48, decode), "commit": state_committing(prefill)}
        self.programs = {name: program for name, program in programs.items() if program.ops}
        self.device = load(device, list(self.programs.values()))

    def play(self, script, places):
        """Runs the parts of the sequences in `places`, and gives all that each of them got."""
        found = {index: [] for index in places}
        for index, place in places.items():
            tokens = np.random.default_rng(index).integers(VOCABULARY, size=CONTEXT)
            write(self.device, self.buffers.tokens, place["slot"], tokens)
            write(self.device, self.outputs.buffer, place["slot"], np.zeros((CONTEXT, self.outputs.width)))
        for name, parts, stops in script:
            spans = {index: replace(span, **places[index]) for index, span in parts.items() if index in places}
            if not spans or name not in self.programs:
                continue
            for index, span in spans.items():
                stop = {"stopped": 1, "submitted": stops[index]} if index in stops else {}
                write(self.device, self.buffers.sampler.control, span.slot, control(**stop))
            self.device.run(self.programs[name], Batch(*spans.values()))
            for index, span in spans.items():
                outputs = read(self.device, self.outputs.buffer, span.slot)
                assert np.isfinite(outputs).all()
                assert outputs[span.position : span.position + min(span.rows, 1)].any() == bool(span.rows)
                found[index] += [outputs.tobytes(), name == "decode" and verified(self.device, self.buffers, span.slot)]
        return found


# For each pass: its program, the span of each sequence, and the drafts that were submitted by those that stopped early.
SCRIPT = [
    ("prefill", {0: Span(0, 245), 1: Span(0, 5)}, {}),
    ("prefill", {1: Span(5, 19), 2: Span(0, 1), 0: Span(245, 5)}, {}),
    ("decode", {0: Span(250, 16, 0, 16), 1: Span(24, 7, 0, 7), 2: Span(1, 3, 0, 3)}, {}),
    ("decode", {2: Span(2, 4, 1, 4), 0: Span(259, 6, 9, 6), 1: Span(31, 2, 7, 2)}, {0: 1}),  # rows move up
    ("commit", {0: Span(261, 0, 2), 2: Span(5, 0, 3)}, {}),
    ("decode", {1: Span(32, 1, 1, 1), 2: Span(5, 2, 0, 2), 0: Span(261, 5, 0, 5)}, {0: 0}),
]


def assert_same_together_as_alone(make_device, build):
    together = Network(make_device(), build, slots=4).play(SCRIPT, dict(enumerate(PLACES)))
    alone = Network(make_device(), build, slots=1)
    for index in together:
        assert alone.play(SCRIPT, {index: {"slot": 0}})[index] == together[index], index


@pytest.mark.parametrize("family", SHAPES)
def test_a_models_sequences_get_the_same_bits_together_as_alone(make_device, family, tmp_path):
    file = open_gguf(make_gguf(tmp_path, family, "Q8_0", **SHAPES[family]))

    def build(layout):
        model = read_model(file, layout)
        return model.vocabulary, model.logits

    assert_same_together_as_alone(make_device, build)


def test_so_do_those_of_the_drafters_ops(make_device):
    """A mask token, a ring of hidden states, the convolution, and attention in a window over a whole block."""
    base = np.random.default_rng(0).standard_normal((3, 128), np.float32)

    def build(layout):
        ring, cache = layout.add_ring("hidden", CONTEXT, 128, tail=1), layout.add_draft_layer(1, 32, window=40)

        def function(p):
            p.save_hidden(x := p.embed(table(1, 128)), ring)
            x = p.convolve(p.load_hidden(ring, lag=1), base, x, 0, 32, add_to=p.embed(table(2, 128), filler=3))
            rope = Rope(p.rope_angles(FREQUENCIES, 1), False)
            p.write_kv(x, cache, rope)
            return p.attend(x, 2, cache, rope, causal=False, window=40)

        return 64, function

    assert_same_together_as_alone(make_device, build)


def test_a_rope_offset_changes_only_rope(make_device):
    layout, buffers = CacheLayout(CONTEXT), StepBuffers(VOCABULARY, CONTEXT)
    rings = [Ring.of(name, CONTEXT, width) for name, width in (("angles", 16), ("rotated", 64), ("plain", 64))]
    caches = [layout.add_layer(1, 32) for _ in range(2)]

    def function(p):
        x, angles = p.embed(table(0, 128)), [p.rope_angles(FREQUENCIES * scale, 1) for scale in (1, 0)]
        p.save_hidden(angles[0], rings[0])
        for cache, each, ring in zip(caches, angles, rings[1:], strict=True):
            p.write_kv(x, cache, Rope(each, False))
            p.save_hidden(p.attend(x, 2, cache, Rope(each, False)), ring)

    device = load(make_device(), [program := record(buffers, 16, function)])
    device.write(buffers.tokens, np.arange(32))

    def outputs(first_offset, second_offset):
        device.run(program, Batch(Span(0, 16, rope_offset=first_offset)))
        device.run(program, Batch(Span(16, 16, rope_offset=second_offset)))
        return [device.read(ring.buffer, 0, 32) for ring in rings]

    usual, shifted, torn = outputs(0, 0), outputs(7, 7), outputs(0, 7)
    assert same_bits(shifted[0][:25], usual[0][7:])
    assert same_bits(shifted[2], usual[2]) and same_bits(torn[2], usual[2])
    assert relative_error(shifted[1], usual[1]) < 1e-5**0.5  # attention sees only differences of positions
    assert same_bits(torn[1][:16], usual[1][:16]) and relative_error(torn[1][16:], usual[1][16:]) > 0.05


SAMPLERS = [
    {"temperature": 0.9, "top_k": 20, "key": 1, "presence_penalty": 2, "reply_window": 8, "masked": 1},
    {"temperature": 0, "biased": 1, "accept_probs": 0.5, "submit_floors": 0.2},  # submits two drafts
    {"temperature": 1.3, "top_p": 0.9, "key": 2, "seeded": 1, "repeat_penalty": 1.5, "repeat_window": 4},
]


class Rounds:
    """The logits are a function of the token before, and the drafter's are close to the target's."""

    def __init__(self, device, slots):
        self.buffers, rng = StepBuffers(VOCABULARY, 32, slots), np.random.default_rng(0)
        logits = 3 * rng.standard_normal((VOCABULARY, VOCABULARY))
        target, draft = (Table(as_tensor(logits + noise * rng.standard_normal(logits.shape))) for noise in (0, 0.4))
        self.propose = record(self.buffers, 1, lambda p: p.propose(p.embed(draft)))
        self.verify = record(self.buffers, 16, lambda p: p.verify(p.embed(target)))
        self.device = load(device, [self.propose, self.verify])

    def draft(self, index, seed, span):
        device, sampler, rng = self.device, self.buffers.sampler, np.random.default_rng([index, seed])
        write(device, sampler.control, span.slot, control(anchor=span.position, **SAMPLERS[index]))
        write(device, sampler.tokens, span.slot, rng.integers(VOCABULARY, size=32)[::-1])
        write(device, sampler.bias, span.slot, rng.standard_normal(VOCABULARY))
        write(device, self.buffers.masks, span.slot, ~(1 << rng.integers(32, size=(16, 2))).astype(np.uint32))
        for position in range(span.position, span.position + span.rows - 1):
            device.run(self.propose, Batch(replace(span, position=position, rows=1)))

    def results(self, spans, seed):
        for index, span in spans.items():
            self.draft(index, seed, span)
        self.device.run(self.verify, Batch(*spans.values()))
        return [verified(self.device, self.buffers, span.slot) for span in spans.values()]


def test_each_sequence_is_verified_by_its_own_sampler(make_device):
    together, alone, lengths = Rounds(make_device(), 4), Rounds(make_device(), 1), set()
    for seed in range(4):
        slots = np.random.default_rng(seed).permutation(4).tolist()
        spans = {index: Span(9 + 3 * index, 6 - index, slot=slots[index]) for index in range(3)}
        results = together.results(spans, seed)
        assert results == [alone.results({index: replace(span, slot=0)}, seed)[0] for index, span in spans.items()]
        lengths |= {len(tokens) for _, tokens, _ in results}
    assert len(lengths) > 2


def test_the_noise_follows_its_counter_and_not_the_tokens_index(make_device):
    rounds = Rounds(make_device(), 1)

    def sample(position, noise_offset):
        rounds.device.write(rounds.buffers.tokens, np.full(32, 5))
        rounds.device.write(rounds.buffers.sampler.control, control(temperature=5, seeded=1, anchor=position))
        rounds.device.run(rounds.propose, Batch(Span(position, 1, noise_offset=noise_offset)))
        rounds.device.run(rounds.verify, Batch(Span(position, 1, noise_offset=noise_offset)))
        return rounds.device.read(rounds.buffers.tokens)[position + 1], verified(rounds.device, rounds.buffers, 0)

    drawn = [sample(3, offset) for offset in range(6)]
    assert drawn == [sample(3 + offset, 0) for offset in range(6)]
    assert len({draft for draft, _ in drawn}) > 2


def attending(p, layout):
    x, rope, cache = p.embed(table(0, 128)), Rope(p.rope_angles(FREQUENCIES, 1), False), layout.add_layer(1, 32)
    p.write_kv(x, cache, rope)
    return p.attend(x, 2, cache, rope)


ENDINGS = {"verify": lambda p, x: p.verify(x), "save": lambda p, x: p.save_hidden(x, Ring.of("taps", 4, 64))}
FIRST, SECOND = Span(0, 2, blocks=[0]), Span(0, 2, slot=1, blocks=[1])


@pytest.mark.parametrize(
    ("ending", "spans", "message"),
    [
        ("save", [FIRST, SECOND], "one sequence if the slots share a ring: taps"),
        ("save", [replace(FIRST, slot=2)], "outside"),
        ("verify", [], "0 sequences"),
        ("verify", [FIRST, replace(SECOND, slot=0)], "slot of its own"),
        ("verify", [FIRST, replace(SECOND, blocks=None)], "need a block table"),
        ("verify", [replace(FIRST, position=255)], "end of its block table"),
        ("verify", [replace(FIRST, blocks=[2])], "outside"),
        ("verify", [replace(FIRST, slot=2)], "outside"),
        ("verify", [replace(FIRST, rows=17)], "outside"),
        ("verify", [replace(FIRST, rows=16), replace(SECOND, rows=16)], "32 rows"),
    ],
)
def test_a_batch_that_a_program_cannot_run_is_refused(ending, spans, message):
    layout = CacheLayout(CONTEXT, slots=2)
    program = record(StepBuffers(VOCABULARY, CONTEXT, 2), 24, lambda p: ENDINGS[ending](p, attending(p, layout)))
    with pytest.raises(ValueError, match=message):
        load("cpu", [program]).run(program, Batch(*spans))


def test_the_table_has_the_layout_of_the_header():
    layout, ffi = CacheLayout(1024, slots=3), interface()
    program = record(StepBuffers(VOCABULARY, 1024, 3), 8, lambda p: p.verify(attending(p, layout)))
    second = Span(255, 2, 3, 4, slot=2, blocks=[3, 1, 2], rope_offset=1000, noise_offset=20)
    first = Span(0, 1, blocks=[0, 2], ahead=300, grid=np.array([[7, 32767, 5]]))
    words = Batch(first, second).table(program.limits, first_exchange=9)
    batch = ffi.from_buffer("ls_batch*", words)
    rows = ffi.cast("ls_row*", batch + 1)

    def fields(struct):
        return {name: getattr(struct, name) for name in dir(struct)}

    assert (batch.rows, batch.sequence_count, batch.first_exchange) == (3, 2, 9)
    assert words[(start := batch.sequences[1].block_table) :].tolist() == [3, 1]
    counts = {"slot": 2, "first_row": 1, "rows": 2, "context": 255, "replayed": 3, "pending": 4}
    assert fields(batch.sequences[1]) == counts | {"ahead": 0, "noise_counter": 275, "block_table": start}
    assert batch.sequences[0].ahead == 300 and words[start - 2 : start].tolist() == [0, 2]
    assert fields(rows[0]) == {"sequence": 0, "token": 0, "rope_position": 7, "cache_slot": 0, "y": 32767, "x": 5}
    text = {"sequence": 1, "y": -1, "x": -1}
    assert fields(rows[1]) == text | {"token": 255, "rope_position": 1255, "cache_slot": 3 * 256 + 255}
    assert fields(rows[2]) == text | {"token": 256, "rope_position": 1256, "cache_slot": 256}
