"""Times the variants on a card, at the 27B's shapes, and saves the winners."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu import tuning_file
from localspec.backends.gpu.checks import self_test, speeds
from localspec.backends.gpu.checks.cases.ops import delta_layer
from localspec.backends.gpu.checks.cases.rows import as_tensor
from localspec.backends.gpu.checks.isolation import Isolated
from localspec.backends.gpu.checks.self_test import Scope
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.runtime.deadlines import REPORT_CURE
from localspec.backends.gpu.runtime.driver import Card
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.backends.host import default_threads
from localspec.errors import LocalspecError
from localspec.program.batch import Batch, Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_DECODE_ROWS, Matrix, Ring, RMSNorm, Rope, Table
from localspec.program.recorder import PassKind, Program, Recorder, record
from localspec.program.step_buffers import StepBuffers

TURNS = 7
LAYERS = 4  # of a timed pass. They share weights, which are three times the Infinity Cache
LEAST_GAIN = 1.02  # over the default, below which a win may be noise


@dataclass(frozen=True)
class Workload:
    variant: str
    program: Program
    spans: Sequence[Span]
    cache: CacheLayout | None = None


def passes_of(span: Span, variants: Variants) -> list[Span]:
    """The span, cut as the engine would cut a prompt."""
    end, most = span.position + span.rows, variants.most_prefill_rows
    return [Span(start, min(most, end - start)) for start in range(span.position, end, most)]


@dataclass(frozen=True)
class Timing:
    value: Any
    milliseconds: float  # the geometric mean, over the workload's spans, of each one's median


@dataclass(frozen=True)
class Contest:
    variant: str
    timings: list[Timing]
    winner: Any


def tune(card: Card, announce: Callable[[str], None]) -> list[Contest]:
    """A variant that the environment fixes, or leaves without effect, is left as it was saved."""
    best, fixed, contests = tuning_file.saved_variants(card) or Variants(), tuning_file.switched(), []
    _require_right(card, replace(best, **fixed), self_test.QUICK_COUNTS, f"{card} fails its self-test")
    skipped = {*fixed, "prefill_rows"} if fixed.get("int8_prefill") else fixed
    for workload in workloads():
        if (name := workload.variant) not in skipped:
            announce(f"Timing {name}")
            timings = time_choices(card, replace(best, **fixed), workload)
            contests.append(Contest(name, timings, winner(timings, getattr(Variants(), name))))
            best = replace(best, **{name: contests[-1].winner})
    announce("Testing the winners")
    _require_right(card, replace(best, **fixed), self_test.EVERY_COUNT, "The fastest variants fail the self-test")
    tuning_file.save_variants(card, best)
    return contests


def _require_right(card: Card, variants: Variants, counts: Sequence[int], cause: str) -> None:
    setup, scope = self_test.Setup(card, variants, manner="in a graph" if variants.graphs else "marked"), Scope()
    with Isolated() as child:
        for case in self_test.cases_of(scope, variants):
            if fault := self_test.fault_of(child, setup, scope, case, counts):
                raise LocalspecError(f"{cause}, so nothing was saved: {case.group}: {fault}.\n{REPORT_CURE}")


def winner(timings: Sequence[Timing], default: object) -> Any:
    return min(timings, key=lambda each: each.milliseconds / (LEAST_GAIN if each.value == default else 1)).value


def time_choices(card: Card, others: Variants, workload: Workload) -> list[Timing]:
    """All are loaded at once and run alternately, so that a change of the card's clock favours none."""
    with ExitStack() as drivers:
        devices = {}
        for value in CHOICES[workload.variant]:
            driver = drivers.enter_context(open_driver(card.kind, card.index))
            device = devices[value] = GpuDevice(driver, default_threads(), replace(others, **{workload.variant: value}))
            device.load_programs([workload.program])
        seconds: dict[Any, list[list[float]]] = {value: [] for value in devices}
        for _ in range(TURNS):
            for value, device in devices.items():
                stopwatches = [
                    [device.run(workload.program, Batch(part)) for part in passes_of(span, device.variants)]
                    for span in workload.spans
                ]
                device.wait()
                seconds[value].append([sum(each.seconds for each in parts) for parts in stopwatches])
    return [
        Timing(value, 1000 * statistics.geometric_mean(np.median(turns, axis=0))) for value, turns in seconds.items()
    ]


