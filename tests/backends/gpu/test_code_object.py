"""The machine code of the installed kernels."""

import re

import pytest
from support.code_objects import marked_loop, read_kernels, split_assembly

from localspec.backends.gpu import modules, packing
from localspec.backends.gpu.calls import interface
from localspec.backends.gpu.variants import CHOICES
from localspec.cost_model.machine_code import RARE, groups_a_pair, issue_cycles, read_blocks
from localspec.gguf.random_blocks import WEIGHT_TYPES

each_build = pytest.mark.parametrize("safe", [False, True], ids=["fast", "safe"])
each_layout = pytest.mark.parametrize(
    "layout", dict.fromkeys(map(packing.layout_of, WEIGHT_TYPES)), ids=lambda layout: layout.name
)


def kernels(safe):
    return read_kernels(modules.code_object_path("gfx1201", safe))


@pytest.fixture(scope="module")
def assembly():
    return split_assembly(modules.assembly())


def count(lines, start):
    return sum(line.startswith(start) for line in lines)


@each_build
def test_no_kernel_spills_or_has_scratch(safe):
    found = {name: (each.sgpr_spills, each.vgpr_spills, each.scratch_bytes) for name, each in kernels(safe).items()}
    assert {name: counts for name, counts in found.items() if any(counts)} == {}


@each_build
def test_each_kernel_takes_the_struct_that_the_launcher_fills(safe):
    ffi, built = interface(), kernels(safe)
    assert {"gemv", "attend"} < set(kernels(True)) == set(kernels(False)) - modules.SAFE_INSTEAD.keys()
    for name, kernel in built.items():
        explicit = [(each.offset, each.size) for each in kernel.arguments if not each.kind.startswith("hidden")]
        assert explicit == [(0, ffi.sizeof(f"{name}_arguments"))], name
        assert kernel.wave_size == 32 and kernel.lds_bytes <= 48 << 10, name


def test_no_access_is_flat_and_nothing_is_called(assembly):
    assert {name for name, lines in assembly.items() if count(lines, ("flat_", "scratch_", "s_swappc"))} == set()


def test_no_kernel_reads_the_dispatch_packet_which_lies_across_the_bus():
    assert set(re.findall(r"user_sgpr_dispatch_ptr (\d)", modules.assembly())) == {"0"}


def test_the_matrix_instruction_is_where_it_should_be(assembly):
    users = {name for name, lines in assembly.items() if count(lines, "v_wmma")}
    gemms = {"gemm_f16", "gemm_f16_small", "gemm_int8", "gemm_int8_small", "quantize_weights"}
    attention = {"attend", "attend_streaming", "attend_wide", "attend_sparse"}
    assert users - gemms == {*CHOICES["gemv_kernel"], "gemv_64", "gemv_fetching", *attention, "probe"}
    assert gemms < users


@each_layout
@pytest.mark.parametrize(("kernel", "tiles"), [("gemv", 1), ("gemv_64", 4)])
def test_the_gemv_loop_streams_its_codes_once_in_128_bit_loads(layout, kernel, tiles):
    lines = marked_loop(kernel, "unit", layout).instructions
    widths = [int(re.match(r"global_load_[bu](\d+)", line)[1]) for line in lines if "TH_LOAD_NT" in line]
    unit_bytes = packing.panel_bytes(layout, 64)
    assert count(lines, "v_wmma_f32_16x16x16_f16") == 16 * tiles
    assert 32 * sum(widths) // 8 == unit_bytes
    assert sum(width < 128 for width in widths) <= 2  # the scales, in two parts if they have six bits


@each_layout
def test_the_gemv_converts_no_activation(layout):
    lines = marked_loop("gemv", "unit", layout).instructions
    assert count(lines, ("v_cvt", "v_fma_mix")) == 0
    assert sum(line.startswith("global_load") and "TH_LOAD_NT" not in line for line in lines) <= 4 + 1 + 1


def test_only_the_cached_gemv_streams_nothing(assembly):
    streams = {name: any("TH_LOAD_NT" in line for line in assembly[name]) for name in CHOICES["gemv_kernel"]}
    assert streams == {"gemv": True, "gemv_deep": True, "gemv_cached": False}


@each_layout
def test_a_tile_with_no_rows_costs_no_matrix_instruction(layout):
    for tiles in range(1, 5):
        loop = marked_loop("gemv_64", "unit", layout, skipping=tuple(("tile", each) for each in range(tiles, 4)))
        assert count(loop.instructions, "v_wmma") == 16 * tiles


@each_layout
@pytest.mark.parametrize(("kernel", "share"), [("gemm_f16", 0.87), ("gemm_f16_small", 0.79)])
def test_the_loop_of_the_f16_gemm_is_mostly_matrix_instructions(layout, kernel, share):
    loop = marked_loop(kernel, "stage", layout)
    assert count(loop.instructions, "v_wmma_f32_16x16x16_f16") == 64
    assert 64 * 16 / loop.cycles > share


@pytest.mark.parametrize(("kernel", "loads"), [("gemm_int8", 12), ("gemm_int8_small", 24)])
def test_the_8_bit_loop_is_little_but_matrix_instructions(kernel, loads):
    loop = marked_loop(kernel, "stage")
    assert count(loop.instructions, "v_wmma_i32_16x16x16_iu8") == 128
    assert count(loop.instructions, "global_load") == count(loop.instructions, "global_load_b128") == loads
    assert 0.9 < 128 * 8 / loop.cycles < 1


def test_deltanet_issues_nearly_all_of_a_steps_128_products_in_pairs():
    lines = marked_loop("delta_rule", "update").instructions
    assert sum(bool(re.match(r"v_dual_(fmac|mul)_f32.* v_dual_(fmac|mul)_f32", line)) for line in lines) >= 56


@pytest.mark.parametrize(
    ("kernel", "waves"), [("attend", 16), ("attend_streaming", 16), ("attend_sparse", 16), ("delta_rule", 16)]
)
def test_two_workgroups_fit_on_a_pair_of_compute_units(kernel, waves):
    assert groups_a_pair(kernel, waves) >= 2


@pytest.mark.parametrize("kernel", [*CHOICES["gemv_kernel"], "gemv_64"])
def test_three_of_a_gemv_fit_so_that_a_matrix_of_5120_rows_is_all_under_way_at_once(kernel):
    assert groups_a_pair(kernel, 8) >= 3


@pytest.mark.parametrize("kernel", ["gemv", "gemv_fetching"])
def test_nine_of_four_waves_fit_so_that_one_of_17408_rows_is_too(kernel):
    assert groups_a_pair(kernel, 4) >= 9


def test_cycles_are_counted_by_kind_of_instruction_and_rare_blocks_are_known():
    outside, header, rare = read_blocks(
        """
; %bb.0:
\ts_load_b32 s0, s[0:1], 0x0
.LBB0_1:  ; =>This Inner Loop Header: Depth=1
\t; mark unit 0x27
\tv_wmma_f32_16x16x16_f16 v[0:7], v[8:11], v[12:15], v[0:7]
\tv_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v3, v2
\tv_exp_f32_e32 v0, v0
\tds_load_b32 v0, v0
\tglobal_load_b128 v[0:3], v0, s[0:1]
\ts_wait_loadcnt 0x0
; %bb.2:  ;   in Loop: Header=BB0_1 Depth=1
\t; mark rare 0
"""
    )
    assert [block.loop for block in (outside, header, rare)] == [None, "BB0_1", "BB0_1"]
    assert (header.marks, rare.marks) == ({("unit", 39)}, {RARE})
    assert list(map(issue_cycles, header.instructions)) == [16, 1, 4, 1, 1, 0]
