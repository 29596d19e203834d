"""A mixture of experts: routing, a GEMV for each tile of the rows that chose one expert, and the weighted sum."""

from collections.abc import Iterator

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant, interface
from localspec.backends.gpu.lowering.dispatch import ROW_THREADS, Arithmetic, calls_for
from localspec.backends.gpu.lowering.gemv import expert_call, gemv_rows
from localspec.backends.gpu.lowering.matmuls import gemv_input, input_width, matmul_outputs
from localspec.backends.gpu.lowering.rotation import rotated_gemv_input
from localspec.program import ops
from localspec.program.operands import TILE_ROWS, Matrix


@calls_for.register
def _experts(op: ops.Experts, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    pairs = rows * op.used
    tile_count = min(pairs, op.experts * ceil_div(rows, TILE_ROWS), op.experts + pairs // TILE_ROWS)
    tiles = Workspace("expert tiles", tile_count * interface().sizeof("expert_tile"))
    weights, chosen = Workspace("expert weights", 4 * pairs), Workspace("chosen experts", 4 * pairs)
    results = Workspace("experts' results", 4 * pairs * op.width)
    routing = {name: getattr(op, name) for name in ("routes", "route_width", "experts", "used")}
    routing |= {"chosen": chosen, "weights": weights, "tiles": tiles, "tile_count": tile_count}
    yield Call("route", (1,), constant("MAX_EXPERTS"), routing)
    prepare, converted = gemv_input(op.x, op.norm, (op.gate, op.up), rows, scattered=True)
    yield prepare
    floats = None if op.down.rotation is None else Workspace("experts' hidden rows", 4 * pairs * op.gate.outputs)
    gated, down = (
        matmul_outputs((op.gate, op.up), floats, activation=op.activation),
        matmul_outputs((op.down,), results),
    )
    shape = op.used, tile_count, arithmetic
    if floats:
        rotate, hidden = rotated_gemv_input(floats, None, (op.down,), pairs, scattered=True, pairs_per_row=op.used)
        yield from (expert_call(converted, gated, *shape, tiles=tiles, pairs_per_input=op.used), rotate)
    else:
        hidden = gemv_rows(input_width(op.down), None, pairs, scattered=True)
        yield expert_call(converted, gated, *shape, tiles=tiles, pairs_per_input=op.used, for_gemv=hidden)
    yield expert_call(hidden, down, *shape, tiles=tiles, pairs_per_input=1)
    grid = ceil_div(op.width, 2 * ROW_THREADS), rows
    # Without its matrices, which would be given room on the card even if they lived in the host's memory.
    fields = {name: getattr(op, name) for name, _ in interface().typeof("ls_experts").fields}
    combining = {"op": {name: value for name, value in fields.items() if not isinstance(value, Matrix)}}
    yield Call("combine_experts", grid, ROW_THREADS, combining | {"weights": weights, "results": results}, op.out)
