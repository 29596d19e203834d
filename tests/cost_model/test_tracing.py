"""The tracer, on listings whose paths and addresses are plain to see."""

import pytest

from localspec.cost_model.machine_code import read_blocks
from localspec.cost_model.tracing.flow import Flow
from localspec.cost_model.tracing.instructions import steps_of
from localspec.cost_model.tracing.memory import Memo, Memory
from localspec.cost_model.tracing.wave import TraceError, address_of, trace_wave
from localspec.cost_model.tracing.workgroup import summarize

DATA = 1, False
LOOP = "\n.LBB0_1: ; =>This Inner Loop Header: Depth=1"
PRODUCT = "v_wmma_f32_16x16x16_f16 v[8:15], v[16:19], v[20:23], v[8:15]"


def trace(listing, number=0, wave=0):
    """s[4:5] points to a buffer of unknown words, and s6 is the number."""
    arguments = address_of(1) & 0xFFFFFFFF, address_of(1) >> 32, number
    blocks = read_blocks(f"; %bb.0:\ns_load_b96 s[4:6], s[0:1], 0x0\n{listing}\n.LBB0_9:\ns_endpgm")
    return trace_wave(Flow(blocks), Memory({0: arguments}), (0, 0, 0), wave)


def products(visits):
    return sum(visit.times * visit.node.issue.matrix for visit in visits) // 16


def counting(step):
    return f"""
        s_mov_b32 s7, 0
        v_lshlrev_b32_e32 v1, 4, v0
        {LOOP}
        global_load_b128 v[16:19], v1, s[4:5]
        {PRODUCT}
        v_add_nc_u32_e32 v1, 0x200, v1
        s_add_co_i32 s7, s7, 1
        {step}
        s_cmp_lt_i32 s7, s6
        s_cbranch_scc1 .LBB0_1"""


@pytest.mark.parametrize("turns", [1, 2, 3, 4, 5, 6, 100, 1_000_003])
def test_a_long_loop_is_counted_exactly_and_not_run(turns):
    visits = trace(counting(""), turns)
    group = summarize({0: visits}, 1)
    assert products(visits) == turns and len(visits) < 10
    assert (group.distinct[DATA], group.extents[DATA]) == (512 * turns, (0, 512 * turns))


def test_a_counter_that_leaps_at_every_32nd_turn_is_followed():
    leap = "s_and_b32 s8, s7, 31\ns_cselect_b32 s8, 0, 0xe0\ns_add_co_i32 s7, s7, s8"
    visits = trace(counting(leap), 10 * 256 + 5)
    assert products(visits) == 10 * 32 + 5 and len(visits) < 100


@pytest.mark.parametrize(("shift", "lines"), [(2, 1), (4, 4), (7, 32)])
def test_lanes_and_waves_that_share_a_line_ask_for_it_once(shift, lines):
    listing = f"v_and_b32_e32 v1, 31, v0\nv_lshlrev_b32_e32 v1, {shift}, v1\n" + "global_load_b32 v2, v1, s[4:5]\n" * 2
    group = summarize({wave: trace(listing, wave=wave) for wave in range(4)}, 4)
    assert (group.distinct[DATA], group.requested[DATA]) == (128 * lines, 2 * 128 * lines)  # two compute units


def test_a_count_of_lanes_wraps_as_any_sum_does():
    [step] = steps_of("v_mbcnt_lo_u32_b32 v1, s2, v0")
    assert step.evaluate(0b11, 0xFFFFFFFF, 0xFFFFFFFF) == ((0xFFFFFFFF, 0, *[1] * 30),)


def test_a_wave_skips_a_block_only_if_none_of_its_lanes_enters():
    listing = f"v_cmpx_gt_u32_e64 s6, v0\ns_cbranch_execz .LBB0_9\n; %bb.1:\n{PRODUCT}"
    assert [products(trace(listing, 33, wave)) for wave in range(3)] == [1, 1, 0]


@pytest.mark.parametrize(("mark", "expected"), [("", 1), ("; mark rare 0", 0)])
@pytest.mark.parametrize(
    "branch",
    [
        "v_cmpx_gt_u32_e32 5, v2\ns_cbranch_execz .LBB0_9",
        "v_cmp_gt_u32_e32 vcc_lo, 5, v2\ns_cbranch_vccnz .LBB0_9",
        "v_cmp_gt_u32_e32 vcc_lo, 5, v2\ns_cbranch_vccz .LBB0_9",
    ],
)
def test_a_branch_on_loaded_data_does_the_work_unless_that_is_rare(branch, mark, expected):
    assert products(trace(f"global_load_b32 v2, v0, s[4:5]\n{branch}\n; %bb.1:\n{mark}\n{PRODUCT}")) == expected


def test_a_loop_that_only_loaded_data_bounds_makes_one_turn():
    bound = "s_load_b32 s6, s[4:5], 0x0"
    assert products(trace(bound + counting(""))) == 1


def test_an_index_that_was_loaded_keeps_its_buffer():
    listing = "s_load_b64 s[8:9], s[4:5], 0x0\ns_add_nc_u64 s[8:9], s[4:5], s[8:9]\nglobal_store_b8 v0, v0, s[8:9]"
    assert summarize({0: trace(listing)}, 1).distinct[1, True] == 128


def test_one_side_of_a_branch_keeps_the_pointer_that_the_other_overwrites_in_its_own_lanes():
    listing = """
        v_dual_mov_b32 v2, s4 :: v_dual_mov_b32 v3, s5
        s_mov_b32 s8, exec_lo
        v_cmpx_gt_u32_e32 8, v0
        s_xor_b32 s8, exec_lo, s8
        s_cbranch_execz .LBB0_2\n; %bb.1:
        ds_load_b64 v[2:3], v0\n.LBB0_2:
        s_and_not1_saveexec_b32 s8, s8
        s_cbranch_execz .LBB0_9\n; %bb.3:
        global_store_b32 v[2:3], v0, off"""
    assert summarize({0: trace(listing)}, 1).extents[1, True] == (0, 4)


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ("s_load_b64 s[8:9], s[4:5], 0x0\nglobal_load_b32 v1, v0, s[8:9]", "unknown"),
        ("s_unheard_of_b64 s[4:5], s[4:5]\nglobal_load_b32 v1, v0, s[4:5]", "unknown"),
        ("s_mov_b64 s[4:5], 0\nglobal_load_b32 v1, v0, s[4:5]", "in no buffer"),
        (f"{LOOP}\ns_branch .LBB0_1", "does not end"),
    ],
)
def test_what_cannot_be_followed_is_an_error(listing, cause):
    with pytest.raises(TraceError, match=cause):
        trace(listing)


def test_a_result_is_reused_only_where_the_words_that_it_read_are_the_same():
    memo, computed = Memo(), []

    def second_word(memory):
        computed.append(memory.words(0, 4, 1)[0])
        return computed[-1]

    results = [memo.get("key", Memory({0: words}), second_word) for words in ((1, 2), (7, 2), (1, 3))]
    assert (results, computed) == ([2, 2, 3], [2, 3])
