"""The work of the matmul kernels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from localspec.backends.gpu import packing
from localspec.backends.gpu.calls import Call, ceil_div, constant
from localspec.cost_model.costs.model import LATENCY_CYCLES, Work, measures
from localspec.cost_model.machine_code import marked_cycles, marked_loop
from localspec.program.batch import Span
from localspec.program.operands import DRAFT_HEAD_PICKS, PANEL_ROWS, TILE_ROWS, Matrix

UNIT_COLUMNS = 64  # of a panel, that one iteration of a matmul's loop takes

Arguments = dict[str, Any]


def _units(matrix: Matrix) -> int:
    return ceil_div(matrix.outputs, PANEL_ROWS) * ceil_div(matrix.source.inputs, UNIT_COLUMNS)


def _unit_cycles(kernel: str, segments: Iterable[Matrix]) -> int:
    """For every unit of every panel, once."""
    return sum(_units(each) * marked_loop(kernel, "unit", packing.layout_of(each.type)).cycles for each in segments)


def _multiply(call: Call, rows: int, input_bytes: int, repeats: int, groups: int) -> Work:
    outputs: Arguments = call.arguments["outputs"]
    segments, written = outputs["segments"], 4 * rows * outputs["out_width"]
    read = sum(packing.packed_bytes(matrix.source) for matrix in segments) + input_bytes
    read += written if outputs["add_to"] else 0
    return Work(read, written, repeats * groups, repeats * _unit_cycles(call.kernel, segments))


@measures("gemv")
def _gemv(call: Call, span: Span) -> Work:
    inputs, rows = call.arguments["inputs"], 1 if call.arguments.get("last_row") else span.rows
    input_bytes = 4 * inputs["width"] * (rows + bool(inputs["norm"]))
    if "tiles" in call.arguments:
        return _picked_panels(call, rows * DRAFT_HEAD_PICKS, input_bytes)
    return _multiply(call, rows, input_bytes, ceil_div(rows, TILE_ROWS), call.grid[0])


def _picked_panels(call: Call, panels: int, input_bytes: int) -> Work:
    """As if no two rows picked the same panel."""
    matrix, units = call.arguments["outputs"]["segments"][0], ceil_div(call.arguments["inputs"]["width"], UNIT_COLUMNS)
    if isinstance(matrix, Matrix):
        raise ValueError("what experts cost depends on the routes")
    cycles = panels * units * marked_loop(call.kernel, "unit", packing.layout_of(matrix["type"])).cycles
    return Work(panels * matrix["expert_bytes"] + input_bytes, 4 * panels * PANEL_ROWS, panels, cycles)


@measures("pick_panels")
def _pick_panels(call: Call, span: Span) -> Work:
    rows = min(call.grid[0], span.rows)
    return Work(4 * rows * call.arguments["estimates"].width, 12 * rows * DRAFT_HEAD_PICKS, rows)


@measures("gemm_f16")
def _gemm_f16(call: Call, span: Span) -> Work:
    """A wave takes a panel's units in order, and waits for each one's weights, which it does not prefetch."""
    width, outputs = call.arguments["width"], call.arguments["outputs"]
    work = _multiply(call, span.rows, 2 * span.rows * width, ceil_div(span.rows, constant("GEMM_ROWS")), call.grid[1])
    a_unit = _unit_cycles(call.kernel, outputs["segments"]) / sum(map(_units, outputs["segments"])) + LATENCY_CYCLES
    return replace(work, wave_cycles=(1 + outputs["gated"]) * ceil_div(width, UNIT_COLUMNS) * a_unit)


@measures("convert_rows")
def _convert_rows(call: Call, span: Span) -> Work:
    values = span.rows * call.arguments["inputs"]["width"]
    return Work(4 * values, 2 * values, span.rows)


@measures("quantize_rows")
def _quantize_rows(call: Call, span: Span) -> Work:
    values = span.rows * call.arguments["inputs"]["width"]
    return Work(4 * values, values, span.rows)


@measures("quantize_weights")
def _quantize_weights(call: Call, span: Span) -> Work:
    def cycles(name: str, number: int = 0) -> int:
        return marked_cycles(call.kernel, name, number)

    segments = call.arguments["outputs"]["segments"]
    both_sweeps = sum(
        _units(matrix)
        * (2 * (cycles("unpack", packing.layout_of(matrix.type)) + cycles("mix")) + cycles("measure") + cycles("round"))
        for matrix in segments
    )
    read = sum(packing.packed_bytes(matrix.source) for matrix in segments)
    return Work(read, _rounded_bytes(call), call.grid[0] * call.grid[1], both_sweeps)


@measures("gemm_int8")
def _gemm_int8(call: Call, span: Span) -> Work:
    outputs, runs = call.arguments["outputs"], ceil_div(span.rows, constant("GEMM_ROWS"))
    written = 4 * span.rows * outputs["out_width"]
    read = _rounded_bytes(call) + span.rows * call.arguments["width"] + (written if outputs["add_to"] else 0)
    cycles = runs * sum(map(_units, outputs["segments"])) * marked_loop(call.kernel, "unit").cycles
    return Work(read, written, runs * call.grid[1], cycles)


def _rounded_bytes(call: Call) -> int:
    return int(call.arguments["weights"].size_bytes + call.arguments["weight_scales"].size_bytes)
