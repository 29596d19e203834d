"""All-reduce, all-gather, send and receive, which are one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import ROW_THREADS, Arithmetic, calls_for
from localspec.backends.gpu.lowering.gemv import UNIT_COLUMNS
from localspec.program import ops
from localspec.program.operands import Buffer, Tensor
from localspec.program.parallel.sharding import Shard, Sharding

_MOST_GROUPS = 64  # few enough to be resident together, since each waits for the peers
PACKET_BYTES = 512  # what a wave stores at once


class ColumnRange(NamedTuple):
    first: int = 0
    width: int = 0


@dataclass(frozen=True)
class Exchange:
    """One rank's part in one transfer, as a collective_op. The ranges are by rank."""

    rank: int
    values_a_word: int
    x: Tensor | Buffer | Workspace | None
    sent: Sequence[ColumnRange]
    out: Tensor | Buffer | Workspace | None
    received: Sequence[ColumnRange]
    reduce: bool = False
    add_to: Tensor | None = None
    last_row: bool = False
    whole_buffer: bool = False

    @property
    def world(self) -> int:
        return len(self.sent)

    @property
    def x_width(self) -> int:
        return max(map(sum, self.sent))

    @property
    def out_width(self) -> int:
        return max(map(sum, self.received))

    @property
    def widest(self) -> int:
        return max(each.width for each in (*self.sent, *self.received))

    @property
    def destinations(self) -> set[int]:
        return {rank for rank, each in enumerate(self.sent) if each.width} - {self.rank}

    @property
    def sources(self) -> set[int]:
        return {rank for rank, each in enumerate(self.received) if each.width} - {self.rank}

    def payload_bytes(self, rows: int) -> int:
        """The most that one rank sends to another."""
        pieces = (1 if self.whole_buffer else rows) * ceil_div(self.widest, 4 * self.values_a_word)
        return ceil_div(pieces, constant("PACKET_PIECES")) * PACKET_BYTES


@calls_for.register
def _collective(op: ops.Collective, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    """The link between the cards adds the mailboxes."""
    for each in exchanges(op, rows, int8=arithmetic.matmul == "gemm_int8"):
        groups = min(_MOST_GROUPS, ceil_div(each.payload_bytes(rows) // PACKET_BYTES, ROW_THREADS // 32))
        in_units = each.values_a_word == 2 and not any(part.width % UNIT_COLUMNS for part in each.received)
        converts = op.out if isinstance(op, ops.AllReduce) and each.out is op.out and in_units else None
        yield Call("collective", (groups,), ROW_THREADS, {"op": each}, converts)


def exchanges(op: ops.Collective, rows: int, *, int8: bool = False) -> list[Exchange]:
    """`rows` are the op's own, and `int8` is for a prefill in 8 bits.

    15 bits on the bus lose less than the matmuls' f16 activations do, and 10 bits less than their 8-bit ones.
    """
    rank, world = op.shard

    def only(peer: int, operand: Tensor | Buffer) -> list[ColumnRange]:
        words = operand.width if isinstance(operand, Tensor) else operand.size_bytes // 4
        return [ColumnRange(0, words * (each == peer)) for each in range(world)]

    nothing = [ColumnRange()] * world
    match op:
        case ops.AllReduce():
            return _all_reduce(op, rows, 3 if int8 else 2)
        case ops.AllGather():
            own, parts = [ColumnRange(0, op.x.width)] * world, _side_by_side(op.widths)
            return [Exchange(rank, 1 if op.precise else 2, op.x, own, op.out, parts, last_row=op.last_row)]
        case ops.Send():
            sent = only(op.destination, op.x)
            return [Exchange(rank, 1, op.x, sent, None, nothing, whole_buffer=isinstance(op.x, Buffer))]
    assert isinstance(op, ops.Receive)
    return [Exchange(rank, 1, None, nothing, op.out, only(op.source, op.out), whole_buffer=isinstance(op.out, Buffer))]


def _all_reduce(op: ops.AllReduce, rows: int, values_a_word: int) -> list[Exchange]:
    """Two ranks swap their rows. More take a reduce-scatter and an all-gather, in which each sends 2 - 2 / world times
    its rows, and not world - 1 times."""
    (rank, world), width = op.shard, op.x.width
    if world == 2:
        whole = [ColumnRange(0, width)] * world
        return [Exchange(rank, values_a_word, op.x, whole, op.out, whole, reduce=True, add_to=op.add_to)]
    sharding = Sharding("columns", width, granule=UNIT_COLUMNS if width >= world * UNIT_COLUMNS else 1)
    parts = _side_by_side([len(sharding.owned(Shard(each, world))) for each in range(world)])
    own, sums = [ColumnRange(0, parts[rank].width)] * world, Workspace("sums", 4 * rows * parts[rank].width)
    return [
        Exchange(rank, values_a_word, op.x, parts, sums, own, reduce=True),
        Exchange(rank, values_a_word, sums, own, op.out, parts, add_to=op.add_to),
    ]


def _side_by_side(widths: Sequence[int]) -> list[ColumnRange]:
    return list(map(ColumnRange, accumulate(widths, initial=0), widths))
