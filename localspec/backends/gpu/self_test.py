"""Checks the kernels on the user's own card, against the CPU's in fp32."""

import contextlib
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import platformdirs

from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import Device
from localspec.backends.gpu import runtime, speeds
from localspec.backends.gpu.cards import choose_card, open_driver, survey
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.driver import Card, Driver, Kind
from localspec.backends.gpu.probe import wrong_primitives
from localspec.backends.gpu.tuning_file import GRAPHS_SWITCH, variants_for
from localspec.backends.gpu.variants import Variants
from localspec.backends.host import default_threads
from localspec.backends.trials.cases import Case, every_case
from localspec.backends.trials.ops import BYTE_ROWS, WIDE_ROWS, decoded_weight
from localspec.backends.trials.rows import Array, relative_error
from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output
from localspec.files.random_blocks import random_weight
from localspec.program.operands import VERIFY_ROWS

_RECORD_VERSION = 1
_QUICK_COUNTS, EVERY_COUNT = (VERIFY_ROWS,), range(2, VERIFY_ROWS + 1)
_PLAIN_CURE = f"Set {GRAPHS_SWITCH}=0 to launch them plainly"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Speed:
    name: str
    gigabytes_per_second: float


@dataclass
class SelfTest:
    checks: list[Check] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    variants: Variants | None = None  # that were tested


def require_sound(kind: Kind, index: int | None, safe: bool, variants: Variants | None = None) -> None:
    """Runs the quick self-test, unless this card has passed it with this runtime, kernels and variants."""
    card = choose_card(survey(kind), index)
    record, path = _record_of(card, safe, variants := variants or variants_for(card, safe))
    if path.exists():
        return

    def first_failure(graphs: bool) -> Check | None:
        checks = check_kernels(card, safe, replace(variants, graphs=graphs), _QUICK_COUNTS)
        return next((check for check in checks if not check.passed), None)

    if failure := first_failure(variants.graphs):
        cause = f"{card} fails its self-test, so it would give wrong answers: {failure.name}: {failure.detail}."
        cure = "Use --device cpu" if safe else "Use --kernels safe"
        if variants.graphs and not first_failure(graphs=False):
            cure = f"The kernels are wrong only in graphs. {_PLAIN_CURE}, or use --kernels safe"
        raise LocalspecError(f"{cause}\n{cure}, and report a bug with the output of localspec doctor --json.")
    # Without a cache folder that can be written to, the test runs every time.
    with contextlib.suppress(LocalspecError), atomic_output(path, len(record)) as temporary:
        temporary.write_text(record)


def full_report(kind: Kind, index: int, safe: bool) -> SelfTest:
    card = choose_card(survey(kind), index)
    variants = variants_for(card, safe)
    checks = check_kernels(card, safe, replace(variants, graphs=False), EVERY_COUNT)
    if variants.graphs:
        in_graphs = check_kernels(card, safe, variants, EVERY_COUNT)
        if _all_pass(checks) and not _all_pass(in_graphs):
            in_graphs.append(Check("graphs", False, f"the kernels are wrong only in graphs. {_PLAIN_CURE}"))
        checks += in_graphs
    return SelfTest(checks, list(_speeds(card, safe, variants)) if _all_pass(checks) else [], variants)


def check_kernels(card: Card, safe: bool, variants: Variants, counts: Sequence[int]) -> list[Check]:
    """Rows must have the same bits at each of `counts` as alone."""
    expected, graphs = _expected_results(), variants.graphs
    # Whatever the tuning, each case must reach the matmul that it is for.
    variants = replace(variants, narrow_rows=WIDE_ROWS - 2, f16_rows=variants.f16_rows and BYTE_ROWS - 2)
    with open_driver(card.kind, card.index) as driver:
        driver.load_kernels(safe)
        checks = [check_primitives(driver, graphs)]
        device, cases = GpuDevice(driver, 1, variants, safe=safe), every_case(random_weight)
        _load(device, cases)
        faults: dict[str, list[str]] = defaultdict(list)
        for case, results in zip(cases, expected, strict=True):
            faults[case.group] += [f"{case.name} {fault}" for fault in _faults(case, device, results, counts)]
    for group, found in faults.items():
        detail = "; ".join(found[:2]) + (f"; and {len(found) - 2} more" if found[2:] else "")
        checks.append(Check(f"{group}, {_manner(graphs)}", not found, detail))
    return checks


def check_primitives(driver: Driver, graph: bool) -> Check:
    wrong = wrong_primitives(driver, graph)
    return Check(f"primitives, {_manner(graph)}", not wrong, f"wrong results from {', '.join(wrong)}" if wrong else "")


def _manner(graphs: bool) -> str:
    return "in a graph" if graphs else "launched plainly"


def _all_pass(checks: Sequence[Check]) -> bool:
    return all(check.passed for check in checks)


def _load(device: Device, cases: Sequence[Case]) -> None:
    device.load([program for case in cases for program in case.programs], lambda *_: None)


def _expected_results() -> list[list[Array]]:
    cases = every_case(decoded_weight)
    with contextlib.closing(CpuDevice.for_instruction_set(None, 1)) as device:
        _load(device, cases)
        return [case.results(device) for case in cases]


def _faults(case: Case, device: Device, expected: list[Array], counts: Sequence[int]) -> Iterator[str]:
    for ours, theirs in zip(case.results(device), expected, strict=True):
        if ours.shape != theirs.shape or (theirs.dtype.kind == "i" and not np.array_equal(ours, theirs)):
            yield "gives other tokens"
            return
        with np.errstate(all="ignore"):
            error = relative_error(ours, theirs) if theirs.dtype.kind == "f" else 0
        if not error < case.limit:
            yield f"has an error of {error:.2g}, where the limit is {case.limit:.2g}"
            return
    if unsteady := case.unsteady_counts(counts):
        yield f"has other bits at {unsteady[0]} rows than at one"


def _speeds(card: Card, safe: bool, variants: Variants) -> Iterator[Speed]:
    for weights, shape in speeds.matmuls():
        with open_driver(card.kind, card.index) as driver:
            device = GpuDevice(driver, default_threads(), variants, safe=safe)
            name = f"{weights.name}, {shape.role} ({shape.outputs} x {shape.inputs}), {speeds.ROWS} rows"
            yield Speed(name, speeds.gigabytes_per_second(device, weights, shape))


def _record_of(card: Card, safe: bool, variants: Variants) -> tuple[str, Path]:
    """What a pass vouches for, and the file whose presence remembers it."""
    api = runtime.load(card.kind)
    kernels = hashlib.sha256(api.module_path(card, safe).read_bytes()).hexdigest()
    passed = {"card": asdict(card), "runtime": [api.path, api.version()], "kernels": kernels, **asdict(variants)}
    record = json.dumps({"version": _RECORD_VERSION, **passed}, indent=2) + "\n"
    name = hashlib.sha256(record.encode()).hexdigest()[:16]
    return record, platformdirs.user_cache_path("localspec") / "self-test" / f"{name}.json"
