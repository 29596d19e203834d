"""The work of the matmul kernels."""

from collections.abc import Iterable
from typing import Any

from localspec.backends.gpu import packing
from localspec.backends.gpu.calls import Call, ceil_div, constant
from localspec.program.operands import VERIFY_ROWS, Matrix
from localspec.program.round_state import Span
from localspec.projection.costs.model import Work, measures
from localspec.projection.machine_code import marked_loop

UNIT_COLUMNS = 64  # of a panel, that one turn of a matmul's loop takes

Arguments = dict[str, Any]


def _unit_cycles(kernel: str, segments: Iterable[Matrix]) -> int:
    """For every unit of every panel, once."""
    return sum(
        ceil_div(matrix.outputs, packing.PANEL_ROWS)
        * ceil_div(matrix.source.inputs, UNIT_COLUMNS)
        * marked_loop(kernel, "unit", packing.layout_of(matrix.type)).cycles
        for matrix in segments
    )


def _multiply(call: Call, rows: int, input_bytes: int, repeats: int, groups: int) -> Work:
    outputs: Arguments = call.arguments["outputs"]
    segments, written = outputs["segments"], 4 * rows * outputs["out_width"]
    read = sum(packing.packed_bytes(matrix.source) for matrix in segments) + input_bytes
    read += written if outputs["add_to"] else 0
    return Work(read, written, repeats * groups, repeats * _unit_cycles(call.kernel, segments))


@measures("multiply_narrow")
def _multiply_narrow(call: Call, span: Span) -> Work:
    if "tiles" in call.arguments:
        raise ValueError("what experts cost depends on the routes")
    inputs, rows = call.arguments["inputs"], 1 if call.arguments.get("last_row") else span.rows
    input_bytes = 4 * inputs["width"] * (rows + bool(inputs["norm"]))
    return _multiply(call, rows, input_bytes, ceil_div(rows, VERIFY_ROWS), call.grid[0])


@measures("multiply_wide")
def _multiply_wide(call: Call, span: Span) -> Work:
    input_bytes = 2 * span.rows * call.arguments["width"]
    return _multiply(call, span.rows, input_bytes, ceil_div(span.rows, constant("WIDE_ROWS")), call.grid[1])


@measures("convert_rows")
def _convert_rows(call: Call, span: Span) -> Work:
    values = span.rows * call.arguments["inputs"]["width"]
    return Work(4 * values, 2 * values, span.rows)
