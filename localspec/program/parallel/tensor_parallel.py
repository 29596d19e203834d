"""Gives each of two cards half of every layer: of its heads, its feed-forward columns and the vocabulary.

The residual stream is whole on both. A matrix that leads away from it is divided by rows, and the one that leads back
by the matching columns, so the cards exchange partial sums once for each mixer and each feed-forward block.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from gguf import GGML_QUANT_SIZES

from localspec.program import ops
from localspec.program.operands import Buffer, Columns, KVLayer, Matrix, Recurrence, Ring, Tensor, WeightRows
from localspec.program.parallel.shards import CARDS, IndivisibleError, Shards
from localspec.program.recorder import Program

_CURE = "Use --split layer."


def split_tensors(programs: Sequence[Program]) -> Shards:
    heads = {op.segments[0].source for program in programs for op in _feeding_samplers(program)}
    shards = [_Shard(card, heads) for card in CARDS]
    divided = tuple({program: shard.program(program) for program in programs} for shard in shards)
    return Shards(divided, {whole: tuple(shard.parts[whole] for shard in shards) for whole in shards[0].parts})


def _feeding_samplers(program: Program) -> Iterator[ops.Project]:
    logits = {op.logits for op in program.ops if isinstance(op, ops.Propose | ops.Verify)}
    return (op for op in program.ops if isinstance(op, ops.Project) and op.out in logits)


def _half(count: int, card: int, unit: int, what: str) -> range:
    """The cut is at a multiple of `unit`."""
    if count <= unit:
        raise IndivisibleError(f"Two cards cannot share {what}.\n{_CURE}")
    cut = max(1, count // unit // 2) * unit
    return range(cut, count) if card else range(cut)


def _block_of(matrix: Matrix) -> int:
    return max(32, GGML_QUANT_SIZES[matrix.type][0])


def _scaled(run: range, size: int, start: int = 0) -> range:
    return range(start + run.start * size, start + run.stop * size)


class _Shard:
    """One card's side. Programs share their weights and buffers, so each is divided once."""

    def __init__(self, card: int, output_heads: set[WeightRows]) -> None:
        self._card, self._output_heads = card, output_heads
        self.parts: dict[Buffer, Buffer] = {}
        self._cache, self._recurrence = functools.cache(self._divide_cache), functools.cache(self._divide_recurrence)
        self._rows = functools.cache(_pick_rows)

    def program(self, program: Program) -> Program:
        self._readers: dict[Tensor, list[ops.Op]] = defaultdict(list)
        for op in program.ops:
            for tensor in op.operands(Tensor):
                if tensor is not getattr(op, "out", None):
                    self._readers[tensor].append(op)
        self._own: dict[Tensor, tuple[Tensor, Columns]] = {}  # a divided tensor: this card's part, and its columns
        return Program(tuple(chain.from_iterable(map(self._divide, program.ops))), program.max_rows, program.kind)

    def _divide(self, op: ops.Op) -> Iterator[ops.Op]:
        match op:
            case ops.Project() if op.x in self._own:
                yield from self._gather_columns(op)
            case ops.Project() if op.segments[0].source in self._output_heads:
                yield from self._share_vocabulary(op)
            case ops.Project() if columns := self._mixer_inputs(op.out):
                yield replace(op, segments=self._segments(op.segments, columns), out=self._part(op.out, columns))
            case ops.Swiglu():
                [down] = (matrix for reader in self._readers[op.out] for matrix in reader.operands(Matrix))
                hidden = self._hidden(op.gate, down)
                gate, up = self._rows(op.gate, hidden), self._rows(op.up, hidden)
                yield replace(op, gate=gate, up=up, out=self._part(op.out, hidden))
            case ops.Experts():
                hidden = self._hidden(op.gate, op.down)
                gate, up, down = self._rows(op.gate, hidden), self._rows(op.up, hidden), self._columns(op.down, hidden)
                yield from self._summed(replace(op, gate=gate, up=up, down=down))
            case ops.WriteKv():
                yield replace(op, x=self._own[op.x][0], cache=self._cache(op.cache))
            case ops.Attend():
                heads = _scaled(self._kv_heads(op.cache), op.heads // op.cache.heads)
                out = self._part(op.out, (_scaled(heads, op.cache.head_size),))
                yield replace(op, x=self._own[op.x][0], heads=len(heads), cache=self._cache(op.cache), out=out)
            case ops.DeltaRule():
                out = self._part(op.out, self._value_columns(op.recurrence, op.recurrence.size))
                yield replace(op, x=self._own[op.x][0], recurrence=self._recurrence(op.recurrence), out=out)
            case ops.CommitState():
                yield replace(op, recurrence=self._recurrence(op.recurrence))
            case _:
                yield op

    def _part(self, whole: Tensor, columns: Columns) -> Tensor:
        self._own[whole] = Tensor(sum(map(len, columns))), columns
        return self._own[whole][0]

    # ---- Matrices ----

    def _hidden(self, gate: Matrix, down: Matrix) -> Columns:
        return (_half(gate.outputs, self._card, _block_of(down), f"the one block in each row of {down.weight.name}"),)

    def _segments(self, segments: Sequence[Matrix], columns: Columns) -> tuple[Matrix, ...]:
        picked, start = [], 0
        for matrix in segments:
            runs = (range(max(run.start - start, 0), min(run.stop - start, matrix.outputs)) for run in columns)
            picked.append(self._rows(matrix, tuple(filter(None, runs))))
            start += matrix.outputs
        return tuple(picked)

    def _columns(self, matrix: Matrix, columns: Columns) -> Matrix:
        block = _block_of(matrix)
        if any(run.start % block or run.stop % block for run in columns):
            raise IndivisibleError(f"Half of the heads end within a block of {matrix.weight.name}.\n{_CURE}")
        return replace(matrix, columns=columns, bias=None if self._card else matrix.bias)

    def _gather_columns(self, op: ops.Project) -> Iterator[ops.Op]:
        x, columns = self._own[op.x]
        partial = replace(op, x=x, segments=tuple(self._columns(matrix, columns) for matrix in op.segments))
        if all(isinstance(reader, ops.Experts) and reader.shared is op.out for reader in self._readers[op.out]):
            yield partial  # it joins the experts' partial sum
        else:
            yield from self._summed(partial)

    def _summed(self, op: ops.Project | ops.Experts) -> Iterator[ops.Op]:
        """The residual is added once, by the first card."""
        partial = Tensor(op.out.width)
        yield replace(op, add_to=None if self._card else op.add_to, out=partial)
        yield ops.Exchange(partial, partial.width, summed=True, first=not self._card, last_row=False, out=op.out)

    def _share_vocabulary(self, op: ops.Project) -> Iterator[ops.Op]:
        """Both cards get all the logits and sample alike, so both know every token."""
        own = _half(op.out.width, self._card, 64, f"a vocabulary of {op.out.width}")
        logits = Tensor(len(own))
        draft_head = self._rows(op.draft_head, (own,)) if op.draft_head else None
        yield replace(op, segments=self._segments(op.segments, (own,)), draft_head=draft_head, out=logits)
        rest = op.out.width - len(own)
        yield ops.Exchange(logits, rest, summed=False, first=not self._card, last_row=op.last_row, out=op.out)

    # ---- Mixers ----

    def _mixer_inputs(self, x: Tensor) -> Columns | None:
        for reader in self._readers[x]:
            if isinstance(reader, ops.WriteKv):
                heads, size = self._kv_heads(reader.cache), reader.cache.head_size
                keys_at, values_at = (x.width - count * reader.cache.heads * size for count in (2, 1))
                queries = _scaled(heads, keys_at // reader.cache.heads)
                return queries, _scaled(heads, size, keys_at), _scaled(heads, size, values_at)
            if isinstance(reader, ops.DeltaRule):
                layer = reader.recurrence
                gates_at, betas_at = layer.convolution.shape[1], x.width - 2 * layer.value_heads
                return (
                    *self._channels(layer),
                    *self._value_columns(layer, layer.size, gates_at),
                    *self._value_columns(layer, 1, betas_at),
                    *self._value_columns(layer, 1, betas_at + layer.value_heads),
                )
        return None

    def _kv_heads(self, cache: KVLayer) -> range:
        return _half(cache.heads, self._card, 1, "attention's one key head")

    def _key_heads(self, layer: Recurrence) -> range:
        return _half(layer.key_heads, self._card, 1, "DeltaNet's one key head")

    def _value_columns(self, layer: Recurrence, size: int, start: int = 0) -> Columns:
        """Value head j belongs to key head j mod key_heads, so a card's are several runs, and keep that rule."""
        firsts = range(0, layer.value_heads, layer.key_heads)
        return tuple(_scaled(self._key_heads(layer), size, start + first * size) for first in firsts)

    def _channels(self, layer: Recurrence) -> Columns:
        heads, keys_at = self._key_heads(layer), layer.key_heads * layer.size
        queries, keys = _scaled(heads, layer.size), _scaled(heads, layer.size, keys_at)
        return queries, keys, *self._value_columns(layer, layer.size, 2 * keys_at)

    def _buffer(self, whole: Buffer, own_heads: int, heads: int) -> Buffer:
        self.parts[whole] = replace(whole, shape=(whole.shape[0], whole.shape[1] // heads * own_heads))
        return self.parts[whole]

    def _divide_cache(self, cache: KVLayer) -> KVLayer:
        heads = len(self._kv_heads(cache))
        keys, values = (self._buffer(each, heads, cache.heads) for each in (cache.keys, cache.values))
        return replace(cache, keys=keys, values=values, heads=heads)

    def _divide_recurrence(self, layer: Recurrence) -> Recurrence:
        key_heads, heads = len(self._key_heads(layer)), list(chain(*self._value_columns(layer, 1)))
        return replace(
            layer,
            key_heads=key_heads,
            value_heads=len(heads),
            convolution=layer.convolution.take(list(chain(*self._channels(layer))), axis=1),
            decay_rates=layer.decay_rates[heads],
            decay_bias=layer.decay_bias[heads],
            state=self._buffer(layer.state, key_heads, layer.key_heads),
            records=Ring(self._buffer(layer.records.buffer, key_heads, layer.key_heads)),
        )


def _pick_rows(matrix: Matrix, runs: Columns) -> Matrix:
    rows = matrix.source.rows
    picked = rows[runs[0].start : runs[0].stop] if len(runs) == 1 else tuple(rows[i] for i in chain(*runs))
    return replace(matrix, rows=picked, bias=None if matrix.bias is None else matrix.bias[list(chain(*runs))])
