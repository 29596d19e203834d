"""Gives the first card the target's first layers, and the second all else: embedding, head, sampler and drafters."""

from collections.abc import Iterator, Sequence

from localspec.program import ops
from localspec.program.operands import Buffer, KVLayer, Matrix, Recurrence, Tensor, WeightRows
from localspec.program.parallel.shards import CARDS, IndivisibleError, Shards
from localspec.program.planner import plan_memory
from localspec.program.recorder import Program

Anchor = WeightRows | Buffer  # what ties an op to a card


def split_layers(programs: Sequence[Program], first_share: float) -> Shards:
    """The first card gets as near to `first_share` of the memory as whole blocks allow."""
    plan = plan_memory(programs)
    anchors: list[Anchor] = [*plan.matrices, *plan.buffers]
    tables = (table.tensor.data.size for table in plan.tables)
    wanted = first_share * (sum(each.size_bytes for each in anchors) + sum(tables))
    on_first: set[Anchor] = set()
    taken = 0
    for block in _blocks(programs):
        size = sum(anchor.size_bytes for anchor in block)
        if on_first and taken + size / 2 > wanted:
            break
        on_first |= block
        taken += size
    if not on_first:
        raise IndivisibleError("The model has no layer to put on another card. Use one card.")
    divided = [_divide(program, on_first) for program in programs]
    return Shards(tuple({whole: both[card] for whole, both in zip(programs, divided, strict=True)} for card in CARDS))


def _anchors(op: ops.Op) -> Iterator[Anchor]:
    yield from (matrix.source for matrix in op.operands(Matrix))
    yield from (buffer for cache in op.operands(KVLayer) for buffer in (cache.keys, cache.values))
    yield from (buffer for layer in op.operands(Recurrence) for buffer in (layer.state, layer.records.buffer))


def _blocks(programs: Sequence[Program]) -> Iterator[set[Anchor]]:
    """Of the target: each mixer and each feed-forward block, which ends where it is added to the residual stream."""
    block: set[Anchor] = set()
    for op in (
        op for program in programs if program.ops and isinstance(program.ops[-1], ops.Verify) for op in program.ops
    ):
        block.update(_anchors(op))
        if getattr(op, "add_to", None):
            yield block
            block = set()


def _trimming_last(program: Program) -> Sequence[ops.Op]:
    """Only the second card knows where a draft stopped, so the layers take every row, and the verifier fewer."""
    match program.ops:
        case (ops.Trim() as trim, *layers, ops.Verify() as verify):
            return *layers, trim, verify
    return program.ops


def _divide(program: Program, on_first: set[Anchor]) -> list[Program]:
    divided: list[list[ops.Op]] = [[], []]
    held: list[set[Tensor]] = [set(), set()]
    for op in _trimming_last(program):
        out = getattr(op, "out", None)
        for card in CARDS if isinstance(op, ops.RopeAngles) else (int(on_first.isdisjoint(_anchors(op))),):
            for tensor in dict.fromkeys(op.operands(Tensor)):
                if tensor is not out and tensor not in held[card]:
                    divided[1 - card].append(ops.Exchange(tensor, 0, False, bool(card), False, None))
                    divided[card].append(ops.Exchange(None, tensor.width, False, not card, False, tensor))
                held[card].add(tensor)
            divided[card].append(op)
    if all(isinstance(op, ops.RopeAngles) for op in divided[0]):
        divided[0].clear()
    return [Program(tuple(each), program.max_rows, program.kind) for each in divided]
