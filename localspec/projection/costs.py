"""The least that one launch can cost on an R9700.

Each byte counts once, however many waves read it. Cycles are those of the marked loops alone: what a kernel does before
and after them, and every wait, is left to the fixed price of a launch.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from localspec.backends.gpu import modules, packing
from localspec.backends.gpu.calls import Call, ceil_div, constant
from localspec.backends.gpu.code_object import KernelInfo, read_kernels
from localspec.program.operands import VERIFY_ROWS, Cache, Matrix, row_bytes
from localspec.program.round_state import Span
from localspec.projection.machine_code import marked_cycles, marked_loop

BYTES_A_SECOND, CYCLES_A_SECOND, LAUNCH_SECONDS = 620e9, 2.5e9, 4.5e-6
SIMDS = 128
UNIT_COLUMNS = 64  # of a panel, that one turn of a matmul's loop takes

# A workgroup lives on one pair of compute units.
_PAIR_SIMDS, _PAIR_LDS_BYTES = 4, 128 << 10
_PAIRS = SIMDS // _PAIR_SIMDS
_SIMD_WAVES, _SIMD_REGISTERS, _REGISTER_STEP = 16, 1536, 24
_LOGITS_A_TURN = 8  # for each thread


@dataclass(frozen=True)
class Cost:
    read_bytes: int
    written_bytes: int
    cycles: float  # that the busiest SIMD spends issuing
    waves: float  # that a SIMD holds at once, on average

    @property
    def seconds(self) -> float:
        moving = (self.read_bytes + self.written_bytes) / BYTES_A_SECOND
        return LAUNCH_SECONDS + max(moving, self.cycles / CYCLES_A_SECOND)


@dataclass(frozen=True)
class Work:
    read_bytes: int
    written_bytes: int
    groups: int  # that find something to do
    cycles: float = 0  # of all their waves together


Arguments = dict[str, Any]
Measure = Callable[[Call, Span], Work]

_MEASURES: dict[str, Measure] = {}


def cost_of(call: Call, span: Span) -> Cost:
    work = _MEASURES[call.kernel](call, span)
    waves = call.threads // 32
    busiest_pair = work.cycles / work.groups * ceil_div(work.groups, _PAIRS)
    resident = min(work.groups, _PAIRS * groups_a_pair(call.kernel, waves)) * waves
    return Cost(work.read_bytes, work.written_bytes, busiest_pair / min(waves, _PAIR_SIMDS), resident / SIMDS)


def groups_a_pair(kernel: str, waves: int) -> int:
    """That fit in the registers and the LDS of a pair of compute units."""
    info = _kernels()[kernel]
    a_simd = min(_SIMD_WAVES, _SIMD_REGISTERS // (ceil_div(info.vgprs, _REGISTER_STEP) * _REGISTER_STEP))
    return min(a_simd * _PAIR_SIMDS // waves, _PAIR_LDS_BYTES // max(1, info.lds_bytes))


def measures(*kernels: str) -> Callable[[Measure], Measure]:
    def register(measure: Measure) -> Measure:
        _MEASURES.update(dict.fromkeys(kernels, measure))
        return measure

    return register


@cache
def _kernels() -> dict[str, KernelInfo]:
    return read_kernels(modules.code_object_path(modules.ARCHITECTURES[0], safe=False))


# ---- Matmuls ----


def _unit_cycles(kernel: str, segments: Iterable[Matrix]) -> int:
    """For every unit of every panel, once."""
    return sum(
        ceil_div(matrix.outputs, packing.PANEL_ROWS)
        * ceil_div(matrix.source.inputs, UNIT_COLUMNS)
        * marked_loop(kernel, "unit", packing.layout_of(matrix.type)).cycles
        for matrix in segments
    )


def _multiply(call: Call, rows: int, input_bytes: int, repeats: int, groups: int) -> Work:
    outputs: Arguments = call.arguments["outputs"]
    segments, written = outputs["segments"], 4 * rows * outputs["out_width"]
    read = sum(packing.packed_bytes(matrix.source) for matrix in segments) + input_bytes
    read += written if outputs["add_to"] else 0
    return Work(read, written, repeats * groups, repeats * _unit_cycles(call.kernel, segments))


@measures("multiply_narrow")
def _multiply_narrow(call: Call, span: Span) -> Work:
    if "tiles" in call.arguments:
        raise ValueError("what experts cost depends on the routes")
    inputs, rows = call.arguments["inputs"], 1 if call.arguments.get("last_row") else span.rows
    input_bytes = 4 * inputs["width"] * (rows + bool(inputs["norm"]))
    return _multiply(call, rows, input_bytes, ceil_div(rows, VERIFY_ROWS), call.grid[0])


@measures("multiply_wide")
def _multiply_wide(call: Call, span: Span) -> Work:
    input_bytes = 2 * span.rows * call.arguments["width"]
    return _multiply(call, span.rows, input_bytes, ceil_div(span.rows, constant("WIDE_ROWS")), call.grid[1])


@measures("convert_rows")
def _convert_rows(call: Call, span: Span) -> Work:
    values = span.rows * call.arguments["inputs"]["width"]
    return Work(4 * values, 2 * values, span.rows)


# ---- Attention and DeltaNet ----


def _position_bytes(cache: Cache) -> int:
    return cache.heads * sum(row_bytes(kind, cache.head_size) for kind in (cache.key_type, cache.value_type))


def _query_values(call: Call, span: Span) -> int:
    op = call.arguments["op"]
    return int(span.rows * op.heads * op.cache.head_size)


@measures("rope_angles")
def _rope_angles(call: Call, span: Span) -> Work:
    return Work(0, 8 * span.rows * call.arguments["op"].pairs, span.rows)


@measures("remember")
def _remember(call: Call, span: Span) -> Work:
    cache = call.arguments["op"].cache
    heads = span.rows * cache.heads
    return Work(8 * heads * cache.head_size, span.rows * _position_bytes(cache), heads)


@measures("prepare_queries")
def _prepare_queries(call: Call, span: Span) -> Work:
    values = _query_values(call, span)
    return Work(4 * values, 2 * values, span.rows * call.grid[0])


@measures("attend")
def _attend(call: Call, span: Span) -> Work:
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
    values = _query_values(call, span)
    return Work((end - first_seen(0)) * _position_bytes(cache) + 2 * values, 4 * values * splits, groups, total)


@measures("merge_splits")
def _merge_splits(call: Call, span: Span) -> Work:
    values, gated = _query_values(call, span), call.arguments["op"].gated
    return Work(4 * values * (call.arguments["splits"] + gated), 4 * values, span.rows * call.grid[0])


@measures("delta_rule")
def _delta_rule(call: Call, span: Span) -> Work:
    op = call.arguments["op"]
    layer, waves = op.recurrence, call.threads // 32
    advance = marked_loop("delta_rule", "prepare").cycles + waves * marked_cycles("delta_rule", "update")
    output = marked_loop("delta_rule", "gate").cycles + waves * marked_cycles("delta_rule", "output")
    cycles = layer.value_heads * ((span.replayed + span.rows) * advance + span.rows * output)
    history = 4 * layer.records.width * (span.replayed + layer.taps - 1)
    read = layer.state.size_bytes + layer.convolution.nbytes + history + 4 * span.rows * op.width
    recorded = _record_inputs(call, span).written_bytes if call.arguments["records"] else 0
    return Work(read, layer.state.size_bytes + 4 * span.rows * op.out.width + recorded, layer.value_heads, cycles)


@measures("record_inputs")
def _record_inputs(call: Call, span: Span) -> Work:
    layer = call.arguments["op"].recurrence
    size = 4 * layer.records.width * min(span.rows, span.pending + layer.taps - 1)
    return Work(size, size, layer.value_heads)


# ---- Rows ----


@measures("look_up")
def _look_up(call: Call, span: Span) -> Work:
    table, count = call.arguments["table"], span.rows * call.arguments.get("per_row", 1)
    return Work(count * row_bytes(table.type, table.width), 4 * count * table.width, count * call.grid[0])


@measures("export_rows")
def _export_rows(call: Call, span: Span) -> Work:
    size = 4 * span.rows * call.arguments["op"].width
    return Work(size, size, span.rows)


@measures("recall_rows", "join_rows", "convolve_rows")
def _move_rows(call: Call, span: Span) -> Work:
    size = 4 * span.rows * call.arguments["op"].out.width
    return Work(size, size, span.rows * call.grid[0])


# ---- Sampling, with top-k and rejection, and with no penalty, bias or mask ----


def _sweeps(call: Call, *names: str) -> int:
    """The cycles of these loops over one row of logits."""
    turns = ceil_div(call.arguments["op"].sampler.vocabulary, _LOGITS_A_TURN * call.threads)
    return turns * call.threads // 32 * sum(marked_loop(call.kernel, name).cycles for name in names)


def _logit_bytes(call: Call) -> int:
    return int(4 * call.arguments["op"].sampler.vocabulary)


@measures("list_candidates")
def _list_candidates(call: Call, span: Span) -> Work:
    drafts = span.rows - 1
    return Work(drafts * _logit_bytes(call), 0, max(1, drafts), drafts * _sweeps(call, "best", "list"))


@measures("propose")
def _propose(call: Call, span: Span) -> Work:
    drafts = span.rows - 1 if call.arguments["op"].block else 1
    size = drafts * _logit_bytes(call)
    return Work(size, size, 1, drafts * _sweeps(call, "best", "list"))


@measures("verify_rows")
def _verify_rows(call: Call, span: Span) -> Work:
    return Work(
        span.rows * _logit_bytes(call), 0, span.rows, span.rows * _sweeps(call, "peak", "total", "best", "list")
    )


@measures("accept_drafts")
def _accept_drafts(_: Call, span: Span) -> Work:
    return Work(12 * span.rows, 8, 1)
