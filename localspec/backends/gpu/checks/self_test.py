"""Checks the kernels on the user's own card, against the CPU's in fp32. The card is used only in a child process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.backends.cpu.device import CpuDevice
from localspec.backends.device import Device
from localspec.backends.gpu.checks.cases.kinds import Case
from localspec.backends.gpu.checks.cases.ops import Weights, decoded_weight
from localspec.backends.gpu.checks.cases.rows import Array, relative_error
from localspec.backends.gpu.checks.cases.selection import CACHE_TYPES, EXPERT_CACHE_GROUP, INT8_GROUP, every_case
from localspec.backends.gpu.checks.isolation import ChildEndedError, Isolated
from localspec.backends.gpu.checks.probe import wrong_primitives
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.lowering import lower
from localspec.backends.gpu.runtime import libraries
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.runtime.driver import Card, LaunchError, Manner
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.errors import DeviceLostError
from localspec.gguf.random_blocks import WEIGHT_TYPES, random_weight
from localspec.program.operands import MAX_DECODE_ROWS, KVLayer, Matrix, Table
from localspec.program.recorder import Program

# Of rows. Beyond those of one sequence, they are the fewest and the most for each number of tiles.
QUICK_COUNTS, EVERY_COUNT = (MAX_DECODE_ROWS, 50), (*range(2, MAX_DECODE_ROWS + 1), 17, 32, 33, 48, 49, 64)
_KERNEL_FAULTS = (ChildEndedError, DeviceLostError, LaunchError)

# The kernels that step down to the safe build together, since they pass their results to each other.
FAMILIES = {
    "embedding": ("get_rows", "save_hidden"),  # every case starts and ends with these
    "decode matmul": ("prepare_gemv", "gemv", "gemv_deep", "gemv_cached", "gemv_64"),
    "f16 prefill matmul": ("convert_rows", "gemm_f16", "gemm_f16_small"),
    "8-bit prefill matmul": ("quantize_rows", "quantize_weights", "gemm_int8", "gemm_int8_small"),
    "rotation": ("rotate_rows",),
    "attention": ("rope_angles", "prepare_heads", "attend", "attend_streaming", "merge_splits"),
    "wide attention": ("prepare_wide_heads", "attend_wide"),
    "sparse attention": ("write_index", "score_blocks", "select_blocks", "attend_sparse"),
    "norm and unary": ("normalize", "unary"),
    "residual streams": ("mix_streams", "add_to_streams", "gate_streams", "dilated_conv"),
    "DeltaNet": ("delta_rule", "record_inputs"),
    "expert routing": ("route", "combine_experts"),
    "expert cache": ("place_experts", "guess_experts", "fetch_experts", "gemv_fetching"),
    "vision": ("layer_norm", "pad_heads", "add_positions", "embed_images"),
    "draft head": ("pick_panels",),
    "drafter": ("load_hidden", "concat", "convolve_rows"),
    "sampler": (
        *("trim", "summarize_drafts", "list_candidates", "propose"),
        *("summarize_rows", "verify_rows", "weigh_rows", "accept_drafts"),
    ),
}


@dataclass(frozen=True)
class Scope:
    """What is to be tested. By default, everything."""

    weight_types: tuple[Type, ...] = tuple(WEIGHT_TYPES)
    cache_types: tuple[tuple[str, str], ...] = CACHE_TYPES  # of keys and of values
    families: tuple[str, ...] = tuple(FAMILIES)

    @classmethod
    def of(cls, programs: Sequence[Program], variants: Variants) -> Self:
        """Only what these programs use."""
        ops = [op for program in programs for op in program.ops]
        used = {each.type for op in ops for each in op.operands(Matrix)}
        used |= {each.type for op in ops for each in op.operands(Table)}
        caches = {
            (each.key_type.name.lower(), each.value_type.name.lower()) for op in ops for each in op.operands(KVLayer)
        }
        # The cases that check the GEMV prefill in f16, so they need that family even where the model does not.
        families = _families_of(programs, *{variants, replace(variants, int8_prefill=False)})
        return cls(tuple(sorted(used)), tuple(sorted(caches)), families)


@dataclass(frozen=True)
class Setup:
    """How a card runs the cases."""

    card: Card
    variants: Variants
    safe_families: frozenset[str] = frozenset()
    manner: Manner = "marked"


@dataclass(frozen=True)
class CaseInfo:
    """What the parent process knows of a self-test case."""

    index: int
    group: str
    name: str
    families: frozenset[str]


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def cause_of(error: Exception) -> str:
    """The first line of its message, to use within another sentence."""
    return str(error).partition("\n")[0].rstrip(".")


def kernels_of(families: Iterable[str]) -> set[str]:
    return {kernel for family in families for kernel in FAMILIES[family]}


def cases_of(scope: Scope, variants: Variants) -> list[CaseInfo]:
    """The cases that launch no family outside the scope."""
    cases = [
        CaseInfo(index, case.group, case.name, frozenset(_families_of(case.programs, _for_group(variants, case.group))))
        for index, case in enumerate(_cases(scope, random_weight))
    ]
    return [case for case in cases if case.families <= {"embedding", *scope.families}]


def fault_of(child: Isolated, setup: Setup, scope: Scope, case: CaseInfo, counts: Sequence[int]) -> str | None:
    """Also checks row invariance at each of `counts`. An error that no kernel caused is raised."""
    api = libraries.load(setup.card.kind)
    for safe in {setup.safe_families == FAMILIES.keys(), bool(setup.safe_families)}:
        api.module_path(setup.card, safe)  # which may compile for longer than the child has
    setup = replace(setup, variants=_for_group(setup.variants, case.group))
    child.call(_open, setup, scope)
    try:
        fault = child.call(_run_case, setup, scope, case.index, counts)
    except _KERNEL_FAULTS as error:
        fault = f"does not run to its end: {cause_of(error)}"
    return fault and f"{case.name} {fault}"


def check_kernels(child: Isolated, setup: Setup, scope: Scope, announce: Callable[[str], None]) -> Iterator[Check]:
    """One check for each group of cases, at every row count. `announce` is called before each case is launched."""
    manner = "in a graph" if setup.manner == "in a graph" else "launched plainly"
    announce(name := f"primitives, {manner}")
    try:
        wrong = child.call(_wrong_primitives, setup)
        yield Check(name, not wrong, f"wrong results from {', '.join(wrong)}" if wrong else "")
    except _KERNEL_FAULTS as error:
        yield Check(name, False, cause_of(error))
    cases = cases_of(scope, setup.variants)
    for group in dict.fromkeys(case.group for case in cases):
        found = []
        for case in (case for case in cases if case.group == group):
            announce(f"{group}, {case.name}, {manner}")
            if fault := fault_of(child, setup, scope, case, EVERY_COUNT):
                found.append(fault)
                if not child.running:  # each further hang would take a whole deadline
                    break
        detail = "; ".join(found[:2]) + (f"; and {len(found) - 2} more" if found[2:] else "")
        yield Check(f"{group}, {manner}", not found, detail)


def _families_of(programs: Sequence[Program], *variants: Variants) -> tuple[str, ...]:
    lists = (lower(program, program.max_rows, each) for program in programs for each in variants)
    launched = {call.kernel for calls in lists for call in calls}
    return tuple(family for family, kernels in FAMILIES.items() if launched.intersection(kernels))


def _for_group(variants: Variants, group: str) -> Variants:
    """Whatever the user has chosen, each case must reach the kernels that it is for."""
    variants = replace(variants, resident_experts=0.6 if group == EXPERT_CACHE_GROUP else None, prefetch_experts=True)
    return replace(variants, int8_prefill=group == INT8_GROUP, small_tile_rows=min(CHOICES["small_tile_rows"]))


def _cases(scope: Scope, weights: Weights) -> list[Case]:
    return every_case(weights, scope.weight_types, scope.cache_types)


# ---- In the child ----


def _wrong_primitives(setup: Setup) -> list[str]:
    with open_driver(setup.card.kind, setup.card.index) as driver:
        driver.load_kernels(setup.safe_families == FAMILIES.keys())
        return wrong_primitives(driver, graph=setup.manner == "in a graph")


def _open(setup: Setup, scope: Scope) -> None:
    """Apart from a case, so that no kernel is blamed for a card that is full or cannot be opened."""
    _on_card(setup, scope)


@cache
def _on_card(setup: Setup, scope: Scope) -> tuple[Device, list[Case]]:
    driver, variants = open_driver(setup.card.kind, setup.card.index), setup.variants
    device = GpuDevice(driver, 1, replace(variants, graphs=True), safe=setup.safe_families == FAMILIES.keys())
    device.stepped_down = kernels_of(setup.safe_families)
    driver.set_manner(setup.manner)
    return device, _loaded(device, _cases(scope, random_weight))


@cache
def _on_cpu(scope: Scope) -> tuple[Device, list[Case]]:
    device = CpuDevice.for_instruction_set(None, 1)
    return device, _loaded(device, _cases(scope, decoded_weight))


def _loaded(device: Device, cases: list[Case]) -> list[Case]:
    device.load_programs([program for case in cases for program in case.programs])
    return cases


def _run_case(setup: Setup, scope: Scope, index: int, counts: Sequence[int]) -> str | None:
    (card, cases), (cpu, references) = _on_card(setup, scope), _on_cpu(scope)
    return _difference(cases[index], card, references[index].results(cpu), counts)


def _difference(case: Case, device: Device, expected: list[Array], counts: Sequence[int]) -> str | None:
    for ours, theirs in zip(case.results(device), expected, strict=True):
        if ours.shape != theirs.shape or (theirs.dtype.kind == "i" and not np.array_equal(ours, theirs)):
            return "gives other tokens"
        with np.errstate(all="ignore"):
            error = relative_error(ours, theirs) if theirs.dtype.kind == "f" else 0
        if not error < case.limit:
            return f"has an error of {error:.2g}, where the limit is {case.limit:.2g}"
    if unsteady := case.unsteady_counts(counts):
        return f"has other bits at {unsteady[0]} rows than at one"
    return None
