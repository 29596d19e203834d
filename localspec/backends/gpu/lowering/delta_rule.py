"""Gated DeltaNet."""

from collections.abc import Iterator

from localspec.backends.gpu.calls import Call, ceil_div
from localspec.backends.gpu.lowering.dispatch import Arithmetic, calls_for
from localspec.backends.gpu.lowering.gemv import in_whole_units
from localspec.program import ops
from localspec.program.operands import MAX_DECODE_ROWS

_GROUPS_AT_ONCE = 32  # an R9700's pairs of compute units, each of which one workgroup keeps busy
_MOST_WHOLE_ROWS = 128  # in a pass of no more, halving gains less than its launches cost


@calls_for.register
def _delta_rule(op: ops.DeltaRule, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    heads, slots, threads = op.recurrence.value_heads, op.recurrence.state.slots, 4 * op.recurrence.size
    if arithmetic.halve_delta_rule and rows > _MOST_WHOLE_ROWS and _halving_gains(heads):
        for first in range(0, 2 * heads, _GROUPS_AT_ONCE):
            grid = min(_GROUPS_AT_ONCE, 2 * heads - first), slots
            yield Call("delta_rule", grid, threads, {"op": op, "halved": True, "first_group": first})
    else:
        arguments = {"op": op, "records": rows <= MAX_DECODE_ROWS}
        yield Call("delta_rule", (heads, slots), threads, arguments, in_whole_units(op.out, op.recurrence.size))
    if rows > MAX_DECODE_ROWS:
        yield Call("record_inputs", (heads, slots), threads, {"op": op})


def _halving_gains(heads: int) -> bool:
    """48 heads take three half turns of the card in place of two whole ones. No launch may hold both halves of one."""
    return heads >= _GROUPS_AT_ONCE and ceil_div(2 * heads, _GROUPS_AT_ONCE) < 2 * ceil_div(heads, _GROUPS_AT_ONCE)


@calls_for.register
def _commit_state(op: ops.CommitState, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    layer = op.recurrence
    yield Call("delta_rule", (layer.value_heads, layer.state.slots), 4 * layer.size, {"op": {"recurrence": layer}})
