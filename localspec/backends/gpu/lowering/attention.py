"""RoPE, the cache and attention."""

from collections.abc import Iterator

from gguf import GGMLQuantizationType

from localspec.backends.gpu.calls import Call, Workspace, ceil_div, constant
from localspec.backends.gpu.lowering.dispatch import calls_for
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.operands import VERIFY_ROWS

_ATTENTION_GROUPS = 64  # that splits aim for: two on each pair of compute units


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
