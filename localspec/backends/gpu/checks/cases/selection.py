"""The cases of a self-test. Between them they launch every kernel, with every weight type and cache type."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from localspec.backends.device import Device
from localspec.backends.gpu.checks.cases import ops
from localspec.backends.gpu.checks.cases.rows import Array, Rows, as_tensor, same_bits, spans
from localspec.gguf.random_blocks import WEIGHT_TYPES
from localspec.gguf.reader import GgufTensor
from localspec.program.batch import Batch, Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_DECODE_ROWS, Activation, Buffer, Matrix, Ring, Rope, Selector, Table, Tensor
from localspec.program.ops import Embed, Function, Propose, Trim, Verify
from localspec.program.recorder import PassKind, Program, Recorder, record
from localspec.program.step_buffers import CONTROL, StepBuffers, dense_proposals

# Limits on the relative error. Two devices may round a value on the border between two codes of a cache differently.
_FP32, _F16, _QUANTIZED_CACHE = 1e-4, 1e-5**0.5, 1e-2
_BYTES = 1.5e-2  # of one product; three in a row have twice that
_MOST_SEGMENTS = 4
_ACTIVATION = Activation(1.6, 0.07, 1.5, 0.5)  # with every term at work

INT8_GROUP = "8-bit matmul"  # the cases that run with int8 prefill
EXPERT_CACHE_GROUP = "expert cache"  # those that run with the experts in the host's memory
CACHE_TYPES = (("q8_0", "q5_1"), ("q5_1", "q4_0"), ("q4_0", "q8_0"), ("f16", "f16"))  # of keys and of values


class Case(ABC):
    group: str
    name: str
    limit: float
    programs: Sequence[Program]

    @abstractmethod
    def results(self, device: Device) -> list[Array]:
        """On a device that has loaded the programs. Integers must be equal on every device."""

    def unsteady_counts(self, counts: Sequence[int]) -> list[int]:
        """After results(): those of these row counts at which a row has other bits than it has alone."""
        return []


@dataclass
class RowsCase(Case):
    group: str
    name: str
    limit: float
    rows: Rows
    sizes: Sequence[int] = (1000,)  # of the passes that go through all the rows
    steady_from: int | None = 0  # where to compare bits; None if the op looks along its pass
    batched: bool = False  # its rows are independent, so a long decode pass stands for one of several sequences

    def __post_init__(self) -> None:
        self.programs = self.rows.programs

    def results(self, device: Device) -> list[Array]:
        self.rows.attach(device)
        results = [self.rows.afresh(list(spans(self.rows.count, self.sizes)))]
        if self.steady_from is not None:
            results.append(self.rows.afresh([Span(self.steady_from, MAX_DECODE_ROWS)]))
        return results

    def unsteady_counts(self, counts: Sequence[int]) -> list[int]:
        if (start := self.steady_from) is None:
            return []
        few = [count for count in counts if count <= MAX_DECODE_ROWS]
        # As in decoding, each pass replays the row before it.
        alone = self.rows.afresh([Span(start + i, 1, min(i, 1), 1) for i in range(len(few) + 1)])
        blocks = {count: self.rows.afresh([Span(start, count)])[: len(alone)] for count in few}
        unsteady = [count for count, block in blocks.items() if not same_bits(block, alone[: len(block)])]
        many = sorted({min(count, self.rows.count) for count in counts if count not in few})
        return unsteady + (self._unsteady_batches(many) if self.batched and many else [])

    def _unsteady_batches(self, counts: Sequence[int]) -> list[int]:
        """Every row is compared, with what it gets in a pass of 16."""
        apart = self.rows.afresh(list(spans(counts[-1], MAX_DECODE_ROWS)))
        self.rows.kind = PassKind.DECODE
        try:
            return [count for count in counts if not same_bits(self.rows.afresh([Span(0, count)]), apart[:count])]
        finally:
            self.rows.kind = None


@dataclass
class DecodeCase(Case):
    """One decode pass of the first rows."""

    group: str
    name: str
    limit: float
    rows: Rows

    def __post_init__(self) -> None:
        self.programs = self.rows.programs[:1]

    def results(self, device: Device) -> list[Array]:
        self.rows.attach(device)
        return [self.rows.afresh([Span(0, 11)])]


@dataclass
class SequencesCase(Case):
    """Three sequences share two decode passes, the second of which replays a part of the first."""

    group: str
    name: str
    limit: float
    rows: Rows

    _PASSES = (
        (Span(0, 16, 0, 16, slot=2, blocks=[1]), Span(0, 7, 0, 7, blocks=[2]), Span(0, 13, 0, 13, slot=1, blocks=[0])),
        (Span(13, 2, 13, 2, slot=1, blocks=[0]), Span(9, 16, 9, 16, slot=2, blocks=[1]), Span(1, 5, 1, 5, blocks=[2])),
    )

    def __post_init__(self) -> None:
        self.programs = self.rows.programs[:1]

    def results(self, device: Device) -> list[Array]:
        self.rows.attach(device)
        self._together = self.rows.decode(Batch(*each) for each in self._PASSES)
        return [self._together]

    def unsteady_counts(self, counts: Sequence[int]) -> list[int]:
        alone = self.rows.decode(Batch(span) for each in self._PASSES for span in each)
        return [] if same_bits(self._together, alone) else [Batch(*self._PASSES[0]).rows]


class SamplingCase(Case):
    """A round of several sequences. Each drafts a block through a selector, or two single tokens, and is verified."""

    group, limit = "sampling", _FP32
    _ROWS, _RANK = 4, 32
    _FLOORS = np.where(np.arange(MAX_DECODE_ROWS) < _ROWS - 1, 0.3, np.inf)
    _SETTINGS: Sequence[dict[str, float | Array]] = (
        {"temperature": 0, "accept_probs": 0.5, "go_on_floors": 0.6},  # the second step is skipped
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "presence_penalty": 0.5, "reply_window": 8},
        {"temperature": 1.2, "top_p": 0.7, "seeded": 1},
        {"temperature": 0, "accept_probs": 0.5, "submit_floors": 0.2},  # the block's third draft is held back
        # The bias repeats the last token, so lookup finds a match and takes over from the second draft on.
        {"temperature": 0, "biased": 1, "accept_probs": 0.5, "submit_floors": _FLOORS, "match_probs": 1},
    )

    def __init__(self, vocabulary: int, copies: int = 1) -> None:
        """With three copies of each sequence, the rows take two launches to verify."""
        self.name, self._settings = f"{vocabulary:,} tokens", [*self._SETTINGS] * copies
        slots = len(self._settings)
        self._state = state = StepBuffers(vocabulary, self._ROWS, slots)
        self._positions = Buffer.per_slot("positions", np.int32, slots, self._ROWS)
        rng = np.random.default_rng(6)

        def table(values: Array) -> Table:
            return Table(as_tensor(values))

        def by_position(values: Array) -> Embed:
            return Embed(self._positions, table(values), -1, Tensor(values.shape[1]))

        logits = 5 * rng.standard_normal((self._ROWS, vocabulary))
        guesses = logits + rng.standard_normal(logits.shape)
        target, step, block = map(by_position, (logits, guesses, np.roll(guesses, 1, axis=0)))
        hidden = by_position(0.1 * rng.standard_normal((self._ROWS, self._RANK)))
        tables = [table(rng.standard_normal((vocabulary, self._RANK))) for _ in range(2)]
        selector = Selector(hidden.out, tables[0], tables[1], 5)
        control = state.sampler.control
        self.programs = [
            Program((Trim(control, True), step, Propose(step.out, state.sampler, False, None)), slots),
            Program((block, hidden, Propose(block.out, state.sampler, True, selector)), slots * self._ROWS),
            Program(
                (Trim(control, False), target, Verify(target.out, state.sampler, state.masks, state.result)),
                slots * self._ROWS,
            ),
        ]

    def results(self, device: Device) -> list[Array]:
        (step, block, verify), state, slots = self.programs, self._state, range(len(self._settings))
        control, usual = (
            np.zeros(len(slots), CONTROL),
            {"top_p": 1, "repeat_penalty": 1, "top_logprobs": 3, "forced": -1},
        )
        for slot, settings in enumerate(self._settings):
            for field, value in {**usual, **settings, "key": slot}.items():
                control[field][slot] = value
        device.write(state.sampler.control, control)
        device.write(self._positions, np.tile(np.arange(self._ROWS), len(slots)))
        device.write(state.tokens, np.full(state.tokens.shape, 7))
        device.write(state.sampler.bias, np.tile(100 * np.eye(1, state.sampler.vocabulary, 7)[0], len(slots)))
        device.run(block, Batch(*(Span(0, self._ROWS, slot=slot) for slot in slots[1::2])))
        for position in range(2):
            device.run(step, Batch(*(Span(position, 1, slot=slot) for slot in slots[::2])))
        device.run(verify, Batch(*(Span(0, self._ROWS, slot=slot) for slot in slots)))
        results = device.read(state.result)
        found = [device.read(state.tokens), results["drafts"]["extended"]]
        found.append(dense_proposals(device.read(state.sampler.proposals)))  # a small error seldom changes a token
        for result in results:
            kept = slice(0, result["accepted"] + 1)
            found += result["tokens"][kept], result["top_tokens"][kept, :3], result["top_logprobs"][kept, :3]
        return found


class LastRowsCase(Case):
    """The last row of each of several sequences goes through a draft head."""

    group, name, limit = "drafters' ops", "each sequence's last row", _F16
    _SPANS = (Span(0, 3, slot=2), Span(1, 1, slot=0), Span(0, 2, slot=1))

    def __init__(self) -> None:
        rng, slots = np.random.default_rng(8), len(self._SPANS)
        head, draft_head = ops.heads(rng)
        table = Table(as_tensor(rng.standard_normal((3 * slots, head.source.inputs))))
        self._state, self._out = StepBuffers(table.entries, 3, slots), Ring.of("outputs", 3, head.outputs, slots)

        def recorded(p: Recorder) -> None:
            p.save_hidden(p.project(p.embed(table), head, last_row=True, draft_head=draft_head), self._out)

        self.programs = [record(self._state, table.entries, recorded)]

    def results(self, device: Device) -> list[Array]:
        device.write(self._state.tokens, np.arange(self._state.tokens.shape[0]))
        device.run(self.programs[0], Batch(*self._SPANS))
        # The output has a row for each sequence, and as many are saved for the first.
        return [device.read(self._out.buffer, self._SPANS[0].slot * self._out.rows, len(self._SPANS))]


class VisionCase(Case):
    """A layer of a tower, with heads of 72 and rows that end within a slice, on text with an image in the middle."""

    group, name, limit = "vision", "every op", _F16
    _ROWS, _WIDTH, _HIDDEN, _SIDE = 45, 144, 200, 5
    _SPANS = (Span(0, 28, ahead=17), Span(28, 17))

    def __init__(self) -> None:
        rng, rows, width = np.random.default_rng(9), self._ROWS, self._WIDTH
        self._inputs = {Ring.of(name, rows, width): rng.standard_normal((rows, width)) + 3 for name in ("x", "images")}
        self._inputs[Ring.of("points", rows, 2)] = rng.uniform(-1, self._SIDE, (rows, 2)).clip(0, self._SIDE - 1)
        (texts, images, points), self._out = self._inputs, Ring.of("outputs", rows, self._HIDDEN + 2 * width)
        weight, bias, table = (
            rng.standard_normal((*shape, width), np.float32) for shape in ((), (), (self._SIDE, self._SIDE))
        )
        kv, up, down = (
            Matrix(as_tensor(rng.standard_normal((outputs, inputs)) / inputs**0.5))
            for outputs, inputs in ((2 * width, width), (self._HIDDEN, width), (width, self._HIDDEN))
        )
        cache, axes = CacheLayout(rows).add_layer(2, 80), np.arange(36, dtype=np.uint8) % 3

        def start(p: Recorder) -> tuple[Tensor, Rope]:
            x = p.add_positions(p.embed_images(p.load_hidden(texts), images), p.load_hidden(points), table)
            angles = p.rope_angles(np.geomspace(1, 0.01, 36, dtype=np.float32), 1.0, axes)
            return p.layer_norm(x, weight, bias, 1e-6), Rope(angles, neighbours=False)

        def write_kv(p: Recorder) -> None:
            x, rope = start(p)
            p.write_kv(p.pad_heads(p.project(x, kv), 4, 80), cache, rope)

        def attend(p: Recorder) -> None:
            x, rope = start(p)
            mixed = p.pad_heads(p.attend(p.pad_heads(x, 2, 80), 2, cache, rope, causal=False, gain=0.5), 2, 72)
            hidden = p.unary(p.project(x, up), Function.GELU)
            outputs, column = (mixed, hidden, p.unary(p.project(hidden, down), Function.GELU_ERF)), 0
            for each in outputs:
                p.save_hidden(each, self._out, column=column)
                column += each.width

        self.programs = [record(StepBuffers(1, 1), rows, each, PassKind.PREFILL) for each in (write_kv, attend)]

    def results(self, device: Device) -> list[Array]:
        for ring, values in self._inputs.items():
            device.write(ring.buffer, values)
        grid = Span(0, self._ROWS).rope_positions()
        grid[5:40] = [(5, y, x) for y in range(5) for x in range(7)]
        for program in self.programs:
            for span in self._SPANS:
                device.run(program, Batch(replace(span, grid=grid[span.position :][: span.rows])))
        return np.split(device.read(self._out.buffer), [self._WIDTH, self._WIDTH + self._HIDDEN], axis=1)


def every_case(
    any_weights: ops.Weights, kinds: Sequence[Type] = WEIGHT_TYPES, caches: Sequence[tuple[str, str]] = CACHE_TYPES
) -> list[Case]:
    """With only these types of weights, and of keys and values."""

    def weights(kind: Type, outputs: int, inputs: int, rng: np.random.Generator) -> GgufTensor:
        if kind not in kinds:
            fitting = [each for each in kinds if inputs % GGML_QUANT_SIZES[each][0] == 0] or [Type.F32]
            kind = fitting[kind % len(fitting)]
        return any_weights(kind, outputs, inputs, rng)

    cases: list[Case] = [
        *(RowsCase("embedding and matmul", kind.name, _F16, ops.matmul(kind, weights), batched=True) for kind in kinds),
        RowsCase("fused matmuls", "mixed types", _F16, ops.fused_matmuls(weights), batched=True),
        RowsCase("fused matmuls", "growing rows", _F16, ops.growing_rows(weights), (MAX_DECODE_ROWS,), batched=True),
        RowsCase("fused matmuls", "a feed-forward", _F16, ops.feed_forward(weights, _ACTIVATION), batched=True),
        RowsCase("experts", "3 of 7", _F16, ops.experts(weights, rows=19), batched=True),
        RowsCase("experts", "with biases", _F16, ops.experts(weights, rows=19, activation=_ACTIVATION), batched=True),
        RowsCase(EXPERT_CACHE_GROUP, "4 slots for 7", _F16, ops.experts(weights, rows=19), (17, 1, 1), batched=True),
    ]
    launches = -(-len(kinds) // _MOST_SEGMENTS)
    for together in (kinds[first::launches] for first in range(launches)):
        name = ", ".join(kind.name for kind in together)
        in_int8 = ops.side_by_side(together, weights, ops.SMALL_TILE_ROWS, 51, 768)
        in_f16 = ops.side_by_side(together, weights, ops.LARGE_TILE_ROWS, 115, 256)
        cases.append(RowsCase(INT8_GROUP, name, _BYTES, in_int8, steady_from=None))
        cases.append(RowsCase("matmul of many rows", name, _F16, in_f16, steady_from=None))
    fused = ops.fused_matmuls(weights, ops.LARGE_TILE_ROWS)
    cases.append(RowsCase("matmul of many rows", "fused", _F16, fused, steady_from=None))
    for name, rows in (("fused", ops.SMALL_TILE_ROWS), ("fused, of many rows", ops.LARGE_TILE_ROWS)):
        cases.append(RowsCase(INT8_GROUP, name, 2 * _BYTES, ops.fused_matmuls(weights, rows), steady_from=None))
    for cache in caches:
        name, limit = " and ".join(cache), _F16 if cache == ("f16", "f16") else _QUANTIZED_CACHE
        # Many heads leave each only a few splits, so that a workgroup takes several chunks, and prefetches them.
        many, gated = ops.attention(32, 32, 32, cache=cache), ops.attention(2, 1, 256, cache=cache, gated=True)
        cases.append(RowsCase("attention", name, limit, many, (200, 7), steady_from=250))
        cases.append(RowsCase("attention", f"{name}, gated", limit, gated, (200, 7), steady_from=250))
        wide = ops.attention(2, 1, 512, 256, cache=cache, keys_as_values=True)
        cases.append(RowsCase("attention", f"{name}, heads of 512", limit, wide, (200, 7), steady_from=250))
        cases.append(RowsCase("sparse attention", name, limit, ops.sparse_attention(cache), (200, 7), steady_from=250))
        if cache == caches[-1]:
            scaled: dict[str, Any] = {"gain": 0.6, "temperature_scale": 0.1, "temperature_length": 50}
            sinks = ops.attention(cache=cache, sinks=np.linspace(-2, 6, 4, dtype=np.float32), **scaled)
            cases.append(RowsCase("attention", f"{name}, scaled, with sinks", limit, sinks, (200, 7), steady_from=250))
            sparse = ops.sparse_attention(cache, 2, 3, slots=3)
            cases.append(SequencesCase("sparse attention", f"{name}, three sequences", limit, sparse))
            several = ops.attention(20, 1, 32, cache=cache, slots=3)
            cases.append(SequencesCase("attention", f"{name}, three sequences", limit, several))
    if ("f16", "f16") in caches:
        windowed = ops.attention(3, 1, 80, 40, True, window=40, causal=False)
        cases.append(RowsCase("attention", "f16, in a window", _F16, windowed, (200, 7), steady_from=None))
    cases += [
        RowsCase("DeltaNet", "heads of 128", _FP32, ops.delta_rule(1, 2, 128), (1, 50, 7)),
        RowsCase("DeltaNet", "heads of 96", _FP32, ops.delta_rule(1, 1, 96, taps=2, sigmoid_gate=True), (1, 50, 7)),
        RowsCase("DeltaNet", "halved heads", _FP32, ops.delta_rule(3, 33, positions=130), steady_from=None),
        SequencesCase("DeltaNet", "three sequences", _FP32, ops.delta_rule(1, 2, slots=3)),
        RowsCase("norms and functions", "three streams", _FP32, ops.norms_and_functions(), (8, 1, 5)),
        RowsCase("residual streams", "every op", _FP32, ops.residual_streams(), (1, 50, 7)),
        SequencesCase("residual streams", "three sequences", _FP32, ops.residual_streams(64, slots=3)),
    ]
    for name in ("load_hidden", "concat", "convolve"):
        cases.append(RowsCase("drafters' ops", name, _FP32, ops.row_ops(name), (8, 1, 5), steady_from=None))
    makers = {
        "attention": ops.attention(2, 1, 128, cache=caches[0], gated=True) if caches else None,
        "DeltaNet": ops.delta_rule(1, 2, 64),
        "experts": ops.experts(weights, rows=19),
        "convolve": ops.row_ops("convolve"),
        "a norm": ops.norms_and_functions(),
        "residual streams": ops.residual_streams(),
    }
    for name, maker in makers.items():
        if maker:
            limit = _QUANTIZED_CACHE if name == "attention" else _F16
            cases.append(DecodeCase("rows for the GEMV", f"from {name}", limit, maker.projected()))
    cases.append(RowsCase("drafters' ops", "a sketched head", _F16, ops.low_bit_head(), (2, 1), steady_from=None))
    return [*cases, VisionCase(), LastRowsCase(), SamplingCase(301, copies=3), SamplingCase(8300)]
