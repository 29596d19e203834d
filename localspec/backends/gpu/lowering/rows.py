"""Embeddings, and the small ops on rows and on residual streams."""

from collections.abc import Iterator
from typing import Any

from localspec.backends.gpu.calls import Call, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import ROW_THREADS, Arithmetic, by_column_pairs, calls_for
from localspec.backends.gpu.lowering.gemv import in_whole_units
from localspec.program import ops
from localspec.program.operands import Table


def get_rows(table: Table, count: int, **fields: Any) -> Call:
    return Call("get_rows", (ceil_div(table.width, constant("GET_ROWS_VALUES")), count), 32, {"table": table} | fields)


@calls_for.register
def _embed(op: ops.Embed, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield get_rows(op.table, rows, tokens=op.tokens, context=op.context, filler=op.filler, out=op.out)


@calls_for.register
def _save_hidden(op: ops.SaveHidden, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield Call("save_hidden", (rows,), ROW_THREADS, {"op": op})


@calls_for.register
def _load_hidden(op: ops.LoadHidden, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield Call("load_hidden", (ceil_div(op.ring.width, ROW_THREADS), rows), ROW_THREADS, {"op": op})


@calls_for.register
def _concat(op: ops.Concat, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield Call("concat", (2, rows), ROW_THREADS, {"op": op})


@calls_for.register
def _convolve(op: ops.Convolve, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("convolve_rows", op, op.width, rows, converts=op.out)


@calls_for.register
def _normalize(op: ops.Normalize, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    size = op.width // op.streams
    yield by_column_pairs("normalize", op, size, rows, op.streams, converts=in_whole_units(op.out, size))


@calls_for.register
def _unary(op: ops.Unary, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("unary", op, op.out_width, rows, converts=None if op.last_row else op.out)


@calls_for.register
def _dilated_conv(op: ops.DilatedConv, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("dilated_conv", op, op.width, rows)


@calls_for.register
def _mix_streams(op: ops.MixStreams, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("mix_streams", op, op.out.width, rows, converts=op.out)


@calls_for.register
def _add_to_streams(op: ops.AddToStreams, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("add_to_streams", op, op.width, rows, op.streams)


@calls_for.register
def _gate_streams(op: ops.GateStreams, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("gate_streams", op, op.width, rows, op.streams)


@calls_for.register
def _layer_norm(op: ops.LayerNorm, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield Call("layer_norm", (rows,), 32, {"op": op})


@calls_for.register
def _pad_heads(op: ops.PadHeads, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("pad_heads", op, op.out.width, rows)


@calls_for.register
def _add_positions(op: ops.AddPositions, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("add_positions", op, op.width, rows)


@calls_for.register
def _embed_images(op: ops.EmbedImages, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield by_column_pairs("embed_images", op, op.width, rows)
