"""Sequences that draft in one pass get the drafts that they get alone, on every back end and in both splits."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.cards import GuardedGpu
from support.passes import as_tensor, load, same_bits

from localspec.backends.gpu.calls import interface
from localspec.backends.gpu.lowering import lower
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.gpu.variants import Variants
from localspec.backends.placement import SplitOptions
from localspec.gguf.random_blocks import random_weight
from localspec.program.batch import Batch, Span
from localspec.program.draft_head import DraftHead
from localspec.program.operands import DRAFT_HEAD_PICKS, MAX_DRAFTS, PANEL_ROWS, Matrix, Ring, RMSNorm, Selector, Table
from localspec.program.planner import plan_memory
from localspec.program.recorder import record
from localspec.program.step_buffers import CONTROL, StepBuffers, dense_proposals

# Each of two cards has more panels than the draft head picks.
VOCABULARY, WIDTH, CONTEXT, SLOTS = (2 * DRAFT_HEAD_PICKS + 4) * PANEL_ROWS, 256, 32, 4
SAMPLERS = [
    {"temperature": 0.7, "top_k": 9, "key": 1, "accept_probs": 0.5, "go_on_floors": 0.6},  # stops after one draft
    {"temperature": 0.9, "top_k": 20, "key": 2, "presence_penalty": 2, "reply_window": 8},
    {"temperature": 0, "biased": 1, "accept_probs": 0.5, "submit_floors": 0.2},  # holds the third back
    {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "key": 3, "seeded": 1, "repeat_penalty": 1.5, "repeat_window": 4},
]
SUBMITTED, ANCHORS, PLACES, DRAFTS = [1, 3, 2, 3], [9, 20, 4, 13], [2, 0, 3, 1], 3


@pytest.fixture(params=["torch", "cpu", "gpu", "tensor", "layer"])
def device(request):
    if request.param in ("tensor", "layer"):
        request.getfixturevalue("emulator").set_cards("gfx1201:32624", "gfx1201:32624")
        pair = Cluster([GuardedGpu(0), GuardedGpu(1)], SplitOptions(request.param), transport="fast")
        request.addfinalizer(pair.close)
        return pair
    return request.getfixturevalue("new_gpu")() if request.param == "gpu" else request.param


@functools.cache
def weights():
    rng = np.random.default_rng(0)
    tables = (Table(as_tensor(rng.standard_normal((VOCABULARY, width)))) for width in (WIDTH, 32, 32))
    matrices = (Matrix(random_weight(Type.Q8_0, outputs, WIDTH, rng)) for outputs in (WIDTH, 32, VOCABULARY))
    return *tables, *matrices


class Model:
    """A target of one block, whose head also drafts: a token a step, or a block at once."""

    def __init__(self, how, slots=SLOTS):
        embedding, predecessors, successors, layer, hidden, head = weights()
        norm, draft_head = RMSNorm(np.ones(WIDTH, np.float32), 1e-6), replace(head, weight=DraftHead.of(head.weight))
        self.buffers, self.block = StepBuffers(VOCABULARY, CONTEXT, slots), how in ("block", "selector")
        self.own, self.shared = Ring.of("own", 2, WIDTH, slots), Ring.of("shared", 5, WIDTH)

        def draft(p):
            x, options = p.embed(embedding), {"draft_head": draft_head} if how == "draft head" else {}
            selector = Selector(p.project(x, hidden), predecessors, successors, 5) if how == "selector" else None
            logits = p.lm_head(x, head, norm, last_row=not self.block, **options)
            p.propose(logits, block=self.block, selector=selector)

        def target(p):
            return p.end_block(p.project(p.embed(embedding), layer))

        self.draft = record(self.buffers, 16 * slots, draft)
        self.verify = record(self.buffers, 16, lambda p: p.verify(p.lm_head(target(p), head, norm)))
        self.tap = record(self.buffers, 4, lambda p: p.save_hidden(target(p), self.shared))
        self.keep = record(self.buffers, 1, lambda p: p.save_hidden(p.load_hidden(self.shared), self.own))

    def on(self, device):
        self.device = load(device, [self.draft, self.verify, self.tap, self.keep])
        return self

    def write(self, buffer, slot, values):
        self.device.write(buffer, values, slot * buffer.slot_rows)

    def read(self, buffer, slot):
        return self.device.read(buffer, slot * buffer.slot_rows, buffer.slot_rows)

    def begin(self, index, slot):
        sampler, rng, control = self.buffers.sampler, np.random.default_rng(index), np.zeros(1, CONTROL)
        usual = {"top_p": 1, "repeat_penalty": 1, "forced": -1, "anchor": ANCHORS[index]}
        for name, value in (usual | SAMPLERS[index]).items():
            control[name] = value
        self.write(sampler.control, slot, control)
        self.write(sampler.tokens, slot, rng.integers(VOCABULARY, size=CONTEXT))
        self.write(sampler.bias, slot, rng.standard_normal(VOCABULARY))
        self.write(sampler.proposals, slot, np.zeros(MAX_DRAFTS, sampler.proposals.dtype))

    def round(self, slots):
        """All that each sequence is left with. `slots` is by the index of the sequence."""

        def run(program, span_of):
            self.device.run(program, Batch(*(replace(span_of(index), slot=slot) for index, slot in slots.items())))

        for index, slot in slots.items():
            self.begin(index, slot)
        if self.block:
            run(self.draft, lambda index: Span(ANCHORS[index], DRAFTS + 1 + index % 2))
        else:
            run(self.draft, lambda index: Span(ANCHORS[index] - index, 1 + index))  # it has rows to catch up on
            for step in range(1, DRAFTS):
                run(self.draft, lambda index, step=step: Span(ANCHORS[index] + step, 1))
        run(self.verify, lambda index: Span(ANCHORS[index], DRAFTS + 1))
        return [self.outcome(index, slot) for index, slot in slots.items()]

    def outcome(self, index, slot):
        sampler, [result] = self.buffers.sampler, self.read(self.buffers.result, slot)
        assert result["drafts"]["submitted"] == SUBMITTED[index] + self.block * (index % 2)
        assert not result["fault"]
        left = [self.read(buffer, slot) for buffer in (sampler.control, sampler.tokens, sampler.proposals)]
        left += [result[name][: result["accepted"] + 1] for name in ("tokens", "logprobs")]
        return [each.tobytes() for each in left]


@pytest.mark.parametrize("how", ["step", "draft head", "block", "selector"])
def test_each_sequence_drafts_and_is_verified_as_it_is_alone(device, how):
    model = Model(how).on(device)
    together = model.round(dict(enumerate(PLACES)))
    assert together == [model.round({index: 0})[0] for index in range(SLOTS)]


@pytest.mark.parametrize("how", ["block", "selector"])
def test_a_gpu_draws_the_cpus_block_from_the_same_logits(new_gpu, how):
    """The penalties count the earlier drafts of the block, which few tokens make likely to repeat."""
    rng, size, buffers = np.random.default_rng(0), 70, StepBuffers(70, CONTEXT, SLOTS)
    logits, hidden, *codes = (Table(as_tensor(rng.standard_normal((size, width)))) for width in (size, 32, 32, 32))

    def draft(p):
        selector = Selector(p.embed(hidden), *codes, 16) if how == "selector" else None
        p.propose(p.embed(logits, filler=0), block=True, selector=selector)

    program, sampler, found = record(buffers, 16 * SLOTS, draft), buffers.sampler, []
    control = np.zeros(SLOTS, CONTROL)
    for slot, settings in enumerate(SAMPLERS):
        for name, value in ({"top_p": 1, "repeat_penalty": 1, "anchor": 9} | settings).items():
            control[name][slot] = value
    inputs = control, rng.integers(size, size=sampler.tokens.shape), rng.standard_normal(sampler.bias.shape)
    for device in (load(each, [program]) for each in (new_gpu(), "cpu")):
        for buffer, values in zip((sampler.control, sampler.tokens, sampler.bias), inputs, strict=True):
            device.write(buffer, values)
        device.run(program, Batch(*(Span(9, 16, slot=slot) for slot in range(SLOTS))))
        found.append([device.read(sampler.tokens), dense_proposals(device.read(sampler.proposals))])
    tokens, proposals = zip(*found, strict=True)
    assert np.array_equal(*tokens) and proposals[0].sum() == pytest.approx(1 + MAX_DRAFTS)
    np.testing.assert_allclose(*proposals, atol=1e-5)


@pytest.mark.parametrize("device", ["gpu", "tensor", "layer"], indirect=True)
def test_trim_leaves_every_card_the_table_of_a_smaller_pass(device):
    model = Model("step").on(device)

    def check(program, spans, kept):
        model.device.run(program, Batch(*spans))
        model.device.wait()
        expected = Batch(*kept).table(program.limits)
        for card in getattr(device, "cards", [device])[-1 if program is model.draft else 0 :]:
            ours, theirs = (ffi.from_buffer("ls_batch*", each) for each in (card.read(card.layout.batch), expected))
            assert (ours.rows, ours.sequence_count) == (theirs.rows, theirs.sequence_count)
            assert entries(ours) == entries(theirs)

    def entries(batch):
        names = "slot", "first_row", "rows", "context", "replayed", "pending", "noise_counter"
        sequences = [[getattr(batch.sequences[i], name) for name in names] for i in range(batch.sequence_count)]
        return sequences, bytes(ffi.buffer(ffi.cast("ls_row*", batch + 1), batch.rows * ffi.sizeof("ls_row")))

    def spans(offset, counts):
        return [Span(ANCHORS[i] + offset, rows, 1, rows, slot=PLACES[i]) for i, rows in enumerate(counts) if rows]

    ffi = interface()
    for index, slot in enumerate(PLACES):
        model.begin(index, slot)
    check(model.draft, spans(0, [1, 1, 1, 1]), spans(0, [1, 1, 1, 1]))
    for step in (1, 2):
        check(model.draft, spans(step, [1, 1, 1, 1]), spans(step, [0, 1, 1, 1]))
    check(model.draft, spans(3, [1, 0, 1, 0]), [])
    check(model.verify, spans(0, [4, 4, 4, 4]), spans(0, [1 + count for count in SUBMITTED]))


def test_every_slot_finds_a_shared_ring_by_position(device):
    model, rows = Model("step").on(device), []
    for slot in (0, 3, 1):
        model.begin(0, slot)
        model.device.write(model.shared.buffer, np.zeros(model.shared.buffer.shape))
        model.device.run(model.tap, Batch(Span(3, 4, slot=slot)))
        model.device.run(model.keep, Batch(Span(6, 1, slot=slot)))
        rows.append(model.device.read(model.shared.buffer))
        assert rows[-1].any(axis=1).tolist() == [True, True, False, True, True] and same_bits(rows[-1], rows[0])
        assert same_bits(model.read(model.own.buffer, slot)[0], rows[0][6 % 5])
    assert not model.read(model.own.buffer, 2).any()
    with pytest.raises(ValueError, match="share a ring: shared"):
        model.device.run(model.tap, Batch(Span(0, 1), Span(0, 1, slot=1)))


def test_a_steps_head_and_sampler_are_sized_by_its_sequences():
    step = Model("draft head").draft
    calls = {call.kernel: call for call in lower(step, step.max_rows, Variants())}
    assert calls["pick_panels"].grid == calls["propose"].grid == (SLOTS,)
    assert calls["propose"].arguments["memory"]["keys"].size_bytes == 8 * SLOTS * VOCABULARY
    assert plan_memory([step]).scratch_bytes == 4 * (step.max_rows * WIDTH + SLOTS * VOCABULARY)
