"""Rows between two cards."""

from collections.abc import Iterator

from localspec.backends.gpu.calls import Call, ceil_div
from localspec.backends.gpu.lowering.dispatch import ROW_THREADS, calls_for
from localspec.backends.gpu.variants import Variants
from localspec.program import ops

_EXCHANGE_GROUPS = 64  # few enough to be resident together, since each waits for the other card
_PACKET_BYTES = 16


@calls_for.register
def _exchange(op: ops.Exchange, rows: int, variants: Variants) -> Iterator[Call]:
    """The link between the cards adds the mailboxes."""
    groups = min(_EXCHANGE_GROUPS, ceil_div(exchange_bytes(op, rows) // _PACKET_BYTES, ROW_THREADS))
    yield Call("exchange", (groups,), ROW_THREADS, {"op": op})


def exchange_bytes(op: ops.Exchange, rows: int) -> int:
    """The most that goes either way. A packet has three values and their check."""
    return ceil_div((1 if op.last_row else rows) * max(op.width, op.peer_width), 3) * _PACKET_BYTES
