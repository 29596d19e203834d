"""No streaming loop of the fast kernels waits between a prefetch and the arithmetic that should cover it."""

import math

import pytest
from gguf import GGMLQuantizationType as Type
from support.load_counter import Flow

from localspec.backends.gpu import modules, packing
from localspec.backends.gpu.variants import CHOICES
from localspec.cost_model.machine_code import read_blocks, read_kernel_blocks
from localspec.gguf.random_blocks import WEIGHT_TYPES

LOAD, STREAMING, WMMA = "^global_load", "^global_load.*TH_LOAD_NT", "v_wmma"
LAYOUTS = list(dict.fromkeys(map(packing.layout_of, WEIGHT_TYPES)))
GEMMS = {"gemm_f16": LAYOUTS, "gemm_f16_small": LAYOUTS, "gemm_int8": [0], "gemm_int8_small": [0]}


def each(layouts):
    return pytest.mark.parametrize("layout", layouts, ids=lambda layout: layout.name)


@pytest.fixture(scope="module")
def flows():
    return {name: Flow(blocks) for name, blocks in read_kernel_blocks(modules.assembly()).items()}


def only_loop(flow, *mark):
    [loop] = flow.loops_marked(*mark)
    assert loop is not None
    return loop


def streaming_loops(flow):
    return [
        loop
        for loop in flow.innermost_loops()
        if flow.places(loop, STREAMING) or (flow.places(loop, LOAD) and flow.places(loop, WMMA))
    ]


def test_no_wave_reaches_a_barrier_before_the_stores_that_it_orders(flows):
    """One that orders global memory is followed by an invalidation. The emulator cannot show a missing wait."""
    ordering_global = 0
    for kernel, flow in flows.items():
        assert not flow.barriers_passed("ds_store", r"s_wait_(\w+_)?dscnt 0x0$"), kernel
        passed = flow.barriers_passed("global_(store|atomic(?!.*RETURN))", "s_wait_storecnt(_dscnt)? 0x0$")
        for place, line in enumerate(flow.lines):
            if line.startswith("s_barrier_signal"):
                after = (each for each in flow.lines[place + 1 :] if each.startswith(("global_", "ds_", "s_barrier_s")))
                if next(after, "").startswith("global_inv"):
                    ordering_global += 1
                    assert place not in passed, kernel
    assert ordering_global


each_attention = pytest.mark.parametrize("kernel", ["attend", "attend_streaming"])
each_role = pytest.mark.parametrize(("product", "staging"), [("score", "keys"), ("gather", "values")])


@each_attention
@each_role
def test_attention_reads_the_next_chunk_while_it_takes_this_one(flows, kernel, product, staging):
    """The cache's types and the head's size are branches of one loop, so its paths cover every pair of them. A wave
    may have no queries, so what counts is the two barriers around the matrix instructions."""
    flow = flows[kernel]
    loop = only_loop(flow, product)
    assert {only_loop(flow, staging, kind) for kind in (Type.F16, Type.Q8_0, Type.Q5_1, Type.Q4_0)} == {loop}
    loads, products = flow.places(loop, LOAD), flow.places(loop, WMMA)
    assert len(loads) == 6  # four planes, the last word and the scale
    assert flow.places(loop, STREAMING) == (loads if kernel == "attend_streaming" else [])
    assert [flow.cover(load, "s_barrier_wait") for load in loads] == [2] * 6
    assert len(products) == 32
    assert {flow.least(load, "s_barrier_wait", until=products) for load in loads} == {1}
    assert {flow.least(product, "s_barrier_wait", until=loads) for product in products} == {1}


@each_attention
@pytest.mark.parametrize("product", ["score", "gather"])
def test_attention_reads_lds_ahead_of_its_matrix_instructions(flows, kernel, product):
    """Between the first and the last three, no wait leaves fewer than two fragments on their way."""
    flow = flows[kernel]
    products = flow.places(only_loop(flow, product), WMMA)
    waits = [line.split()[1] for line in flow.lines[products[0] : products[-3]] if line.startswith("s_wait_dscnt")]
    assert len(waits) >= 16 and min(int(each, 0) for each in waits) >= 2


