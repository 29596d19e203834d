"""Pipeline parallelism: the ranks take the target's layers in order, and the last also embedding, head and drafters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from localspec.program import ops
from localspec.program.operands import Buffer, IndexLayer, KVLayer, Matrix, Recurrence, Ring, Tensor, WeightRows
from localspec.program.parallel.sharding import IndivisibleError, Shard
from localspec.program.parallel.shards import Shards
from localspec.program.planner import plan_memory
from localspec.program.recorder import Program

Anchor = WeightRows | Buffer  # what ties an op to a rank


def split_layers(programs: Sequence[Program], shares: Sequence[float]) -> Shards:
    """Each rank gets as near to its share of the memory as whole blocks allow. Rank 0 gets at least one."""
    plan, world = plan_memory(programs), len(shares)
    anchors: list[Anchor] = [*plan.matrices, *plan.buffers]
    total = sum(each.size_bytes for each in anchors) + sum(table.tensor.data.size for table in plan.tables)
    ends = [share / sum(shares) * total for share in accumulate(shares)]
    ranks: dict[Anchor, int] = {}
    rank = taken = 0
    for block in _target_blocks(programs):
        size = sum(anchor.size_bytes for anchor in block)
        if ranks and rank < world - 1 and taken + size / 2 > ends[rank]:
            rank += 1
        ranks |= dict.fromkeys(block, rank)
        taken += size
    if not ranks:
        raise IndivisibleError("The model has no layer to put on another card. Use one card.")
    stages = {program: _stages(program, ranks, world) for program in programs}
    return Shards([{whole: own[rank] for whole, own in stages.items()} for rank in range(world)])


def _anchors(op: ops.Op) -> Iterator[Anchor]:
    yield from (matrix.source for matrix in op.operands(Matrix))
    yield from (buffer for cache in op.operands(KVLayer) for buffer in (cache.keys, cache.values))
    yield from (layer.state for layer in op.operands(Recurrence))
    yield from (index.keys for index in op.operands(IndexLayer))
    yield from (ring.buffer for ring in op.operands(Ring))


def _target_blocks(programs: Sequence[Program]) -> Iterator[set[Anchor]]:
    block: set[Anchor] = set()
    for program in filter(lambda each: each.verifies, programs):
        for op in program.ops:
            if not isinstance(op, ops.SaveHidden):  # a ring stays with what reads it, which may be a drafter
                block.update(_anchors(op))
            if getattr(op, "out", None) in program.block_outputs:
                yield block
                block = set()


def _trim_on_every_rank(trim: ops.Trim, stages: Sequence[list[ops.Op]]) -> None:
    """Only the last rank knows where each draft stopped, so it tells the others."""
    world, last = len(stages), len(stages) - 1
    for rank in range(last):
        stages[last].append(ops.Send(Shard(last, world), trim.control, rank))
        stages[rank].append(ops.Receive(Shard(rank, world), last, trim.control))
    for stage in stages:
        stage.append(trim)


def _owner(op: ops.Op, ranks: Mapping[Anchor, int], holders: Mapping[Tensor, list[int]], last: int) -> int:
    if isinstance(op, ops.RowOp) and not any(_anchors(op)):
        return holders[op.x][0]
    return next((ranks[anchor] for anchor in _anchors(op) if anchor in ranks), last)


def _stages(program: Program, ranks: Mapping[Anchor, int], world: int) -> list[Program]:
    """Each op runs with its weights, or else its input. RoPE's angles are cheaper to compute everywhere than send."""
    stages: list[list[ops.Op]] = [[] for _ in range(world)]
    holders: dict[Tensor, list[int]] = {}
    for op in program.ops:
        if isinstance(op, ops.Trim) and program.verifies:
            _trim_on_every_rank(op, stages)
            continue
        for rank in range(world) if isinstance(op, ops.RopeAngles) else [_owner(op, ranks, holders, world - 1)]:
            for tensor in op.operands(Tensor):
                if rank in (held := holders.setdefault(tensor, [])):
                    continue
                if tensor is not getattr(op, "out", None):
                    stages[held[0]].append(ops.Send(Shard(held[0], world), tensor, rank))
                    stages[rank].append(ops.Receive(Shard(rank, world), held[0], tensor))
                held.append(rank)
            stages[rank].append(op)
    idle = [all(isinstance(op, ops.RopeAngles) for op in stage) for stage in stages]
    return [replace(program, ops=() if skip else tuple(stage)) for stage, skip in zip(stages, idle, strict=True)]
