"""The matmuls of decoding and of experts, and the conversion of their rows to f16."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import Arithmetic
from localspec.program.operands import TILE_ROWS, RMSNorm, Tensor

Fields = dict[str, Any]

UNIT_COLUMNS = 64
_BUSY_WAVES = 512  # four on each SIMD, which keep several times the loads in flight that the memory's latency needs


def gemv_rows(width: int, norm: RMSNorm | None, rows: int, *, scattered: bool = False) -> Fields:
    """Rows that workgroups pick one by one lie apart, unless they all fit in one tile."""
    units, tile_rows = ceil_div(width, UNIT_COLUMNS), 1 if scattered and rows > TILE_ROWS else TILE_ROWS
    block_rows = constant("GEMV_ROWS")
    return {
        "fragments": Workspace("fragments", 2 * ceil_div(rows, tile_rows) * tile_rows * units * UNIT_COLUMNS),
        "exponents": Workspace("exponents", ceil_div(rows, block_rows) * block_rows * units),
        "squares": Workspace("squares", 4 * rows * units) if norm else None,
        "width": width,
        "tile_shift": tile_rows.bit_length() - 1,
        "norm": norm,
    }


def in_whole_units(out: Tensor, columns: int) -> Tensor | None:
    """The `converts` of a launch whose waves each make that many consecutive columns."""
    return None if columns % UNIT_COLUMNS else out


def prepare_call(x: Tensor, converted: Fields, rows: int, *, last_row: bool = False) -> Call:
    values = constant("PREPARE_GEMV_VALUES")
    arguments = {"x": x, "last_row": last_row, "for_gemv": converted}
    return Call("prepare_gemv", (ceil_div(converted["width"], values), rows), values // 4, arguments)


def gemv_call(inputs: Fields, outputs: tuple[Fields, int], rows: int, arithmetic: Arithmetic, **fields: Any) -> Call:
    """Of consecutive rows, which get the same bits from either kernel."""
    (output_fields, panels), last_row = outputs, fields.get("last_row", False)
    waves, single = _waves(inputs, output_fields, panels, arithmetic), rows <= TILE_ROWS or last_row
    kernel, block_rows = (arithmetic.gemv_kernel, TILE_ROWS) if single else ("gemv_64", constant("GEMV_ROWS"))
    arguments = {"inputs": inputs, "outputs": output_fields, "waves": waves} | fields
    whole = output_fields["gated"] or output_fields["segment_count"] == 1
    converts = output_fields["out"] if whole and not last_row else None
    return Call(kernel, (panels, ceil_div(rows, block_rows)), 32 * waves, arguments, converts)


def expert_call(
    inputs: Fields, outputs: tuple[Fields, int], used: int, tile_count: int, arithmetic: Arithmetic, **fields: Any
) -> Call:
    """Each row takes `used` experts."""
    output_fields, panels = outputs
    waves = _waves(inputs, output_fields, used * panels, arithmetic)
    arguments = {"inputs": inputs, "outputs": output_fields, "waves": waves} | fields
    return Call(arithmetic.gemv_kernel, (panels, tile_count), 32 * waves, arguments)


def _waves(inputs: Fields, outputs: Fields, panels: int, arithmetic: Arithmetic) -> int:
    """How many ways a workgroup splits its panel's columns. It fixes the order of the sums, so it follows the shape.

    A thin matrix needs many to keep the memory busy. A tall one takes few, so that all its panels run at once.
    """
    if arithmetic.gemv_waves:
        return arithmetic.gemv_waves
    waves, units = 4, ceil_div(inputs["width"], UNIT_COLUMNS) * (1 + outputs.get("gated", False))
    while waves < constant("GEMV_MOST_WAVES") and waves * panels < _BUSY_WAVES and units >= 4 * waves:
        waves *= 2
    return waves


def fusing_conversions(calls: Iterable[Call], read_once: Container[Tensor]) -> list[Call]:
    """Drops each prepare_gemv whose work an earlier one has done, or the launch that makes its input can do.

    A GEMV does not also write in fp32 what only the next one reads.
    """
    fused: list[Call] = []
    makers: dict[Tensor, int] = {}  # the index of each launch that could still convert its output
    converted: dict[tuple[Any, ...], Fields] = {}
    instead: dict[Workspace, Fields] = {}  # by the fragments that they replace
    for call in calls:
        if call.kernel == "prepare_gemv":
            x, last_row, rows = (call.arguments[name] for name in ("x", "last_row", "for_gemv"))
            earlier = converted.setdefault((x, last_row, rows["norm"], rows["tile_shift"], call.grid), rows)
            if earlier is not rows:
                instead[rows["fragments"]] = earlier
                continue
            if not last_row and (index := makers.pop(x, None)) is not None:
                arguments = fused[index].arguments | {"for_gemv": rows}
                if x in read_once and "outputs" in arguments:
                    arguments["outputs"] = arguments["outputs"] | {"out": None}
                fused[index] = replace(fused[index], arguments=arguments)
                continue
        elif call.kernel.startswith("gemv") and (shared := instead.get(call.arguments["inputs"]["fragments"])):
            call = replace(call, arguments=call.arguments | {"inputs": shared})
        if call.converts:
            makers[call.converts] = len(fused)
        fused.append(call)
    return fused