@pytest.mark.parametrize(("kernel", "steps"), [("attend_wide", 2), ("attend_sparse", 1)])
@pytest.mark.parametrize("product", ["score", "gather"])
def test_wide_and_sparse_attention_read_a_step_ahead_too(flows, kernel, steps, product):
    """The sparse one has a load more, of the lane's block."""
    flow = flows[kernel]
    covers = [flow.cover(load, "s_barrier_wait") for load in flow.places(only_loop(flow, product), LOAD)]
    assert covers.count(2) == 6 * steps == len(covers) - (kernel == "attend_sparse")


def test_deltanet_reads_the_next_runs_inputs_while_this_one_goes_through_the_state(flows):
    """Four taps of q, k and v, the gates, beta and alpha. The two barriers are those around the run. The one
    load more is of the norm of a GEMV that follows, which no model has."""
    flow = flows["delta_rule"]
    loads = flow.places(only_loop(flow, "gate"), LOAD)
    assert sorted(flow.cover(load, "s_barrier_wait") for load in loads) == [0] + [2] * 15
    assert not flow.places(only_loop(flow, "update"), LOAD)


@each([layout for layout in LAYOUTS if layout != Type.F16])
@pytest.mark.parametrize("kernel", [*CHOICES["gemv_kernel"], "gemv_fetching"])
def test_the_gemv_reads_the_next_unit_and_its_rows_while_it_multiplies_this_one(flows, kernel, layout):
    """The deep one takes two at a time, of which the second may not exist, unless the weights have 8 bits."""
    flow = flows[kernel]
    loop = only_loop(flow, "unit", layout)
    assert len(flow.places(loop, WMMA)) == (32 if kernel == "gemv_deep" and layout != Type.Q8_0 else 16)
    assert {flow.cover(load, WMMA) for load in flow.places(loop, LOAD)} == {16}


@pytest.mark.parametrize("kernel", [*CHOICES["gemv_kernel"], "gemv_64"])
def test_a_gemv_waits_twice_for_scalars_before_it_asks_for_weights(flows, kernel):
    """For its arguments, and then for the matrix and the count of rows. Only experts and scaled matrices wait more."""
    flow = flows[kernel]
    loads = [place for place, line in enumerate(flow.lines) if line.startswith("global_load_b128")]
    assert flow.least(-1, "s_wait_kmcnt", until=loads) == 2


def test_the_gemv_asks_for_a_whole_unit_of_f16_at_once(flows):
    """It has no room for two."""
    flow = flows["gemv"]
    loads = flow.places(only_loop(flow, "unit", Type.F16), STREAMING)
    assert len(loads) == 16 and flow.cover(loads[0], "global_load") >= 15


@pytest.mark.parametrize("kernel", GEMMS)
def test_a_gemm_reads_a_stage_or_two_ahead(flows, kernel):
    """A wave may have no rows, so what counts is its reads of the weights in LDS: 16 a stage for each panel."""
    flow, (depth, panels) = flows[kernel], (2, 1) if kernel.endswith("small") else (1, 2)
    for layout in GEMMS[kernel]:
        loop = only_loop(flow, "stage", layout)
        assert len(flow.places(loop, "s_barrier_wait")) == depth
        covers = [flow.cover(load, "ds_load_b128", within=loop) for load in flow.places(loop, LOAD)]
        assert 16 * panels * (depth - 1 / 4) <= min(covers) <= max(covers) <= 16 * panels * depth, layout


