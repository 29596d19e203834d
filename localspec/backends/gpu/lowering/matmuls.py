"""Projections and gated feed-forwards."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant, interface
from localspec.backends.gpu.lowering.dispatch import Arithmetic, calls_for
from localspec.backends.gpu.lowering.gemm import gemm_calls
from localspec.backends.gpu.lowering.gemv import Fields, expert_call, gemv_call, gemv_rows, prepare_call
from localspec.backends.gpu.lowering.rotation import is_rotated, rotated_gemv_input, rotation_calls, segment_rows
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


def matmul_outputs(
    segments: Sequence[Matrix],
    out: Tensor | Workspace | None,
    *,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
    segment_rows: int = 0,
) -> tuple[dict[str, Any], int]:
    """The fields of a matmul_outputs, and the number of panels. With an activation, the segments are gate and up."""
    gated = activation is not None
    side_by_side = segments[:1] if gated else segments
    width = sum(matrix.outputs for matrix in side_by_side)
    fields = {"gated": gated, "segment_count": len(segments), "segments": segments, "add_to": add_to, "out": out}
    fields |= {"out_width": width, "activation": activation, "segment_rows": segment_rows}
    return fields, sum(ceil_div(matrix.outputs, PANEL_ROWS) for matrix in side_by_side)


@calls_for.register
def _project(op: ops.Project, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    if not (op.last_row or op.draft_head):
        yield from _matmul(op, op.segments, rows, arithmetic, precise=op.precise, add_to=op.add_to)
        return
    converted = gemv_rows(input_width(op.segments[0]), op.norm, rows)
    outputs = matmul_outputs((op.draft_head,) if op.draft_head else op.segments, op.out, add_to=op.add_to)
    yield prepare_call(op.x, converted, rows, last_row=op.last_row)
    yield replace(gemv_call(converted, outputs, rows, arithmetic, last_row=op.last_row), converts=None)
    if op.draft_head:
        yield from _replace_best_estimates(op, converted, rows, arithmetic)


@calls_for.register
def _swiglu(op: ops.Swiglu, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    return _matmul(op, (op.gate, op.up), rows, arithmetic, precise=False, activation=op.activation)


def _matmul(
    op: ops.Project | ops.Swiglu,
    segments: Sequence[Matrix],
    rows: int,
    arithmetic: Arithmetic,
    *,
    precise: bool,
    **epilogue: Any,
) -> Iterator[Call]:
    outputs = matmul_outputs(segments, op.out, segment_rows=segment_rows(segments, rows), **epilogue)
    if arithmetic.matmul == "gemv":
        call, converted = gemv_input(op.x, op.norm, segments, rows)
        yield from (call, gemv_call(converted, outputs, rows, arithmetic))
        return
    x: Tensor | Workspace = op.x
    width, norm = input_width(segments[0], 8), op.norm  # a GEMM's threads read 8 columns at a time, and a GEMV's 32
    if is_rotated(segments):
        calls, x, norm = *rotation_calls(op.x, norm, segments, rows), None
        yield from calls
    bound = max(float(abs(norm.weight).max()), 1e-9) if norm else 1
    inputs = {"x": x, "width": width, "norm": norm, "norm_bound": bound, "segment_rows": outputs[0]["segment_rows"]}
    yield from gemm_calls(inputs, outputs, rows, arithmetic, precise=precise)


def gemv_input(
    x: Tensor, norm: RMSNorm | None, segments: Sequence[Matrix], rows: int, *, scattered: bool = False
) -> tuple[Call, Fields]:
    """The launch that converts it, and the rows that this writes."""
    if is_rotated(segments):
        return rotated_gemv_input(x, norm, segments, rows, scattered=scattered)
    converted = gemv_rows(input_width(segments[0]), norm, rows, scattered=scattered)
    return prepare_call(x, converted, rows), converted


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
