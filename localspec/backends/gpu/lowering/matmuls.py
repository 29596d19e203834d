"""Projections, gated feed-forwards and experts."""

from collections.abc import Iterator, Sequence
from typing import Any

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant, interface
from localspec.backends.gpu.lowering.dispatch import ROW_THREADS, calls_for
from localspec.backends.gpu.packing import PANEL_ROWS
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.operands import VERIFY_ROWS, Matrix, Norm, Tensor

# Up to here, reading the weights again for each 16 rows beats the wide kernel, which would leave most of the card idle.
NARROW_ROWS = 64


def _inputs(x: Tensor | Workspace, matrix: Matrix, norm: Norm | None) -> dict[str, Any]:
    if (width := matrix.source.inputs) % 32:
        raise LocalspecError(
            f"The tensor {matrix.weight.name} has rows of {width}, and a GPU needs a multiple of 32. Use --device cpu."
        )
    return {"x": x, "width": width, "norm": norm, "norm_bound": max(float(abs(norm.weight).max()), 1e-9) if norm else 1}


def _outputs(
    segments: Sequence[Matrix], out: Tensor | Workspace, *, gated: bool = False, add_to: Tensor | None = None
) -> tuple[dict[str, Any], int]:
    """And the number of panels."""
    side_by_side = segments[:1] if gated else segments
    width = sum(matrix.outputs for matrix in side_by_side)
    fields = {"gated": gated, "segment_count": len(segments), "segments": segments, "add_to": add_to, "out": out}
    return fields | {"out_width": width}, sum(ceil_div(matrix.outputs, PANEL_ROWS) for matrix in side_by_side)


def _narrow(inputs: dict[str, Any], outputs: tuple[dict[str, Any], int], tile_count: int, **fields: Any) -> Call:
    arguments = {"inputs": inputs, "outputs": outputs[0], "pairs_per_input": 1} | fields
    return Call("multiply_narrow", (outputs[1], tile_count), 32 * constant("NARROW_WAVES"), arguments)


def _multiply(inputs: dict[str, Any], outputs: tuple[dict[str, Any], int], rows: int) -> Iterator[Call]:
    if rows <= NARROW_ROWS:
        yield _narrow(inputs, outputs, ceil_div(rows, VERIFY_ROWS))
        return
    runs, width, panels_a_group = ceil_div(rows, constant("WIDE_ROWS")), inputs["width"], constant("WIDE_PANELS")
    converted = {
        "fragments": Workspace("fragments", 2 * runs * constant("WIDE_ROWS") * ceil_div(width, 64) * 64),
        "row_scales": Workspace("row scales", 4 * rows),
    }
    yield Call("convert_rows", (rows,), ROW_THREADS, converted | {"inputs": inputs})
    grid = runs, ceil_div(outputs[1], panels_a_group)
    yield Call("multiply_wide", grid, 32 * panels_a_group, converted | {"width": width, "outputs": outputs[0]})


@calls_for.register
def _project(op: ops.Project, rows: int) -> Iterator[Call]:
    inputs, outputs = _inputs(op.x, op.segments[0], op.norm), _outputs(op.segments, op.out, add_to=op.add_to)
    yield from [_narrow(inputs, outputs, 1, last_row=True)] if op.last_row else _multiply(inputs, outputs, rows)


@calls_for.register
def _swiglu(op: ops.Swiglu, rows: int) -> Iterator[Call]:
    yield from _multiply(_inputs(op.x, op.gate, op.norm), _outputs((op.gate, op.up), op.out, gated=True), rows)


@calls_for.register
def _experts(op: ops.Experts, rows: int) -> Iterator[Call]:
    pairs = rows * op.used
    tile_count = min(pairs, op.experts * ceil_div(rows, VERIFY_ROWS), op.experts + pairs // VERIFY_ROWS)
    tiles = Workspace("expert tiles", tile_count * interface().sizeof("expert_tile"))
    weights, chosen = Workspace("expert weights", 4 * pairs), Workspace("chosen experts", 4 * pairs)
    hidden = Workspace("experts' hidden rows", 4 * pairs * op.gate.outputs)
    results = Workspace("experts' results", 4 * pairs * op.width)
    routing = {name: getattr(op, name) for name in ("routes", "route_width", "experts", "used")}
    routing |= {"chosen": chosen, "weights": weights, "tiles": tiles, "tile_count": tile_count}
    yield Call("route", (1,), constant("MAX_EXPERTS"), routing)
    gated = _outputs((op.gate, op.up), hidden, gated=True)
    yield _narrow(_inputs(op.x, op.gate, op.norm), gated, tile_count, tiles=tiles, pairs_per_input=op.used)
    yield _narrow(_inputs(hidden, op.down, None), _outputs((op.down,), results), tile_count, tiles=tiles)
    grid = ceil_div(op.width, ROW_THREADS), rows
    yield Call("combine_experts", grid, ROW_THREADS, {"op": op, "weights": weights, "results": results})
