"""From ops to launches. Grids depend on the most rows of a pass, and on nothing that changes while generating."""

from collections import Counter
from collections.abc import Sequence

from localspec.backends.gpu.calls import Call, constant
from localspec.backends.gpu.lowering import attention, collectives, delta_rule, experts, gemm, matmuls, rows, sampling
from localspec.backends.gpu.lowering.dispatch import Arithmetic, calls_for
from localspec.backends.gpu.lowering.expert_cache import caching_experts
from localspec.backends.gpu.lowering.gemv import fusing_conversions
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.program import ops
from localspec.program.operands import MAX_DECODE_ROWS, Tensor
from localspec.program.recorder import PassKind, Program

__all__ = [
    "attention",
    "calls_for",
    "collectives",
    "cut_at_verify",
    "delta_rule",
    "experts",
    "lower",
    "matmuls",
    "row_caps",
    "rows",
    "sampling",
]


def row_caps(program: Program) -> list[int]:
    """The row counts for which a program gets a list of launches. A pass takes the first that holds it."""
    has_experts = any(isinstance(op, ops.Experts) for op in program.ops)  # whose grids grow with the rows
    longer = CHOICES["small_tile_rows"] if program.kind is PassKind.PREFILL else (constant("GEMV_ROWS"),)
    caps = (*((1, 4, 8, 32) if has_experts else ()), MAX_DECODE_ROWS, *longer)
    return [*(cap for cap in sorted(set(caps)) if cap < program.max_rows), program.max_rows]


def cut_at_verify(calls: Sequence[Call]) -> tuple[Sequence[Call], Sequence[Call]]:
    """The forward pass, and the launches that read a grammar's masks. A rank that does not sample has none of those."""
    verifying = (index for index, call in enumerate(calls) if isinstance(call.arguments.get("op"), ops.Verify))
    first = next(verifying, len(calls))
    return calls[:first], calls[first:]


def lower(program: Program, most_rows: int, variants: Variants) -> list[Call]:
    arithmetic = Arithmetic.of(program, variants)
    calls = (call for op in program.ops for call in calls_for(op, _rows_of(program, op, most_rows), arithmetic))
    joined = attention.joining_heads(gemm.quantizing_ahead(calls))
    uses = Counter(tensor for op in program.ops for tensor in op.operands(Tensor))  # of which one is the write
    fused = fusing_conversions(joined, {tensor for tensor in uses if uses[tensor] == 2})
    return caching_experts(fused, program, variants)


def _rows_of(program: Program, op: ops.Op, rows: int) -> int:
    """DeltaNet gives each sequence workgroups of its own, so its launches depend on the most rows of one."""
    return min(rows, program.limits.span_rows) if isinstance(op, ops.DeltaRule) else program.rows_of(op, rows)
