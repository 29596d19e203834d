"""The work of the attention kernels."""

from localspec.backends.gpu.calls import Call, ceil_div, constant
from localspec.cost_model.costs.model import Work, measures
from localspec.cost_model.machine_code import marked_cycles
from localspec.program.batch import Batch, Span
from localspec.program.operands import KVLayer, row_bytes


def _position_bytes(cache: KVLayer) -> int:
    return cache.heads * sum(row_bytes(kind, cache.head_size) for kind in (cache.key_type, cache.value_type))


def _query_values(call: Call, rows: int) -> int:
    op = call.arguments["op"]
    return int(rows * op.heads * op.cache.head_size)


@measures("rope_angles")
def _rope_angles(call: Call, batch: Batch) -> Work:
    return Work(0, 8 * batch.rows * call.arguments["op"].pairs, batch.rows)


@measures("prepare_heads")
def _prepare_heads(call: Call, batch: Batch) -> Work:
    read = written = 0
    if write_kv := call.arguments.get("write_kv"):
        read, written = 8 * write_kv.cache.heads * write_kv.cache.head_size, _position_bytes(write_kv.cache)
    if attend := call.arguments.get("attend"):
        read, written = read + 4 * attend["op"].out.width, written + 2 * attend["op"].out.width
    return Work(batch.rows * read, batch.rows * written, batch.rows * call.grid[0])


@measures("attend")
def _attend(call: Call, batch: Batch) -> Work:
    return Work.of_all(_attend_to(call, span) for span in batch.spans)


def _attend_to(call: Call, span: Span) -> Work:
    op, splits, tokens = call.arguments["op"], call.arguments["splits"], constant("CHUNK_TOKENS")
    cache, group, end = op.cache, op.heads // op.cache.heads, span.position + span.rows
    parts, slices = ceil_div(cache.head_size, constant("WAVE_DIMENSIONS")), ceil_div(cache.head_size, 32)

    def cycles(name: str, number: int = 0) -> int:
        return marked_cycles("attend", name, number)

    def first_seen(query: int) -> int:
        return max(0, span.position + query // group + 1 - op.window) if op.window else 0

    staging = slices * sum(
        cycles("expand", kind) + cycles(name, kind)
        for name, kind in (("keys", cache.key_type), ("values", cache.value_type))
    )
    gathered = min(1, cache.head_size / constant("WAVE_DIMENSIONS"))
    a_wave = (
        cycles("score") * cache.head_size / constant("MAX_HEAD_SIZE") + cycles("weigh") + cycles("gather") * gathered
    )
    total, groups, a_run = 0.0, 0, 16 * constant("ATTEND_WAVES") // parts
    for first in range(0, span.rows * group, a_run):
        queries = min(a_run, span.rows * group - first)
        last_seen = span.position + (first + queries - 1) // group + 1 if op.causal else end
        chunks = ceil_div(last_seen, tokens) - first_seen(first) // tokens
        total += cache.heads * chunks * (staging + ceil_div(queries, 16) * parts * a_wave)
        groups += cache.heads * min(splits, chunks)
    values = _query_values(call, span.rows)
    return Work((end - first_seen(0)) * _position_bytes(cache) + 2 * values, 2 * values * splits, groups, total)


@measures("merge_splits")
def _merge_splits(call: Call, batch: Batch) -> Work:
    values, gated = _query_values(call, batch.rows), call.arguments["op"].gated
    return Work(values * (2 * call.arguments["splits"] + 4 * gated), 4 * values, batch.rows * call.grid[0])
