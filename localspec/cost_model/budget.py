"""The budget report: bounds on the 27B's speed on one R9700, and the targets that its kernels are held to."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gguf import GGMLQuantizationType

from localspec.backends.gpu import packing
from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.lowering import lower, row_caps
from localspec.backends.gpu.variants import Variants
from localspec.cost_model.costs import Cost, cost_of
from localspec.cost_model.costs.matmuls import UNIT_COLUMNS, unit_loop
from localspec.cost_model.costs.model import BYTES_A_SECOND, CYCLES_A_SECOND, SIMDS
from localspec.cost_model.machine_code import marked_loop
from localspec.cost_model.synthetic_models import Programs, record_programs
from localspec.gguf.random_blocks import WEIGHT_TYPES
from localspec.program.batch import Batch, Span
from localspec.program.planner import weight_bytes_read
from localspec.program.recorder import Program

VERSION = 1
MODELS, CACHE_TYPES, CONTEXTS = ("UD-Q4_K_XL", "UD-Q4_K_M", "MXFP4"), ("f16", "q8_0"), (1 << 10, 128 << 10)
DRAFTINGS = (("none", 0), ("dflash2", 7), ("mtp", 3), ("mtp", 7))
VERIFIED_ROWS, PREFILL_TOKENS = 8, 2048
REQUESTS, TARGET_REQUESTS, MOST_SLOWDOWN = (1, 2, 4, 8), 4, 1.3
MOST_LAUNCHES, MOST_BYTES_SHARE, MOST_CYCLES_SHARE, LEAST_WAVES = 420, 1.05, 0.7, 4
MOST_ROUND_MS = {"UD-Q4_K_XL": 33, "UD-Q4_K_M": 33, "MXFP4": 29}  # with DFlash2, at the shorter context
MOST_ADDED_MS, LEAST_PREFILL_PER_SECOND = 9, 3500
LARGE_BYTES = 10_000_000  # that a large launch reads

_PARTS = {
    "matmul": (
        *("gemv", "gemv_64", "prepare_gemv_64"),
        *("gemm_f16", "convert_rows", "gemm_int8", "quantize_rows", "quantize_weights"),
    ),
    "attention": ("rope_angles", "prepare_heads", "attend", "merge_splits"),
    "deltanet": ("delta_rule", "record_inputs"),
    "sampler": ("verify_rows", "accept_drafts"),
}

Priced = list[tuple[Call, Cost]]


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    limit: float
    at_most: bool
    met: bool


@dataclass(frozen=True)
class InnerLoop:
    """One iteration of the GEMV's loop, which takes 64 by 64 weights."""

    types: list[str]
    packed_bytes: float
    byte_cycles: float  # that those take to reach one SIMD
    cycles: int
    rare_cycles: int  # more, in an iteration that has to rescale a row
    share: float
    prefill_cycles: int  # for 64 rows
    batch_cycles: dict[int, int]  # of the GEMV, by its rows


@dataclass(frozen=True)
class Round:
    context: int
    cache_type: str
    drafter: str
    drafts: int
    least_ms: float
    parts_ms: dict[str, float]


@dataclass(frozen=True)
class BatchRound:
    """A round of several requests, each with that many drafts, at the shorter context and with an f16 cache."""

    requests: int
    drafter: str
    drafts: int
    least_ms: float
    slowdown: float  # against the round of one request on a single slot
    parts_ms: dict[str, float]


@dataclass(frozen=True)
class KernelWaves:
    """Over every pass of the report."""

    kernel: str
    most_read_bytes: int
    waves: float  # a SIMD: the fewest among its large launches, or if it has none, of its largest
    large: bool


@dataclass(frozen=True)
class ModelBudget:
    name: str
    launches: int  # this and the next two are of a verify pass at the shorter context
    read_bytes: int
    weight_bytes: int
    kernels: list[KernelWaves]
    rounds: list[Round]
    batches: list[BatchRound]
    most_prefill_per_second: float
    prefill_parts_ms: dict[str, float]
    most_int8_prefill_per_second: float  # with LOCALSPEC_PREFILL=int8


@dataclass(frozen=True)
class Budget:
    version: int
    targets: list[Target]
    inner_loops: list[InnerLoop]
    models: list[ModelBudget]


