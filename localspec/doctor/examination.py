"""Tests and times the cards, step by step in child processes. The results grow in place, so they can be saved."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.checks import self_test, speeds
from localspec.backends.gpu.checks.isolation import Isolated
from localspec.backends.gpu.checks.self_test import FAMILIES, Check, Scope, Setup
from localspec.backends.gpu.parallel.link_test import try_link
from localspec.backends.gpu.runtime.driver import Card, Manner
from localspec.backends.gpu.tuning_file import variants_for
from localspec.backends.gpu.variants import Variants
from localspec.doctor import rounds, timings
from localspec.doctor.hardware import sysfs_folder
from localspec.doctor.timings import Timing
from localspec.errors import LocalspecError

Announce = Callable[[str], None]  # called before each step


@dataclass(frozen=True)
class Sizes:
    """What is tested and timed: every case, and the 27B's shapes."""

    scope: Scope = field(default_factory=Scope)
    decode_matmuls: Sequence[tuple[Type, speeds.Shape]] = field(default_factory=lambda: list(speeds.matmuls()))
    read_mebibytes: int = 1024
    empty_launches: int = 400
    matmul_types: Sequence[Type] = (Type.Q4_K, Type.Q5_K, Type.MXFP4)
    matmul_shapes: Sequence[speeds.Shape] = (speeds.GATE_AND_UP, speeds.DOWN)
    matmul_rows: Sequence[int] = (1, 8, 16, 32, 64, 256, 1024)
    contexts: Sequence[int] = (1 << 10, 32 << 10, 128 << 10)
    workload: rounds.Workload = field(default_factory=rounds.Workload)


@dataclass(frozen=True)
class Speed:
    name: str
    gigabytes_per_second: float


@dataclass
class SelfTest:
    checks: list[Check] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    variants: Variants | None = None  # that were tested

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass
class Profile:
    timings: list[Timing] = field(default_factory=list)
    sensors_under_load: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # of loading the 27B's launch lists
    unfinished: dict[str, str] = field(default_factory=dict)  # each step, with its error


def run_self_test(card: Card, safe: bool, sizes: Sizes, result: SelfTest, announce: Announce) -> None:
    with Isolated() as child, _as_failed_check(result):
        result.variants = variants = variants_for(card, safe)
        manners: tuple[Manner, ...] = ("marked", "in a graph") if variants.graphs else ("marked",)
        for manner in manners:
            setup, passed_plainly = Setup(card, variants, frozenset(FAMILIES if safe else ()), manner), result.passed
            for check in self_test.check_kernels(child, setup, sizes.scope, announce):
                result.checks.append(check)
            if manner == "in a graph" and passed_plainly and not result.passed:
                result.checks.append(Check("graphs", False, "the kernels are wrong only in graphs"))
        child.close()
        for kind, shape in sizes.decode_matmuls if result.passed else ():
            announce(name := f"{kind.name}, {shape.role} ({shape.outputs} x {shape.inputs}), {speeds.ROWS} rows")
            result.speeds.append(Speed(name, child.call(timings.gigabytes_per_second, card, safe, kind, shape)))


def run_link_test(cards: Sequence[Card], safe: bool, result: SelfTest) -> None:
    with _as_failed_check(result):
        link = try_link(cards, safe_kernels=safe)
        latencies = (f"{1e6 * speed.all_reduce_seconds:.0f} us the {way} way" for way, speed in link.speeds.items())
        values = f"{1e12 * link.speeds[link.way].value_seconds:.0f} us a million values in prefill"
        parts = f"{' and '.join(latencies)}, for 8 rows of 5,120", values, link.why_not_fast
        detail = "; ".join(filter(None, (*parts, f"on {listed(cards)}")))
        result.checks.append(Check(f"the {link.way} exchange is in use", True, detail))


def listed(cards: Sequence[Card]) -> str:
    return ",".join(f"{card.kind}:{card.index}" for card in cards)


def run_profile(card: Card, safe: bool, sizes: Sizes, result: Profile, announce: Announce) -> None:
    """A step that fails does not stop those that can do without it."""

    @contextmanager
    def step(name: str) -> Iterator[None]:
        announce(name)
        try:
            yield
        except LocalspecError as error:
            result.unfinished[name] = " ".join(str(error).splitlines())

    with tempfile.TemporaryDirectory() as folder, Isolated() as child:
        with step("timing the ceilings"):
            result.timings += child.call(timings.time_ceilings, card, safe, sizes.read_mebibytes, sizes.empty_launches)
        for kind, shape in ((kind, shape) for kind in sizes.matmul_types for shape in sizes.matmul_shapes):
            with step(f"timing the {kind.name} matmul, {shape.role}"):
                result.timings += child.call(timings.time_matmul, card, safe, kind, shape, sizes.matmul_rows)
        for cache_type in ("f16", "q8_0"):
            with step(f"timing attention, {cache_type} cache"):
                result.timings += child.call(timings.time_attention, card, safe, cache_type, sizes.contexts)
        job = rounds.Job(card, safe, sysfs_folder(card), Path(folder), sizes.workload)
        with step(f"timing rounds of {sizes.workload.model}"):
            measured = child.call(rounds.time_rounds, job)
            result.timings += measured.timings
            result.sensors_under_load, result.warnings = measured.sensors, list(measured.warnings)
            for part in ("round", "prefill"):
                with step(f"timing each kernel of a {part}"):
                    result.timings += child.call(rounds.time_kernels, job, part)


@contextmanager
def _as_failed_check(result: SelfTest) -> Iterator[None]:
    try:
        yield
    except LocalspecError as error:
        result.checks.append(Check("the self-test runs to its end", False, " ".join(str(error).splitlines())))
