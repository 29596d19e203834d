"""All-reduce, all-gather, send and receive, which are one kernel."""

from collections.abc import Iterator
from typing import Any

from localspec.backends.gpu.calls import Call, ceil_div
from localspec.backends.gpu.lowering.dispatch import ROW_THREADS, Arithmetic, calls_for
from localspec.program import ops
from localspec.program.operands import Buffer, Tensor

_MOST_GROUPS = 64  # few enough to be resident together, since each waits for the peer
PACKET_BYTES = 16  # three values and their checksum


@calls_for.register
def _collective(op: ops.Collective, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    """The link between the cards adds the mailboxes."""
    groups = min(_MOST_GROUPS, ceil_div(payload_bytes(op, rows) // PACKET_BYTES, ROW_THREADS))
    yield Call("collective", (groups,), ROW_THREADS, {"op": _fields(op) | {"rank": op.shard.rank}})


def payload_bytes(op: ops.Collective, rows: int) -> int:
    """The most that one rank sends to another. `rows` are the op's own."""
    fields = _fields(op)
    width: int = max(fields.get("width", 0), fields.get("peer_width", 0))
    return ceil_div((1 if fields.get("whole_buffer") else rows) * width, 3) * PACKET_BYTES


def _fields(op: ops.Collective) -> dict[str, Any]:
    """Of a collective_op. Those left out are zero."""
    match op:
        case ops.AllReduce():
            return {"x": op.x, "width": op.x.width, "peer_width": op.x.width, "reduce": True, "out": op.out}
        case ops.AllGather():
            peer_width = max((width for rank, width in enumerate(op.widths) if rank != op.shard.rank), default=0)
            return {"x": op.x, "width": op.x.width, "peer_width": peer_width, "last_row": op.last_row, "out": op.out}
        case ops.Send():
            return {"x": op.x, "width": _row_words(op.x), "whole_buffer": isinstance(op.x, Buffer)}
    assert isinstance(op, ops.Receive)
    return {"peer_width": _row_words(op.out), "whole_buffer": isinstance(op.out, Buffer), "out": op.out}


def _row_words(operand: Tensor | Buffer) -> int:
    return operand.width if isinstance(operand, Tensor) else operand.size_bytes // 4
