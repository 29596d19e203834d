"""The matmuls of prefill."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import Arithmetic
from localspec.backends.gpu.lowering.rotation import input_rows
from localspec.program.operands import PANEL_ROWS, TILE_ROWS, Matrix

_STAGE_BYTES = 128  # of a row, that a GEMM takes between two barriers


def _takes_int8(segments: Sequence[Matrix]) -> bool:
    """Rounding to 8 bits costs little beside what weights of 5 bits or fewer have lost. Finer ones are kept in f16."""
    return any(8 * matrix.source.row_bytes <= 6 * matrix.source.inputs for matrix in segments)


def gemm_calls(
    inputs: dict[str, Any], outputs: tuple[dict[str, Any], int], rows: int, arithmetic: Arithmetic, *, precise: bool
) -> Iterator[Call]:
    """`outputs` are the fields of a matmul_outputs, and the number of panels."""
    (fields, panels), width = outputs, inputs["width"]
    in_int8 = arithmetic.matmul == "gemm_int8" and not precise and _takes_int8(fields["segments"])
    row_bytes = ceil_div(width * (1 if in_int8 else 2), _STAGE_BYTES) * _STAGE_BYTES
    copies = fields["segment_count"] if fields["segment_rows"] else 1
    all_rows = input_rows(fields["segments"], rows)
    converted = {
        "fragments": Workspace("fragments", ceil_div(all_rows, TILE_ROWS) * TILE_ROWS * row_bytes),
        "row_scales": Workspace("row scales", 4 * all_rows),
    }
    grid, threads = (ceil_div(rows, constant("CONVERT_ROWS")), copies), constant("CONVERT_THREADS")
    yield Call("quantize_rows" if in_int8 else "convert_rows", grid, threads, converted | {"inputs": inputs})
    small = rows <= arithmetic.small_tile_rows
    waves = constant("SMALL_GEMM_WAVES" if small else "GEMM_WAVES")
    row_groups = ceil_div(rows, waves * constant("GEMM_WAVE_ROWS"))
    side_by_side = fields["segments"][:1] if fields["gated"] else fields["segments"]
    output_groups = sum(ceil_div(matrix.outputs, waves * TILE_ROWS) for matrix in side_by_side)
    arguments = {"width": width, "outputs": fields}
    if in_int8:
        slots = panels * (1 + fields["gated"])
        arguments["weights"] = Workspace("rounded weights", slots * PANEL_ROWS * row_bytes)
        arguments["weight_scales"] = Workspace("weight scales", 4 * slots * PANEL_ROWS)
        yield Call("quantize_weights", (slots,), 32 * constant("GEMM_WAVES"), arguments | {"slots": slots})
        arguments |= {"row_groups": row_groups, "output_groups": output_groups}
    kernel = ("gemm_int8" if in_int8 else "gemm_f16") + "_small" * small
    yield Call(kernel, (row_groups, output_groups), 32 * waves, converted | arguments)


def quantizing_ahead(calls: Iterable[Call]) -> list[Call]:
    """Each int8 GEMM rounds the next one's weights, so only the first has a launch for that."""
    kept: list[Call] = []
    last_gemm = None
    for call in calls:
        if call.kernel == "quantize_weights" and last_gemm is not None:
            gemm = kept[last_gemm]
            row_groups, output_groups = gemm.grid
            grid = row_groups + ceil_div(call.arguments["slots"], output_groups), output_groups
            kept[last_gemm] = replace(gemm, grid=grid, arguments=gemm.arguments | {"next": call.arguments})
            continue
        if call.kernel.startswith("gemm_int8"):
            last_gemm = len(kept)
        kept.append(call)
    return kept
