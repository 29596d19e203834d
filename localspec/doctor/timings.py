"""A card's ceilings, matmuls and attention, each beside the cost model's projection. Each function opens the card."""

import statistics
import struct
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.calls import Call, constant
from localspec.backends.gpu.checks import speeds
from localspec.backends.gpu.checks.tuning import attention_workload
from localspec.backends.gpu.device import GpuDevice, for_rows
from localspec.backends.gpu.packing import packed_bytes
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.runtime.driver import Card, Driver, Launch
from localspec.backends.gpu.tuning_file import variants_for
from localspec.backends.host import default_threads
from localspec.cost_model.pricing import Range, price, seconds_of
from localspec.cost_model.rates import FAVOURABLE, UNFAVOURABLE
from localspec.errors import LocalspecError
from localspec.program.batch import Batch, Span
from localspec.program.operands import MAX_DECODE_ROWS, Matrix
from localspec.program.recorder import PassKind, Program

TRIES = 5

_PATTERN_BYTES = 1 << 20
_GROUPS_A_COMPUTE_UNIT = 8
_LAUNCH_SECONDS, _READ_RATE = Range(FAVOURABLE.launch, UNFAVOURABLE.launch), Range(FAVOURABLE.read, UNFAVOURABLE.read)


@dataclass(frozen=True)
class Timing:
    name: str
    microseconds: float  # the median of the tries, for one of `count`
    projected_microseconds: float  # the middle of the range that `bench --project` would give an R9700
    count: int = 1


def timing(name: str, seconds: Iterable[float], modelled_seconds: float, count: int = 1) -> Timing:
    """The seconds are those of all `count` together."""
    measured, modelled = (round(1e6 * each / count, 2) for each in (statistics.median(seconds), modelled_seconds))
    return Timing(name, measured, modelled, count)


def modelled_seconds(calls: Iterable[Call], program: Program, span: Span) -> float:
    return seconds_of(price(calls, program.limits, Batch(span))).middle


def open_card(card: Card, safe: bool) -> closing[GpuDevice]:
    return closing(
        GpuDevice(open_driver(card.kind, card.index), default_threads(), variants_for(card, safe), safe=safe)
    )


def gigabytes_per_second(card: Card, safe: bool, kind: Type, shape: speeds.Shape) -> float:
    """Of the GEMV's weights as the card holds them, launch overhead included."""
    program = speeds.matmul_chain(kind, shape, MAX_DECODE_ROWS, turns=8)
    with open_card(card, safe) as device:
        device.load_programs([program])
        seconds = min(_pass_seconds(device, program, Span(0, speeds.ROWS)))
    return sum(packed_bytes(matrix.source) for op in program.ops for matrix in op.operands(Matrix)) / seconds / 1e9


def time_ceilings(card: Card, safe: bool, mebibytes: int, launches: int) -> list[Timing]:
    """A kernel that only reads, and a chain of launches that do nothing."""
    with open_driver(card.kind, card.index) as driver:
        driver.load_kernels(safe)
        size, pattern = mebibytes * _PATTERN_BYTES, driver.allocate_pinned(_PATTERN_BYTES).view(np.uint32)
        pattern[:] = np.random.default_rng(0).integers(1 << 32, size=pattern.size)
        words, total, threads = driver.allocate(size), driver.allocate(4), constant("READ_THREADS")
        for start in range(0, size, _PATTERN_BYTES):
            driver.upload(words + start, pattern)
        driver.zero(total, 4)

        def reading(groups: int, size: int) -> Launch:
            return Launch("read_memory", (groups, 1, 1), threads, struct.pack("QQi4x", words, total, size // 16))

        read = _seconds(driver, [reading(_GROUPS_A_COMPUTE_UNIT * card.compute_units, size)], graph=False)
        expected = int(pattern.sum()) * mebibytes * TRIES % (1 << 32)
        driver.download(pattern[:1], total)
        driver.synchronize()
        if pattern[0] != expected:
            raise LocalspecError(f"{card} read back other bytes than were written to its memory.")
        found = [timing(f"a plain read of {mebibytes:,} MiB", read, (_LAUNCH_SECONDS + size / _READ_RATE).middle)]
        for graph, manner in ((False, "launched plainly"), (True, "in a graph")):
            seconds = _seconds(driver, [reading(1, 0)] * launches, graph)
            found.append(timing(f"an empty launch, {manner}", seconds, launches * _LAUNCH_SECONDS.middle, launches))
        return found


def time_matmul(card: Card, safe: bool, kind: Type, shape: speeds.Shape, counts: Sequence[int]) -> list[Timing]:
    """The GEMV at one sequence's row counts and the GEMM at the others, and then the GEMV at those of a batch."""
    decode = speeds.matmul_chain(kind, shape, max(counts), 1)
    prefill = replace(decode, kind=PassKind.PREFILL)
    passes = [(decode if rows <= MAX_DECODE_ROWS else prefill, rows, "") for rows in counts]
    passes += [(decode, rows, " of a batch") for rows in counts if MAX_DECODE_ROWS < rows <= constant("GEMV_ROWS")]
    name, matmuls = f"{kind.name} matmul, {shape.role} ({shape.outputs} x {shape.inputs})", len(decode.ops) - 1
    with open_card(card, safe) as device:
        device.load_programs([decode, prefill])
        return [
            _time_pass(f"{name}, {rows} rows{label}", device, program, Span(0, rows), matmuls)
            for program, rows, label in passes
        ]


def time_attention(card: Card, safe: bool, cache_type: str, contexts: Sequence[int]) -> list[Timing]:
    """One of the 27B's layers."""
    workload = attention_workload(24, 4, 256, contexts, cache_type)
    assert workload.cache
    with open_card(card, safe) as device:
        device.load_programs([workload.program])
        for buffer in workload.cache.paged:
            page = np.random.default_rng(0).integers(256, size=(1, buffer.shape[1]), dtype=np.uint8) & 0xAF  # small f16
            for index in range(buffer.shape[0]):
                device.write(buffer, page, index)
        name, layers = f"attention, {cache_type} cache, {speeds.ROWS} rows", len(workload.cache.paged) // 2
        return [
            _time_pass(f"{name} at {context:,}", device, workload.program, span, layers)
            for context, span in zip(contexts, workload.spans, strict=True)
        ]


def _time_pass(name: str, device: GpuDevice, program: Program, span: Span, count: int) -> Timing:
    modelled = modelled_seconds(for_rows(device.layout.calls[program], span.rows), program, span)
    return timing(name, _pass_seconds(device, program, span), modelled, count)


def _pass_seconds(device: GpuDevice, program: Program, span: Span) -> list[float]:
    stopwatches = [device.run(program, Batch(span)) for _ in range(TRIES)]
    device.wait()
    return [each.seconds for each in stopwatches]


def _seconds(driver: Driver, launches: Sequence[Launch], graph: bool) -> list[float]:
    prepared, events = driver.prepare(launches, graph), [driver.new_event() for _ in range(TRIES + 1)]
    driver.record(events[0])
    for event in events[1:]:
        driver.replay(prepared)
        driver.record(event)
    driver.synchronize()
    return list(map(driver.seconds_between, events, events[1:]))
