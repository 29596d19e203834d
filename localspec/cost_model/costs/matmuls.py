"""The work of the matmul kernels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gguf import GGMLQuantizationType

from localspec.backends.gpu import packing
from localspec.backends.gpu.calls import Call, ceil_div, constant
from localspec.cost_model.costs.model import LATENCY_CYCLES, Work, measures
from localspec.cost_model.machine_code import Loop, marked_cycles, marked_loop
from localspec.program.batch import Batch
from localspec.program.operands import DRAFT_HEAD_PICKS, PANEL_ROWS, TILE_ROWS, Matrix

UNIT_COLUMNS = 64  # of a panel, that one iteration of a matmul's loop takes

Arguments = dict[str, Any]


def _units(matrix: Matrix) -> int:
    return ceil_div(matrix.outputs, PANEL_ROWS) * ceil_div(matrix.source.inputs, UNIT_COLUMNS)


def unit_loop(kernel: str, layout: GGMLQuantizationType, rows: int) -> Loop:
    """For the rows of one workgroup. Only gemv_64 skips the tiles that have none."""
    tiles = range(ceil_div(rows, TILE_ROWS), constant("GEMV_ROWS") // TILE_ROWS)
    return marked_loop(kernel, "unit", layout, skipping=tuple(("tile", tile) for tile in tiles))


def _unit_cycles(kernel: str, segments: Iterable[Matrix], rows: int) -> int:
    """For every unit of every panel, once."""
    return sum(_units(each) * unit_loop(kernel, packing.layout_of(each.type), rows).cycles for each in segments)


def _multiply(call: Call, rows: int, input_bytes: int, block_rows: int, groups: int) -> Work:
    """Each block of rows has that many workgroups."""
    outputs: Arguments = call.arguments["outputs"]
    segments, written = outputs["segments"], 4 * rows * outputs["out_width"]
    read = sum(packing.packed_bytes(matrix.source) for matrix in segments) + input_bytes
    read += written if outputs["add_to"] else 0
    blocks = [min(block_rows, rows - first) for first in range(0, rows, block_rows)]
    return Work(read, written, len(blocks) * groups, sum(_unit_cycles(call.kernel, segments, each) for each in blocks))


def _with_waits(work: Work, call: Call, rows: int, turns: int) -> Work:
    """A wave takes `turns` units of a panel in order, and waits for each one's weights, which it does not prefetch."""
    segments, gated = (call.arguments["outputs"][name] for name in ("segments", "gated"))
    a_unit = _unit_cycles(call.kernel, segments, rows) / sum(map(_units, segments)) + LATENCY_CYCLES
    return replace(work, wave_cycles=(1 + gated) * turns * a_unit)


def _output_rows(call: Call, batch: Batch) -> int:
    return len(batch.spans) if call.arguments.get("last_row") else batch.rows


@measures("gemv")
def _gemv(call: Call, batch: Batch) -> Work:
    inputs, rows = call.arguments["inputs"], _output_rows(call, batch)
    input_bytes = 4 * inputs["width"] * (rows + bool(inputs["norm"]))
    if "tiles" in call.arguments:
        return _picked_panels(call, rows * DRAFT_HEAD_PICKS, input_bytes)
    return _multiply(call, rows, input_bytes, TILE_ROWS, call.grid[0])


@measures("prepare_gemv_64")
def _prepare_gemv_64(call: Call, batch: Batch) -> Work:
    inputs, waves = call.arguments["inputs"], constant("GEMV_WAVES")
    units = ceil_div(inputs["width"], UNIT_COLUMNS)
    cycles = waves * ceil_div(units, 16 * waves) * marked_loop(call.kernel, "convert").cycles
    cycles += units * marked_loop(call.kernel, "turn").cycles
    read = 4 * inputs["width"] * (batch.rows + bool(inputs["norm"]))
    return Work(read, batch.rows * _prepared_bytes(units), batch.rows, batch.rows * cycles)


@measures("gemv_64")
def _gemv_64(call: Call, batch: Batch) -> Work:
    units = ceil_div(call.arguments["rows"]["inputs"]["width"], UNIT_COLUMNS)
    work = _multiply(call, batch.rows, batch.rows * _prepared_bytes(units), constant("GEMV_ROWS"), call.grid[0])
    return _with_waits(work, call, batch.rows, ceil_div(units, constant("GEMV_WAVES")))


def _prepared_bytes(units: int) -> int:
    """Of one row: its halves, a float for each unit, and two for each wave."""
    return units * (2 * UNIT_COLUMNS + 4) + 8 * constant("GEMV_WAVES")


def _picked_panels(call: Call, panels: int, input_bytes: int) -> Work:
    """As if no two rows picked the same panel."""
    matrix, units = call.arguments["outputs"]["segments"][0], ceil_div(call.arguments["inputs"]["width"], UNIT_COLUMNS)
    if isinstance(matrix, Matrix):
        raise ValueError("what experts cost depends on the routes")
    cycles = panels * units * marked_loop(call.kernel, "unit", packing.layout_of(matrix["type"])).cycles
    return Work(panels * matrix["expert_bytes"] + input_bytes, 4 * panels * PANEL_ROWS, panels, cycles)


@measures("pick_panels")
def _pick_panels(call: Call, batch: Batch) -> Work:
    rows = _output_rows(call, batch)
    return Work(4 * rows * call.arguments["estimates"].width, 12 * rows * DRAFT_HEAD_PICKS, rows)


@measures("gemm_f16")
def _gemm_f16(call: Call, batch: Batch) -> Work:
    width = call.arguments["width"]
    work = _multiply(call, batch.rows, 2 * batch.rows * width, constant("GEMM_ROWS"), call.grid[1])
    return _with_waits(work, call, batch.rows, ceil_div(width, UNIT_COLUMNS))


@measures("convert_rows")
def _convert_rows(call: Call, batch: Batch) -> Work:
    values = batch.rows * call.arguments["inputs"]["width"]
    return Work(4 * values, 2 * values, batch.rows)


@measures("quantize_rows")
def _quantize_rows(call: Call, batch: Batch) -> Work:
    values = batch.rows * call.arguments["inputs"]["width"]
    return Work(4 * values, values, batch.rows)


@measures("quantize_weights")
def _quantize_weights(call: Call, batch: Batch) -> Work:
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
def _gemm_int8(call: Call, batch: Batch) -> Work:
    outputs, runs = call.arguments["outputs"], ceil_div(batch.rows, constant("GEMM_ROWS"))
    written = 4 * batch.rows * outputs["out_width"]
    read = _rounded_bytes(call) + batch.rows * call.arguments["width"] + (written if outputs["add_to"] else 0)
    cycles = runs * sum(map(_units, outputs["segments"])) * marked_loop(call.kernel, "unit").cycles
    return Work(read, written, runs * call.grid[1], cycles)


def _rounded_bytes(call: Call) -> int:
    return int(call.arguments["weights"].size_bytes + call.arguments["weight_scales"].size_bytes)
