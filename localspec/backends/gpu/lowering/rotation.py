"""The input of matrices that have ParoQuant's rotations. Each gets rows of its own, all from one launch."""

from collections.abc import Sequence
from typing import Any

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import by_column_pairs
from localspec.backends.gpu.lowering.gemv import Fields, gemv_rows
from localspec.program.operands import Matrix, RMSNorm, Tensor
from localspec.program.rotation import GROUP


def is_rotated(segments: Sequence[Matrix]) -> bool:
    return any(each.rotation is not None for each in segments)


def segment_rows(segments: Sequence[Matrix], rows: int) -> int:
    """From one segment's input to the next, in whole blocks of a GEMV. It is 0 if they share one."""
    shared = all(each.rotation is segments[0].rotation for each in segments)
    return 0 if shared else ceil_div(rows, constant("GEMV_ROWS")) * constant("GEMV_ROWS")


def input_rows(segments: Sequence[Matrix], rows: int) -> int:
    """Of all the segments together."""
    return (len(segments) - 1) * segment_rows(segments, rows) + rows


def rotated_gemv_input(
    x: Tensor | Workspace,
    norm: RMSNorm | None,
    segments: Sequence[Matrix],
    rows: int,
    *,
    scattered: bool,
    **fields: Any,
) -> tuple[Call, Fields]:
    """The launch, in place of a prepare_gemv, and the rows that it writes."""
    converted = gemv_rows(segments[0].source.inputs, norm, input_rows(segments, rows), scattered=scattered)
    fields |= {"norm_weight": norm.weight if norm else None, "squares": converted["squares"]}
    return _call(x, segments, rows, for_gemv=converted | {"norm": None, "squares": None}, **fields), converted


def rotation_calls(
    x: Tensor, norm: RMSNorm | None, segments: Sequence[Matrix], rows: int
) -> tuple[list[Call], Workspace]:
    """For a GEMM, with the fp32 rows that they leave. Its conversion takes the norm's factor from those, so this cannot
    be left to it."""
    out = Workspace("rotated rows", 4 * input_rows(segments, rows) * x.width)
    if not norm:
        return [_call(x, segments, rows, out=out)], out
    normalized = Workspace("normalized rows", 4 * rows * x.width)
    op = {"x": x, "width": x.width, "norm": norm, "streams": 1, "scale": 1, "out": normalized}
    return [by_column_pairs("normalize", op, x.width, rows), _call(normalized, segments, rows, out=out)], out


def _call(x: Tensor | Workspace, segments: Sequence[Matrix], rows: int, **fields: Any) -> Call:
    width, stride = segments[0].source.inputs, segment_rows(segments, rows)
    rotations = [each.rotation for each in (segments if stride else segments[:1])]
    grid = width // GROUP, ceil_div(rows, constant("ROTATE_ROWS")), len(rotations)
    arguments = {"x": x, "width": width, "pairs_per_row": 1, "rotations": rotations, "segment_rows": stride}
    return Call("rotate_rows", grid, 32, arguments | fields)