def workloads() -> Iterator[Workload]:
    yield Workload(
        "graphs", speeds.matmul_chain(Type.Q5_K, speeds.MIXER_OUTPUT, MAX_DECODE_ROWS, 32), [Span(0, speeds.ROWS)]
    )
    attention = attention_workload(heads=24, kv_heads=4, size=256, contexts=(1 << 10, 32 << 10))
    yield attention
    yield replace(attention, variant="stream_kv_cache")
    decode, prefill = layer_matmuls(width=5120, mixer=6144, feed_forward=17408)
    for variant in ("gemv_kernel", "gemv_waves"):
        yield Workload(variant, decode, [Span(0, speeds.ROWS), Span(0, MAX_DECODE_ROWS)])
    yield Workload("small_tile_rows", prefill, [Span(0, rows) for rows in (256, 512, 1024)])
    yield Workload("prefill_rows", prefill, [Span(0, prefill.max_rows)])
    yield delta_rule_workload(key_heads=16, heads=48, size=128)


def delta_rule_workload(key_heads: int, heads: int, size: int) -> Workload:
    layer, inputs = delta_layer(CacheLayout(1), key_heads, heads, size, taps=4, positions=1)

    def layers(p: Recorder) -> None:
        x = p.embed(Table(as_tensor(inputs)))
        for _ in range(LAYERS):
            p.delta_rule(x, layer)

    program = record(StepBuffers(1, 1024), 1024, layers, PassKind.PREFILL)
    return Workload("halve_delta_rule", program, [Span(0, rows) for rows in (256, 1024)])


def layer_matmuls(width: int, mixer: int, feed_forward: int) -> tuple[Program, Program]:
    """As decoding and as prefill run them. Those with few outputs, which fill the card worst, count as in a model."""
    most_rows, norm = max(CHOICES["prefill_rows"]), RMSNorm(np.ones(width, np.float32), 1e-6)
    rows = Table(as_tensor(np.random.default_rng(0).standard_normal((1, width))))
    mixer_in, mixer_out, gate, up, down = (
        Matrix(speeds.repeated_panel(*shape))
        for shape in (
            (Type.Q5_K, mixer, width),
            (Type.Q5_K, width, mixer),
            (Type.Q4_K, feed_forward, width),
            (Type.IQ4_XS, feed_forward, width),
            (Type.Q5_K, width, feed_forward),
        )
    )
    results = Ring.of("results", most_rows, width)

    def layers(p: Recorder) -> None:
        x = p.embed(rows)
        for _ in range(LAYERS):
            x = p.project(p.project(x, mixer_in, norm=norm), mixer_out, add_to=x)
            x = p.project(p.swiglu(x, gate, up, norm=norm), down, add_to=x)
        p.save_hidden(x, results)

    buffers = StepBuffers(1, most_rows)
    return record(buffers, MAX_DECODE_ROWS, layers), record(buffers, most_rows, layers, PassKind.PREFILL)


def attention_workload(
    heads: int, kv_heads: int, size: int, contexts: Sequence[int], cache_type: str = "f16"
) -> Workload:
    layout = CacheLayout(max(contexts), cache_type, cache_type)
    layers = [layout.add_layer(kv_heads, size, 0) for _ in range(4)]  # more than the card's caches hold
    rows = Table(as_tensor(np.random.default_rng(0).standard_normal((1, (heads + 2 * kv_heads) * size))))
    results = Ring.of("results", MAX_DECODE_ROWS, heads * size)

    def attend(p: Recorder) -> None:
        x, rope = p.embed(rows), Rope(p.rope_angles(np.geomspace(1, 1e-4, size // 8, dtype=np.float32), 1), False)
        for layer in layers:
            p.write_kv(x, layer, rope)
            p.save_hidden(p.attend(x, heads, layer, rope), results)  # an op that nothing reads is dropped

    program = record(StepBuffers(1, max(contexts)), MAX_DECODE_ROWS, attend)
    return Workload("attention_groups", program, [Span(each - speeds.ROWS, speeds.ROWS) for each in contexts], layout)
