"""Tensor parallelism, as in Megatron-LM: each rank runs a shard of every block, as the block declared it.

The residual stream is replicated. A matrix that leads away from it is sharded by outputs, and the one that leads back
by the matching inputs, so each mixer and each feed-forward block ends in one all-reduce.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from localspec.program import ops
from localspec.program.operands import Buffer, Columns, KVLayer, Matrix, Recurrence, Ring, Tensor
from localspec.program.parallel.sharding import IndivisibleError, Shard, Sharding
from localspec.program.parallel.shards import Part, Shards
from localspec.program.recorder import Program
from localspec.program.rotation import GROUP


def split_tensors(programs: Sequence[Program], world: int) -> Shards:
    ranks = [_Rank(Shard(rank, world)) for rank in range(world)]
    sharded = [{program: rank.program(program) for program in programs} for rank in ranks]
    return Shards(sharded, {whole: tuple(rank.parts[whole] for rank in ranks) for whole in ranks[0].parts})


class _Rank:
    """Rewrites ops for one rank. Programs share their weights and buffers, so each is sharded once."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.parts: dict[Buffer, Part] = {}
        self._local: dict[Tensor, tuple[Tensor, Columns]] = {}  # a sharded tensor: this rank's part, and its columns
        self._cache, self._recurrence = functools.cache(self._shard_cache), functools.cache(self._shard_recurrence)
        self._rows: Callable[[Matrix, Columns], Matrix] = functools.cache(lambda matrix, runs: matrix.picked(*runs))
        self._columns = functools.cache(self._shard_columns)

    def program(self, program: Program) -> Program:
        # A shared expert's partial sum is added to the routed experts', and all-reduced with it.
        self._unreduced = {op.shared for op in program.ops if isinstance(op, ops.Experts)}
        return replace(program, ops=tuple(chain.from_iterable(map(self._rewrite, program.ops))))

    def _rewrite(self, op: ops.Op) -> Iterator[ops.Op]:
        match op:
            case ops.Project() if op.x in self._local:
                x, columns = self._local[op.x]
                partial = replace(op, x=x, segments=tuple(self._columns(matrix, columns) for matrix in op.segments))
                yield from [partial] if op.out in self._unreduced else self._all_reduced(partial)
            case ops.Project(out=Tensor(sharding=Sharding(gathered=True) as sharding)):
                yield from self._all_gathered(op, sharding)
            case ops.Project() if op.out.sharding:
                out, columns = self._part(op.out)
                yield replace(op, segments=self._segments(op.segments, columns), out=out)
            case ops.Swiglu() if op.out.sharding:
                out, columns = self._part(op.out)
                yield replace(op, gate=self._rows(op.gate, columns), up=self._rows(op.up, columns), out=out)
            case ops.Experts(sharding=Sharding() as sharding):
                hidden = sharding.columns(self._shard)
                gate, up, down = self._rows(op.gate, hidden), self._rows(op.up, hidden), self._columns(op.down, hidden)
                yield from self._all_reduced(replace(op, gate=gate, up=up, down=down))
            case ops.WriteKv(x=Tensor(sharding=Sharding() as sharding)):
                yield replace(op, x=self._local[op.x][0], cache=self._cache(op.cache, sharding.owned(self._shard)))
            case ops.Attend(x=Tensor(sharding=Sharding() as sharding)):
                cache, out = self._cache(op.cache, sharding.owned(self._shard)), self._part(op.out)[0]
                heads = sharding.owned_queries(self._shard)
                sinks = None if op.sinks is None else op.sinks[heads.start : heads.stop]
                yield replace(op, x=self._local[op.x][0], heads=len(heads), cache=cache, sinks=sinks, out=out)
            case ops.DeltaRule() if op.x.sharding:
                out = self._part(op.out)[0]
                yield replace(op, x=self._local[op.x][0], recurrence=self._recurrence(op.recurrence), out=out)
            case ops.CommitState():
                yield replace(op, recurrence=self._recurrence(op.recurrence))
            case _:
                yield op

    def _part(self, whole: Tensor) -> tuple[Tensor, Columns]:
        assert whole.sharding
        columns = whole.sharding.columns(self._shard)
        self._local[whole] = Tensor(sum(map(len, columns))), columns
        return self._local[whole]

    def _segments(self, segments: Sequence[Matrix], columns: Columns) -> tuple[Matrix, ...]:
        picked, start = [], 0
        for matrix in segments:
            runs = (range(max(run.start - start, 0), min(run.stop - start, matrix.outputs)) for run in columns)
            picked.append(self._rows(matrix, tuple(filter(None, runs))))
            start += matrix.outputs
        return tuple(picked)

    def _shard_columns(self, matrix: Matrix, columns: Columns) -> Matrix:
        """Rank 0 adds the bias."""
        if any(run.start % matrix.block or run.stop % matrix.block for run in columns):
            raise IndivisibleError(f"A card's heads end within a block of {matrix.weight.name}.\nUse --split layer.")
        groups = [group // GROUP for run in columns for group in run[::GROUP]]
        rotation = None if matrix.rotation is None else matrix.rotation[groups]
        return replace(matrix, columns=columns, bias=None if self._shard.rank else matrix.bias, rotation=rotation)

    def _all_reduced(self, op: ops.Project | ops.Experts) -> Iterator[ops.Op]:
        """The residual is added afterwards, so it is never sent, and never rounded."""
        partial = Tensor(op.out.width)
        yield replace(op, add_to=None, out=partial)
        yield ops.AllReduce(self._shard, partial, op.add_to, op.out)

    def _all_gathered(self, op: ops.Project, sharding: Sharding) -> Iterator[ops.Op]:
        """Every rank gets every output. So all sample alike from the logits, and tokens are never sent."""
        own, world = sharding.columns(self._shard), self._shard.world
        widths = tuple(len(sharding.owned(Shard(rank, world))) for rank in range(world))
        part, draft_head = Tensor(widths[self._shard.rank]), op.draft_head and self._rows(op.draft_head, own)
        yield replace(op, segments=self._segments(op.segments, own), draft_head=draft_head, out=part)
        yield ops.AllGather(self._shard, part, widths, op.last_row, op.precise, op.out)

    def _buffer(self, whole: Buffer, owned: range, heads: int) -> Buffer:
        size = whole.shape[1] // heads
        self.parts[whole] = Part(replace(whole, shape=(whole.shape[0], len(owned) * size)), owned.start * size)
        return self.parts[whole].buffer

    def _shard_cache(self, cache: KVLayer, heads: range) -> KVLayer:
        keys, values = (self._buffer(each, heads, cache.heads) for each in (cache.keys, cache.values))
        return replace(cache, keys=keys, values=values, heads=len(heads))

    def _shard_recurrence(self, layer: Recurrence) -> Recurrence:
        key_heads = layer.sharding().owned(self._shard)
        heads = list(chain(*layer.sharding(value_sizes=[1]).columns(self._shard)))
        channels = layer.sharding([layer.size] * 2, [layer.size]).columns(self._shard)
        return replace(
            layer,
            key_heads=len(key_heads),
            value_heads=len(heads),
            convolution=layer.convolution.take(list(chain(*channels)), axis=1),
            decay_rates=layer.decay_rates[heads],
            decay_bias=layer.decay_bias[heads],
            state=self._buffer(layer.state, key_heads, layer.key_heads),
            records=Ring(self._buffer(layer.records.buffer, key_heads, layer.key_heads)),
        )
