"""Projections and gated feed-forwards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant, interface
from localspec.backends.gpu.lowering.dispatch import Arithmetic, calls_for
from localspec.backends.gpu.lowering.gemm import gemm_calls
from localspec.backends.gpu.lowering.gemv import expert_call, gemv_call, gemv_rows, prepare_call
from localspec.backends.gpu.packing import panel_bytes
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.operands import DRAFT_HEAD_PICKS, PANEL_ROWS, Activation, Matrix, RMSNorm, Tensor


def input_width(matrix: Matrix, step: int = 32) -> int:
    if (width := matrix.source.inputs) % step:
        raise LocalspecError(
            f"The tensor {matrix.weight.name} has rows of {width}, and a GPU needs a multiple of {step}. "
            "Use --device cpu."
        )
    return width


def _inputs(x: Tensor, matrix: Matrix, norm: RMSNorm | None, *, in_gemm: bool) -> dict[str, Any]:
    """A GEMM's threads read 8 columns at a time, and a GEMV's 32."""
    bound = max(float(abs(norm.weight).max()), 1e-9) if norm else 1
    return {"x": x, "width": input_width(matrix, 8 if in_gemm else 32), "norm": norm, "norm_bound": bound}


def matmul_outputs(
    segments: Sequence[Matrix],
    out: Tensor | Workspace | None,
    *,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> tuple[dict[str, Any], int]:
    """The fields of a matmul_outputs, and the number of panels. With an activation, the segments are gate and up."""
    gated = activation is not None
    side_by_side = segments[:1] if gated else segments
    width = sum(matrix.outputs for matrix in side_by_side)
    fields = {"gated": gated, "segment_count": len(segments), "segments": segments, "add_to": add_to, "out": out}
    return fields | {"out_width": width, "activation": activation}, sum(
        ceil_div(matrix.outputs, PANEL_ROWS) for matrix in side_by_side
    )


@calls_for.register
def _project(op: ops.Project, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    in_gemm = arithmetic.matmul != "gemv" and not op.last_row and not op.draft_head
    inputs = _inputs(op.x, op.segments[0], op.norm, in_gemm=in_gemm)
    outputs = matmul_outputs((op.draft_head,) if op.draft_head else op.segments, op.out, add_to=op.add_to)
    if in_gemm:
        yield from gemm_calls(inputs, outputs, rows, arithmetic, precise=op.precise)
        return
    converted = gemv_rows(inputs["width"], op.norm, rows)
    yield prepare_call(op.x, converted, rows, last_row=op.last_row)
    call = gemv_call(converted, outputs, rows, arithmetic, last_row=op.last_row)
    if op.draft_head:
        yield replace(call, converts=None)
        yield from _replace_best_estimates(op, converted, rows, arithmetic)
    else:
        yield call


def _replace_best_estimates(
    op: ops.Project, converted: dict[str, Any], rows: int, arithmetic: Arithmetic
) -> Iterator[Call]:
    """The GEMV treats each picked panel of the head as an expert, whose logits overwrite the draft head's."""
    [head], panels, tile_count = op.segments, op.out.width // PANEL_ROWS, rows * DRAFT_HEAD_PICKS
    tiles = Workspace("expert tiles", tile_count * interface().sizeof("expert_tile"))
    picking = {"estimates": op.out, "panels": panels, "last_row": op.last_row, "tiles": tiles}
    yield Call("pick_panels", (rows,), constant("PICK_THREADS"), picking)
    experts = {"packed": head.source, "type": head.type, "outputs": PANEL_ROWS}
    experts["expert_bytes"] = panel_bytes(head.type, head.source.inputs)
    experts["scales"] = None if head.scales is None else np.resize(head.scales, panels)
    outputs = {"segment_count": 1, "segments": [experts], "out": op.out, "out_width": PANEL_ROWS}
    pairs = {"tiles": tiles, "pairs_per_input": panels}
    yield expert_call(converted, (outputs, 1), DRAFT_HEAD_PICKS, tile_count, arithmetic, **pairs)


@calls_for.register
def _swiglu(op: ops.Swiglu, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    inputs, outputs = (
        _inputs(op.x, op.gate, op.norm, in_gemm=arithmetic.matmul != "gemv"),
        matmul_outputs((op.gate, op.up), op.out, activation=op.activation),
    )
    if arithmetic.matmul != "gemv":
        yield from gemm_calls(inputs, outputs, rows, arithmetic, precise=False)
        return
    converted = gemv_rows(inputs["width"], op.norm, rows)
    yield prepare_call(op.x, converted, rows)
    yield gemv_call(converted, outputs, rows, arithmetic)
