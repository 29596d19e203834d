"""Embeddings and the drafters' small ops."""

from collections.abc import Iterator
from typing import Any

from localspec.backends.gpu.calls import Call, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import ROW_THREADS, calls_for
from localspec.backends.gpu.variants import Variants
from localspec.program import ops
from localspec.program.operands import Table


def look_up(table: Table, count: int, **fields: Any) -> Call:
    return Call("look_up", (ceil_div(table.width, constant("LOOK_UP_VALUES")), count), 32, {"table": table} | fields)


@calls_for.register
def _embed(op: ops.Embed, rows: int, variants: Variants) -> Iterator[Call]:
    yield look_up(op.table, rows, tokens=op.tokens, filler=op.filler, out=op.out)


@calls_for.register
def _export(op: ops.Export, rows: int, variants: Variants) -> Iterator[Call]:
    yield Call("export_rows", (rows,), ROW_THREADS, {"op": op})


@calls_for.register
def _recall(op: ops.Recall, rows: int, variants: Variants) -> Iterator[Call]:
    yield Call("recall_rows", (ceil_div(op.ring.width, ROW_THREADS), rows), ROW_THREADS, {"op": op})


@calls_for.register
def _join(op: ops.Join, rows: int, variants: Variants) -> Iterator[Call]:
    yield Call("join_rows", (2, rows), ROW_THREADS, {"op": op})


@calls_for.register
def _convolve(op: ops.Convolve, rows: int, variants: Variants) -> Iterator[Call]:
    yield Call("convolve_rows", (ceil_div(op.width, ROW_THREADS), rows), ROW_THREADS, {"op": op})