def one_card_budget() -> Budget:
    with tempfile.TemporaryDirectory() as folder:
        models = [_model_budget(Path(folder), name) for name in MODELS]
    loops = inner_loops()
    targets = [target for model in models for target in _targets(model)]
    busiest = max(loop.share for loop in loops)
    targets.append(at_most("The busiest inner loop's cycles over those of its bytes", busiest, MOST_CYCLES_SHARE))
    return Budget(VERSION, targets, loops, models)


def at_most(name: str, value: float, limit: float) -> Target:
    return Target(name, value, limit, at_most=True, met=value <= limit)


def at_least(name: str, value: float, limit: float) -> Target:
    return Target(name, value, limit, at_most=False, met=value >= limit)


def inner_loops() -> list[InnerLoop]:
    types_of: dict[GGMLQuantizationType, list[str]] = defaultdict(list)
    for kind in WEIGHT_TYPES:
        types_of[packing.layout_of(kind)].append(kind.name)
    loops = []
    for layout, types in types_of.items():
        size = packing.panel_bytes(layout, 4 * UNIT_COLUMNS) / 4
        byte_cycles = size / (BYTES_A_SECOND / SIMDS) * CYCLES_A_SECOND
        gemv, gemm = (marked_loop(kernel, "unit", layout) for kernel in ("gemv", "gemm_f16"))
        share = gemv.cycles / byte_cycles
        batch = {rows: unit_loop("gemv_64", layout, rows).cycles for rows in (32, 48, 64)}
        loops.append(InnerLoop(types, size, byte_cycles, gemv.cycles, gemv.rare_cycles, share, gemm.cycles, batch))
    return loops


def launches(program: Program, *spans: Span, int8: bool = False) -> list[Call]:
    """Those that an untuned card replays for this pass."""
    return _lowered(program, next(rows for rows in row_caps(program) if rows >= Batch(*spans).rows), int8)


def price(program: Program, *spans: Span, int8: bool = False) -> Priced:
    return [(call, cost_of(call, *spans)) for call in launches(program, *spans, int8=int8)]


def verifying(position: int, rows: int) -> Span:
    """After a round that kept one token."""
    return Span(position, rows, replayed=1, pending=rows)


def drafting(programs: Programs, drafter: str, drafts: int, position: int) -> list[tuple[Program, Span]]:
    if not drafts:
        return []
    read, step = programs.mtp if drafter == "mtp" else programs.dflash
    steps = [Span(position + i, 1) for i in range(drafts)] if drafter == "mtp" else [Span(position, drafts + 1)]
    return [(read, Span(position - 1, 1)), *((step, span) for span in steps)]


def price_round(
    programs: Programs, drafter: str, drafts: int, context: int, requests: int = 1
) -> tuple[Priced, Priced]:
    """The drafting and the verify pass, of requests that are all alike."""
    drafted = [price(program, *[span] * requests) for program, span in drafting(programs, drafter, drafts, context)]
    verified = price(programs.verify, *[verifying(context, drafts + 1)] * requests)
    return [each for priced in drafted for each in priced], verified


@lru_cache(maxsize=8)
def _lowered(program: Program, rows: int, int8: bool) -> list[Call]:
    return lower(program, rows, Variants(int8_prefill=int8))


def _model_budget(folder: Path, name: str) -> ModelBudget:
    recorded = {kind: record_programs(folder, name, kind, max(CONTEXTS) + 256) for kind in CACHE_TYPES}
    rounds, every = [], []
    for cache_type, programs in recorded.items():
        for context in CONTEXTS:
            for drafter, drafts in DRAFTINGS:
                drafted, verified = price_round(programs, drafter, drafts, context)
                parts = _parts_ms(verified) | {"drafter": _milliseconds(drafted)}
                rounds.append(Round(context, cache_type, drafter, drafts, sum(parts.values()), parts))
                every += drafted + verified

    programs = recorded[CACHE_TYPES[0]]
    rows = programs.prefill.max_rows
    spans = [Span(at, rows) for at in range(0, PREFILL_TOKENS, rows)]
    prefill, in_int8 = (
        [each for span in spans for each in price(programs.prefill, span, int8=int8)] for int8 in (False, True)
    )
    verify = price(programs.verify, verifying(CONTEXTS[0], VERIFIED_ROWS))
    return ModelBudget(
        name=name,
        launches=len(verify),
        read_bytes=sum(cost.read_bytes for _, cost in verify),
        weight_bytes=weight_bytes_read(programs.verify),
        kernels=_kernel_waves(every + prefill + in_int8),
        rounds=rounds,
        batches=list(_batches(folder, name, rounds)),
        most_prefill_per_second=1000 * PREFILL_TOKENS / _milliseconds(prefill),
        prefill_parts_ms=_parts_ms(prefill),
        most_int8_prefill_per_second=1000 * PREFILL_TOKENS / _milliseconds(in_int8),
    )


