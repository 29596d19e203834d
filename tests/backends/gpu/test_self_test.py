"""The self-test's cases: what they cover, and what they catch."""

from contextlib import ExitStack

import pytest
from gguf import GGMLQuantizationType as Type
from support.code_objects import read_kernels
from support.passes import load

from localspec.backends.choice import one_card
from localspec.backends.gpu import modules, packing
from localspec.backends.gpu.calls import constant
from localspec.backends.gpu.checks import self_test
from localspec.backends.gpu.checks.cases import selection
from localspec.backends.gpu.checks.cases.rows import Rows
from localspec.backends.gpu.checks.isolation import Isolated
from localspec.backends.gpu.checks.self_test import EVERY_COUNT, FAMILIES, QUICK_COUNTS, Scope, Setup
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.layout import Layout
from localspec.backends.gpu.lowering import lower
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.gguf.random_blocks import WEIGHT_TYPES, random_weight
from localspec.program.operands import MAX_DECODE_ROWS, Matrix
from localspec.program.recorder import PassKind

NARROW = Scope((Type.Q5_K,), ())
# The probe is a check of its own, a pair's exchange has its own case, and no model launches the others.
NO_FAMILY = {"probe", "collective", "mark_launch", "read_memory", "begin_pass", "end_pass"}


class InProcess:
    """In place of the child, so that a test can plant a fault in Python."""

    def call(self, function, *arguments):
        return function(*arguments)


@pytest.fixture
def fault_of(emulator, monkeypatch):
    setup, drivers = Setup(one_card("hip:0", print), Variants()), ExitStack()
    monkeypatch.setattr(self_test, "open_driver", lambda *card: drivers.enter_context(open_driver(*card)))

    def run(name, counts=QUICK_COUNTS):
        case = next(each for each in self_test.cases_of(NARROW, Variants()) if each.name == name)
        return self_test.fault_of(InProcess(), setup, NARROW, case, counts)

    with drivers:
        yield run
    self_test._on_card.cache_clear()


def test_the_cases_launch_every_kernel_of_one_card_and_each_has_a_family():
    programs = [program for case in selection.every_case(random_weight) for program in case.programs]
    variants = [Variants(gemv_kernel=kernel) for kernel in CHOICES["gemv_kernel"]]
    variants += [
        self_test._for_group(Variants(), group) for group in ("", selection.INT8_GROUP, selection.EXPERT_CACHE_GROUP)
    ]
    layouts = (Layout(programs, each) for each in variants)
    lists = (calls for layout in layouts for by_rows in layout.calls.values() for calls in by_rows.values())
    launched = {call.kernel for calls in lists for call in calls}
    built = set(read_kernels(modules.code_object_path("gfx1201", False)))
    assert launched == built - NO_FAMILY == self_test.kernels_of(FAMILIES)


@pytest.mark.parametrize("groups", CHOICES["attention_groups"])
@pytest.mark.parametrize("cache", selection.CACHE_TYPES, ids="-".join)
def test_some_workgroup_of_attention_takes_a_second_chunk(groups, cache):
    programs = [
        program for case in selection.every_case(random_weight, [Type.F16], [cache]) for program in case.programs
    ]
    lists = (
        lower(program, MAX_DECODE_ROWS, Variants(attention_groups=groups))
        for program in programs
        if program.kind is PassKind.DECODE
    )
    fewest_splits = min(call.arguments["splits"] for calls in lists for call in calls if call.kernel == "merge_splits")
    assert 2 * fewest_splits * constant("CHUNK_TOKENS") <= selection.ops.ATTENTION_POSITIONS


def test_some_draft_is_extended_and_some_head_is_halved():
    cases = {case.name: case for case in selection.every_case(random_weight, [Type.F16], [])}
    sampling = cases["301 tokens"]
    _, extended, *_ = sampling.results(load("cpu", sampling.programs))
    assert extended.max() == 2
    _, prefill, _ = cases["halved heads"].programs
    assert any(call.arguments.get("halved") for call in lower(prefill, prefill.max_rows, Variants()))


@pytest.mark.parametrize("kind", WEIGHT_TYPES, ids=lambda kind: kind.name)
def test_the_matmul_cases_of_a_scope_have_only_its_types(kind):
    matmuls = [case for case in selection.every_case(random_weight, [kind], []) if "matmul" in case.group]
    ops = (op for case in matmuls for program in case.programs for op in program.ops)
    assert {matrix.type for op in ops for matrix in op.operands(Matrix)} == {kind}


def test_one_wrong_bit_in_each_word_of_weights_is_caught(fault_of, monkeypatch):
    pack = packing.Packer.pack

    def planted(packer, piece, out):
        pack(packer, piece, out)
        out[::4] ^= 1

    monkeypatch.setattr(packing.Packer, "pack", planted)
    assert fault_of("Q5_K").startswith("Q5_K has an error of")


@pytest.mark.parametrize(
    ("kernel", "case", "fault"),
    [
        ("verify_rows", "301 tokens", "gives other tokens"),
        ("save_hidden", "heads of 96", "error of nan"),
        ("prepare_gemv", "growing rows", "has an error of"),
        ("gemv_64", "mixed types", "other bits at 50 rows"),
    ],
)
def test_a_kernel_that_leaves_work_undone_is_caught(fault_of, emulator, kernel, case, fault):
    emulator.set_defects(f"{kernel}:partial")
    assert fault in fault_of(case)


@pytest.mark.parametrize(
    ("rows", "counts"), [(16, QUICK_COUNTS), (50, QUICK_COUNTS), (5, EVERY_COUNT), (33, EVERY_COUNT)]
)
def test_bits_that_depend_on_the_row_count_are_caught(fault_of, monkeypatch, rows, counts):
    afresh = Rows.afresh

    def planted(own, passes):
        return afresh(own, passes) * (1 + 2e-7 * (isinstance(own.device, GpuDevice) and passes[0].rows == rows))

    monkeypatch.setattr(Rows, "afresh", planted)
    assert f"other bits at {rows} rows" in fault_of("Q5_K", counts)


def test_every_case_passes(emulator):
    setup = Setup(one_card("hip:0", print), Variants())
    with Isolated() as child:
        cases = self_test.cases_of(Scope(), Variants())
        assert [self_test.fault_of(child, setup, Scope(), each, QUICK_COUNTS) for each in cases] == [None] * len(cases)
    assert len(cases) == len(selection.every_case(random_weight))


@pytest.mark.full
@pytest.mark.parametrize(("safe", "manner"), [((), "marked"), ((), "in a graph"), (FAMILIES, "marked")])
def test_every_case_passes_at_every_row_count(emulator, safe, manner):
    setup = Setup(one_card("hip:0", print), Variants(), frozenset(safe), manner)
    with Isolated() as child:
        checks = list(self_test.check_kernels(child, setup, Scope(), lambda _: None))
    assert len(checks) > 8 and [check for check in checks if not check.passed] == []