@each(LAYOUTS)
def test_the_gemv_of_64_rows_reads_all_ahead_and_the_next_weights_over_half_a_unit(flows, layout):
    """The path with the least arithmetic is that of one tile. F16's weights come with each step's rows."""
    flow = flows["gemv_64"]
    loop = only_loop(flow, "unit", layout)
    covers = [flow.cover(load, WMMA) for load in flow.places(loop, LOAD)]
    if layout == Type.F16:
        assert sum(cover >= 4 for cover in covers) >= 3 * 8
    else:
        assert min(covers) >= 4
        assert {flow.cover(load, WMMA) for load in flow.places(loop, STREAMING)} == {8}


def test_the_plain_read_asks_for_eight_loads_at_once(flows):
    """It has no arithmetic to cover them, and it measures the card's ceiling."""
    flow = flows["read_memory"]
    [loop] = streaming_loops(flow)
    loads = flow.places(loop, STREAMING)
    assert len(loads) == 8 and flow.cover(loads[0], "global_load") >= 7


@pytest.mark.parametrize("kernel", ["fetch_experts", "gemv_fetching"])
def test_a_fetch_of_experts_has_four_reads_on_the_bus_at_once(flows, kernel):
    flow = flows[kernel]
    loads = flow.places(only_loop(flow, "fetch"), STREAMING)
    between = flow.lines[loads[0] : loads[-1]]
    assert len(loads) == 4 and not any(line.startswith(("s_wait_loadcnt", "global_store")) for line in between)


def test_no_other_loop_streams_or_feeds_the_matrix_instruction(flows):
    marks = {
        **{f"attend{kind}": [("score", 0), ("gather", 0)] for kind in ("", "_streaming", "_wide", "_sparse")},
        "gemv": [("unit", layout) for layout in LAYOUTS],
        "gemv_deep": [("unit", layout) for layout in LAYOUTS],
        "gemv_cached": [("unit", layout) for layout in LAYOUTS],
        "gemv_64": [("unit", layout) for layout in LAYOUTS],
        "gemv_fetching": [("fetch", 0), *(("unit", layout) for layout in LAYOUTS)],
        "fetch_experts": [("fetch", 0)],
        **{kernel: [("stage", layout) for layout in layouts] for kernel, layouts in GEMMS.items()},
        "quantize_weights": [],
    }
    for name in ("quantize_weights", "gemm_int8", "gemm_int8_small"):
        marks[name].append(("mix", 0))  # which prefetches nothing
    known = {(name, only_loop(flows[name], *mark)) for name in marks for mark in marks[name]}
    found = {(name, loop) for name in flows.keys() - {"read_memory"} for loop in streaming_loops(flows[name])}
    assert found == known


@pytest.mark.parametrize(
    ("top", "aside", "cover"),
    [
        ("s_wait_loadcnt 0x0", "s_nop 0", 2),  # over the back edge
        ("s_wait_loadcnt 0x0", "s_wait_loadcnt 0x0", 1),  # in a branch that lies after the loop
        ("s_wait_loadcnt 0x0", "s_wait_loadcnt 0x1", 1),  # for the older of two
        ("s_wait_loadcnt 0x0", "s_wait_loadcnt 0x2", 2),
        ("s_wait_loadcnt 0x0", "s_wait_loadcnt_dscnt 0x102", 1),
        ("s_wait_loadcnt 0x0", "s_wait_loadcnt_dscnt 0x200", 2),
        ("s_wait_loadcnt 0x0", "s_wait_dscnt 0x0", 2),
        ("s_wait_loadcnt 0x2", "s_nop 0", 4),  # two turns later
        ("s_endpgm", "s_nop 0", math.inf),
    ],
)
def test_a_wait_is_found_on_any_path_and_by_the_order_of_the_loads(top, aside, cover):
    listing = f"""
.LBB0_1:
  {top}
  global_load_b32 v0, v8, s[0:1]
  global_load_b32 v1, v8, s[0:1]
  v_wmma
  s_cbranch_scc1 .LBB0_3
.LBB0_2:
  v_wmma
  s_cbranch_scc1 .LBB0_1
  s_endpgm
.LBB0_3:
  {aside}
  s_branch .LBB0_2
"""
    assert Flow(read_blocks(listing)).cover(1, WMMA) == cover