def _batches(folder: Path, name: str, rounds: Sequence[Round]) -> Iterator[BatchRound]:
    """On a server with a slot for each of the most requests."""
    context, cache_type = CONTEXTS[0], CACHE_TYPES[0]
    programs = record_programs(folder, name, cache_type, max(CONTEXTS) + 256, parallel=max(REQUESTS))
    for alone in (each for each in rounds if (each.context, each.cache_type) == (context, cache_type)):
        for requests in REQUESTS:
            drafter, drafts = alone.drafter, alone.drafts
            drafted, verified = price_round(programs, drafter, drafts, context, requests)
            parts = _parts_ms(verified) | {"drafter": _milliseconds(drafted)}
            total = sum(parts.values())
            yield BatchRound(requests, drafter, drafts, total, total / alone.least_ms, parts)


def _targets(model: ModelBudget) -> Iterable[Target]:
    of_a_pass = f"{model.name}, a verify pass of {VERIFIED_ROWS} rows"
    yield at_most(f"{of_a_pass}: launches", model.launches, MOST_LAUNCHES)
    yield at_most(f"{of_a_pass}: bytes read over its weights'", model.read_bytes / model.weight_bytes, MOST_BYTES_SHARE)
    fewest = min(kernel.waves for kernel in model.kernels if kernel.large)
    yield at_least(f"{model.name}, the thinnest large launch: waves a SIMD", fewest, LEAST_WAVES)
    drafted = {(each.context, each.cache_type): each.least_ms for each in model.rounds if each.drafter == "dflash2"}
    short, long = drafted[CONTEXTS[0], "f16"], drafted[CONTEXTS[1], "q8_0"]
    yield at_most(f"{model.name}, a round with DFlash2 at 1k: ms", short, MOST_ROUND_MS[model.name])
    yield at_most(f"{model.name}, that round at 128k with a q8_0 cache: more ms", long - short, MOST_ADDED_MS)
    [batch] = (each for each in model.batches if (each.drafter, each.requests) == ("dflash2", TARGET_REQUESTS))
    yield at_most(
        f"{model.name}, that round at 1k for {batch.requests} requests, over one's", batch.slowdown, MOST_SLOWDOWN
    )
    yield at_least(f"{model.name}, prefill: tok/s", model.most_prefill_per_second, LEAST_PREFILL_PER_SECOND)


def _milliseconds(priced: Sequence[tuple[Call, Cost]]) -> float:
    return 1000 * sum(cost.seconds for _, cost in priced)


def _parts_ms(priced: Priced) -> dict[str, float]:
    part_of = {kernel: part for part, kernels in _PARTS.items() for kernel in kernels}
    return {
        part: _milliseconds([(call, cost) for call, cost in priced if part_of.get(call.kernel, "other") == part])
        for part in (*_PARTS, "other")
    }


def _kernel_waves(priced: Priced) -> list[KernelWaves]:
    costs_of: dict[str, list[Cost]] = defaultdict(list)
    for call, cost in priced:
        costs_of[call.kernel].append(cost)
    kernels = []
    for kernel, costs in costs_of.items():
        largest = max(cost.read_bytes for cost in costs)
        waves = min(cost.waves for cost in costs if cost.read_bytes >= min(largest, LARGE_BYTES))
        kernels.append(KernelWaves(kernel, largest, waves, largest >= LARGE_BYTES))
    return sorted(kernels, key=lambda each: -each.most_read_bytes)
