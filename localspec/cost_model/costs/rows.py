"""The work of the kernels that only move rows."""

from localspec.backends.gpu.calls import Call
from localspec.cost_model.costs.model import Work, measures
from localspec.program.batch import Batch
from localspec.program.operands import row_bytes


@measures("get_rows")
def _get_rows(call: Call, batch: Batch) -> Work:
    table, count = call.arguments["table"], batch.rows * call.arguments.get("per_row", 1)
    return Work(count * row_bytes(table.type, table.width), 4 * count * table.width, count * call.grid[0])


@measures("save_hidden")
def _save_hidden(call: Call, batch: Batch) -> Work:
    size = 4 * batch.rows * call.arguments["op"].width
    return Work(size, size, batch.rows)


@measures("load_hidden", "concat", "convolve_rows")
def _move_rows(call: Call, batch: Batch) -> Work:
    size = 4 * batch.rows * call.arguments["op"].out.width
    return Work(size, size, batch.rows * call.grid[0])
