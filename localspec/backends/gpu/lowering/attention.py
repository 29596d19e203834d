"""RoPE, the KV cache write, attention and its indexer."""

from collections.abc import Iterable, Iterator

from gguf import GGMLQuantizationType

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import Arithmetic, calls_for
from localspec.backends.gpu.lowering.gemv import in_whole_units
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.operands import HEAD_PART, PAGE_TOKENS, KVLayer

_SELECTED_ROWS = 256  # in one launch, whose scores of every block are in the workspace
_SCORING_GROUPS = 64  # that share a tile's blocks


def _parts(cache: KVLayer) -> int:
    return ceil_div(cache.head_size, HEAD_PART)


def _prepare_heads(cache: KVLayer, heads: int, rows: int, **arguments: object) -> Call:
    return Call("prepare_heads" if _parts(cache) == 1 else "prepare_wide_heads", (heads, rows), 32, arguments)


@calls_for.register
def _rope_angles(op: ops.RopeAngles, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield Call("rope_angles", (rows,), 32, {"op": op})


@calls_for.register
def _write_kv(op: ops.WriteKv, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    if GGMLQuantizationType.F32 in (op.cache.key_type, op.cache.value_type):
        raise LocalspecError("A GPU's attention works in f16, so it has no f32 cache. Use f16, or --device cpu.")
    yield _prepare_heads(op.cache, op.cache.heads, rows, write_kv=op)


@calls_for.register
def _attend(op: ops.Attend, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    cache, threads = op.cache, 4 * constant("ATTEND_QUERIES")
    block = constant("ATTEND_QUERIES") // _parts(cache)
    capacity, queries = rows * op.heads // cache.heads, rows * op.heads
    splits = min(arithmetic.most_splits, ceil_div(arithmetic.attention_groups, cache.heads))
    if op.selection and arithmetic.matmul != "gemv":  # each row of a prefill has workgroups of its own already
        splits = 1
    arguments = {
        "op": op,
        "capacity": capacity,
        "splits": splits,
        "stripe": arithmetic.stripe,
        "queries": Workspace("queries", 2 * queries * ceil_div(cache.head_size, 64) * 64),
        "means": Workspace("attention means", 2 * queries * splits * cache.head_size),
        "weights": Workspace("attention weights", 8 * queries * splits),
    }
    yield _prepare_heads(cache, op.heads, rows, attend=arguments)
    # Each sequence starts a new block of queries, so each but the last may leave one part empty.
    blocks = ceil_div(capacity, block) + min(cache.slots, rows) - 1
    kernel = "attend" if _parts(cache) == 1 else "attend_wide"
    if op.selection:
        yield Call(
            "attend_sparse", (rows, cache.heads * splits, ceil_div(op.heads // cache.heads, block)), threads, arguments
        )
    elif rows > constant("GEMV_ROWS"):
        # Blocks that read the same chunks run together, so that all but the first find them in L2. With an odd number,
        # those that a short pass leaves empty do not always fall to the same shader engines.
        yield Call(kernel, (blocks | 1, cache.heads * splits), threads, arguments)
    else:
        kernel = "attend_streaming" if arithmetic.stream_kv_cache and kernel == "attend" else kernel
        yield Call(kernel, (1, cache.heads * splits, blocks), threads, arguments)
    yield Call("merge_splits", (op.heads, rows, _parts(cache)), 32, arguments, in_whole_units(op.out, cache.head_size))


@calls_for.register
def _write_index(op: ops.WriteIndex, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    yield Call("write_index", (rows,), 32, {"op": op})


@calls_for.register
def _select_blocks(op: ops.SelectBlocks, rows: int, arithmetic: Arithmetic) -> Iterator[Call]:
    blocks, threads = op.pages * PAGE_TOKENS // op.index.block_size, constant("SCORE_THREADS")
    scores = Workspace("blocks' scores", 4 * min(rows, _SELECTED_ROWS) * blocks)
    for first in range(0, rows, _SELECTED_ROWS):
        count, arguments = (
            min(rows - first, _SELECTED_ROWS),
            {"op": op, "first_row": first, "blocks": blocks, "scores": scores},
        )
        grid = min(_SCORING_GROUPS, ceil_div(blocks, threads)), ceil_div(count, constant("SCORE_ROWS"))
        yield Call("score_blocks", grid, threads, arguments)
        yield Call("select_blocks", (count,), constant("SELECT_THREADS"), arguments)


def joining_heads(calls: Iterable[Call]) -> list[Call]:
    """Where attention follows its KV cache write, one launch prepares the heads of both."""
    joined: list[Call] = []
    for call in calls:
        if joined and set(joined[-1].arguments) == {"write_kv"} and set(call.arguments) == {"attend"}:
            caching = joined.pop()
            grid = caching.grid[0] + call.grid[0], call.grid[1]
            call = Call(call.kernel, grid, call.threads, caching.arguments | call.arguments)
        joined.append(call)
    return joined
