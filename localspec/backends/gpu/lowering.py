"""From ops to launches. Grids depend on the most rows of a pass, and on nothing that changes while generating."""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Any

from gguf import GGMLQuantizationType

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant, interface
from localspec.backends.gpu.packing import PANEL_ROWS
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.operands import VERIFY_ROWS, Matrix, Norm, Table, Tensor
from localspec.program.recorder import Program

# Up to here, reading the weights again for each 16 rows beats the wide kernel, which would leave most of the card idle.
NARROW_ROWS = 64
_ROW_THREADS = 256
_ATTENTION_GROUPS = 64  # that splits aim for: two on each pair of compute units
_EXCHANGE_GROUPS = 64  # few enough to be resident together, since each waits for the other card
_PACKET_BYTES = 16
_MOST_TOKENS = 1 << 24  # that a sampler's key can tell apart


def row_caps(program: Program) -> list[int]:
    """The row counts for which a program gets a list of launches. A pass takes the first that holds it."""
    has_experts = any(isinstance(op, ops.Experts) for op in program.ops)  # whose grids grow with the rows
    caps = (*((1, 4, 8) if has_experts else ()), VERIFY_ROWS, NARROW_ROWS)
    return [*(cap for cap in caps if cap < program.max_rows), program.max_rows]


def lower(program: Program, rows: int) -> list[Call]:
    return [call for op in program.ops for call in calls_for(op, rows)]


@singledispatch
def calls_for(op: ops.Op, rows: int) -> Iterator[Call]:
    raise TypeError(f"{type(op).__name__} has no GPU kernel")


# ---- Matmuls ----


def _inputs(x: Tensor | Workspace, matrix: Matrix, norm: Norm | None) -> dict[str, Any]:
    if (width := matrix.source.inputs) % 32:
        raise LocalspecError(
            f"The tensor {matrix.weight.name} has rows of {width}, and a GPU needs a multiple of 32. Use --device cpu."
        )
    return {"x": x, "width": width, "norm": norm, "norm_bound": max(float(abs(norm.weight).max()), 1e-9) if norm else 1}


def _outputs(
    segments: Sequence[Matrix], out: Tensor | Workspace, *, gated: bool = False, add_to: Tensor | None = None
) -> tuple[dict[str, Any], int]:
    """And the number of panels."""
    side_by_side = segments[:1] if gated else segments
    width = sum(matrix.outputs for matrix in side_by_side)
    fields = {"gated": gated, "segment_count": len(segments), "segments": segments, "add_to": add_to, "out": out}
    return fields | {"out_width": width}, sum(ceil_div(matrix.outputs, PANEL_ROWS) for matrix in side_by_side)


def _narrow(inputs: dict[str, Any], outputs: tuple[dict[str, Any], int], tile_count: int, **fields: Any) -> Call:
    arguments = {"inputs": inputs, "outputs": outputs[0], "pairs_per_input": 1} | fields
    return Call("multiply_narrow", (outputs[1], tile_count), 32 * constant("NARROW_WAVES"), arguments)


def _multiply(inputs: dict[str, Any], outputs: tuple[dict[str, Any], int], rows: int) -> Iterator[Call]:
    if rows <= NARROW_ROWS:
        yield _narrow(inputs, outputs, ceil_div(rows, VERIFY_ROWS))
        return
    runs, width, panels_a_group = ceil_div(rows, constant("WIDE_ROWS")), inputs["width"], constant("WIDE_PANELS")
    converted = {
        "fragments": Workspace("fragments", 2 * runs * constant("WIDE_ROWS") * ceil_div(width, 64) * 64),
        "row_scales": Workspace("row scales", 4 * rows),
    }
    yield Call("convert_rows", (rows,), _ROW_THREADS, converted | {"inputs": inputs})
    grid = runs, ceil_div(outputs[1], panels_a_group)
    yield Call("multiply_wide", grid, 32 * panels_a_group, converted | {"width": width, "outputs": outputs[0]})


