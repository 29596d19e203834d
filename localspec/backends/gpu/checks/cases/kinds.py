"""The kinds of self-test case: how each runs its programs, and which of its bits must not vary."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from localspec.backends.device import Device
from localspec.backends.gpu.checks.cases import ops
from localspec.backends.gpu.checks.cases.rows import Array, Rows, as_tensor, same_bits, spans
from localspec.program.batch import Batch, Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_DECODE_ROWS, Buffer, Matrix, Ring, Rope, Selector, Table, Tensor
from localspec.program.ops import Embed, Function, Propose, Trim, Verify
from localspec.program.recorder import PassKind, Program, Recorder, record
from localspec.program.step_buffers import CONTROL, StepBuffers, dense_proposals

# Limits on the relative error. Two devices may round a value on the border between two codes of a cache differently.
FP32_LIMIT, F16_LIMIT, QUANTIZED_CACHE_LIMIT = 1e-4, 1e-5**0.5, 1e-2
BYTES_LIMIT = 1.5e-2  # of one product; three in a row have twice that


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

    group, limit = "sampling", FP32_LIMIT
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

    group, name, limit = "drafters' ops", "each sequence's last row", F16_LIMIT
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

    group, name, limit = "vision", "every op", F16_LIMIT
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