@calls_for.register
def _project(op: ops.Project, rows: int) -> Iterator[Call]:
    inputs, outputs = _inputs(op.x, op.segments[0], op.norm), _outputs(op.segments, op.out, add_to=op.add_to)
    yield from [_narrow(inputs, outputs, 1, last_row=True)] if op.last_row else _multiply(inputs, outputs, rows)


@calls_for.register
def _swiglu(op: ops.Swiglu, rows: int) -> Iterator[Call]:
    yield from _multiply(_inputs(op.x, op.gate, op.norm), _outputs((op.gate, op.up), op.out, gated=True), rows)


@calls_for.register
def _experts(op: ops.Experts, rows: int) -> Iterator[Call]:
    pairs = rows * op.used
    tile_count = min(pairs, op.experts * ceil_div(rows, VERIFY_ROWS), op.experts + pairs // VERIFY_ROWS)
    tiles = Workspace("expert tiles", tile_count * interface().sizeof("expert_tile"))
    weights, chosen = Workspace("expert weights", 4 * pairs), Workspace("chosen experts", 4 * pairs)
    hidden = Workspace("experts' hidden rows", 4 * pairs * op.gate.outputs)
    results = Workspace("experts' results", 4 * pairs * op.width)
    routing = {name: getattr(op, name) for name in ("routes", "route_width", "experts", "used")}
    routing |= {"chosen": chosen, "weights": weights, "tiles": tiles, "tile_count": tile_count}
    yield Call("route", (1,), constant("MAX_EXPERTS"), routing)
    gated = _outputs((op.gate, op.up), hidden, gated=True)
    yield _narrow(_inputs(op.x, op.gate, op.norm), gated, tile_count, tiles=tiles, pairs_per_input=op.used)
    yield _narrow(_inputs(hidden, op.down, None), _outputs((op.down,), results), tile_count, tiles=tiles)
    grid = ceil_div(op.width, _ROW_THREADS), rows
    yield Call("combine_experts", grid, _ROW_THREADS, {"op": op, "weights": weights, "results": results})


# ---- Attention and DeltaNet ----


@calls_for.register
def _rope_angles(op: ops.RopeAngles, rows: int) -> Iterator[Call]:
    yield Call("rope_angles", (rows,), 32, {"op": op})


@calls_for.register
def _remember(op: ops.Remember, rows: int) -> Iterator[Call]:
    if GGMLQuantizationType.F32 in (op.cache.key_type, op.cache.value_type):
        raise LocalspecError("A GPU's attention works in f16, so it has no f32 cache. Use f16, or --device cpu.")
    yield Call("remember", (op.cache.heads, rows), 32, {"op": op})


@calls_for.register
def _attend(op: ops.Attend, rows: int) -> Iterator[Call]:
    cache, waves = op.cache, constant("ATTEND_WAVES")
    capacity, queries = rows * op.heads // cache.heads, rows * op.heads
    runs = ceil_div(capacity, 16 * waves // ceil_div(cache.head_size, constant("WAVE_DIMENSIONS")))
    # Up to 16 rows the splits must not depend on the rows, as they fix the order of the sums.
    splits = min(32, ceil_div(_ATTENTION_GROUPS, cache.heads * (runs if rows > VERIFY_ROWS else 1)))
    arguments = {
        "op": op,
        "capacity": capacity,
        "splits": splits,
        "queries": Workspace("queries", 2 * queries * ceil_div(cache.head_size, 64) * 64),
        "sums": Workspace("attention sums", 4 * queries * splits * cache.head_size),
        "weights": Workspace("attention weights", 8 * queries * splits),
    }
    yield Call("prepare_queries", (op.heads, rows), 32, arguments)
    yield Call("attend", (splits, cache.heads, runs), 32 * waves, arguments)
    yield Call("merge_splits", (op.heads, rows), 32, arguments)


@calls_for.register
def _delta_rule(op: ops.DeltaRule, rows: int) -> Iterator[Call]:
    grid, threads = (op.recurrence.value_heads,), 4 * op.recurrence.size
    yield Call("delta_rule", grid, threads, {"op": op, "records": rows <= VERIFY_ROWS})
    if rows > VERIFY_ROWS:
        yield Call("record_inputs", grid, threads, {"op": op})


@calls_for.register
def _settle(op: ops.Settle, _: int) -> Iterator[Call]:
    yield Call(
        "delta_rule", (op.recurrence.value_heads,), 4 * op.recurrence.size, {"op": {"recurrence": op.recurrence}}
    )


# ---- Rows ----


def _look_up(table: Table, count: int, **fields: Any) -> Call:
    return Call("look_up", (ceil_div(table.width, constant("LOOK_UP_VALUES")), count), 32, {"table": table} | fields)


@calls_for.register
def _embed(op: ops.Embed, rows: int) -> Iterator[Call]:
    yield _look_up(op.table, rows, tokens=op.tokens, filler=op.filler, out=op.out)


@calls_for.register
def _export(op: ops.Export, rows: int) -> Iterator[Call]:
    yield Call("export_rows", (rows,), _ROW_THREADS, {"op": op})


@calls_for.register
def _recall(op: ops.Recall, rows: int) -> Iterator[Call]:
    yield Call("recall_rows", (ceil_div(op.ring.width, _ROW_THREADS), rows), _ROW_THREADS, {"op": op})


@calls_for.register
def _join(op: ops.Join, rows: int) -> Iterator[Call]:
    yield Call("join_rows", (2, rows), _ROW_THREADS, {"op": op})


@calls_for.register
def _convolve(op: ops.Convolve, rows: int) -> Iterator[Call]:
    yield Call("convolve_rows", (ceil_div(op.width, _ROW_THREADS), rows), _ROW_THREADS, {"op": op})


@calls_for.register
def _exchange(op: ops.Exchange, rows: int) -> Iterator[Call]:
    """The link between the cards adds the mailboxes."""
    groups = min(_EXCHANGE_GROUPS, ceil_div(exchange_bytes(op, rows) // _PACKET_BYTES, _ROW_THREADS))
    yield Call("exchange", (groups,), _ROW_THREADS, {"op": op})


def exchange_bytes(op: ops.Exchange, rows: int) -> int:
    """The most that goes either way. A packet has three values and their check."""
    return ceil_div((1 if op.last_row else rows) * max(op.width, op.peer_width), 3) * _PACKET_BYTES


# ---- Sampling ----


def _chain_memory(vocabulary: int, groups: int) -> dict[str, Any]:
    if vocabulary > _MOST_TOKENS:
        raise LocalspecError(f"A GPU samples from at most {_MOST_TOKENS:,} tokens. Use --device cpu.")
    sizes = {"keys": 8, "logits": 4, "counts": 4}
    memory = {name: Workspace(f"sampler {name}", size * groups * vocabulary) for name, size in sizes.items()}
    return memory | {"threads": 1024 if vocabulary > 8192 else 256}


@calls_for.register
def _propose(op: ops.Propose, rows: int) -> Iterator[Call]:
    memory = _chain_memory(op.sampler.vocabulary, rows if op.selector else 1)
    arguments: dict[str, Any] = {"op": op, "memory": memory}
    if selector := op.selector:
        count, tables = rows * selector.candidates, ("predecessors", "successors")
        listed = {name: Workspace(name, 4 * count * selector.successors.width) for name in tables}
        listed |= {"tokens": Workspace("candidates", 4 * count), "scores": Workspace("scores", 4 * op.width)}
        arguments["candidates"] = listed
        yield Call("list_candidates", (rows,), memory["threads"], arguments)
        for name in tables:
            table, tokens = getattr(selector, name), listed["tokens"]
            yield _look_up(table, count, tokens=tokens, per_row=selector.candidates, filler=-1, out=listed[name])
    yield Call("propose", (1,), memory["threads"], arguments)


@calls_for.register
def _verify(op: ops.Verify, rows: int) -> Iterator[Call]:
    memory = _chain_memory(op.sampler.vocabulary, rows)
    arguments = {"op": op, "memory": memory, "faults": Workspace("faults", 4 * rows)}
    yield Call("verify_rows", (rows,), memory["threads"], arguments)
    yield Call("accept_drafts", (1,), 32, arguments)
