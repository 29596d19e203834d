"""A pass whose span has no rows writes nothing, which lets a card skip passes that are already queued."""

import itertools

import numpy as np
from gguf import GGMLQuantizationType as Type
from support.code_objects import read_kernels
from support.passes import load

from localspec.backends.gpu import modules
from localspec.backends.gpu.checks.cases import ops
from localspec.backends.gpu.checks.cases.kinds import VisionCase
from localspec.backends.gpu.checks.cases.rows import Rows
from localspec.gguf.random_blocks import random_weight
from localspec.program.batch import Batch, Span
from localspec.program.operands import Matrix

# The sampler's kernels, the collectives, the ends of a pass and the diagnostics have tests of their own.
OTHERS = {"trim", "list_candidates", "propose", "verify_rows", "weigh_rows", "accept_drafts", "collective", "probe"}
OTHERS |= {"summarize_drafts", "summarize_rows"}
OTHERS |= {"mark_launch", "read_memory", "begin_pass", "end_pass"}
OTHERS |= {"gemv_deep", "gemv_cached"}  # which leave by the same lines as gemv


def every_op():
    rng = np.random.default_rng(0)
    head = Matrix(random_weight(Type.Q8_0, 20, 64, rng))
    last_row = Rows(rng.standard_normal((6, 64)), lambda p, x: p.project(x, head, last_row=True))
    small = [ops.row_ops(name) for name in ("load_hidden", "concat", "convolve")]
    return [
        last_row,
        ops.fused_matmuls(),
        ops.rotated_matmuls(),
        ops.experts(rotated=True),
        ops.low_bit_head(),
        ops.experts(),
        ops.attention(),
        ops.attention(2, 1, 512),
        ops.sparse_attention(),
        ops.delta_rule(),
        ops.norms_and_functions(),
        ops.residual_streams(),
        *small,
        VisionCase(),
    ]


def writable_memory(device):
    regions = []
    device.wait()
    for pool in (device.layout.buffers, device.layout.scratch, device.layout.slots):
        for key, size in pool.sizes.items():
            device.staging.queue_read(pool.addresses[key], region := np.empty(size, np.uint8))
            regions.append(region)
    device.wait()
    return [region.tobytes() for region in regions]


def test_no_kernel_writes_without_rows(new_gpu):
    launched = set()
    cached = {"int8_prefill": True, "resident_experts": 0.5, "prefetch_experts": True}
    for rows, variants in itertools.product(every_op(), ({}, cached)):
        device = load(new_gpu(small_tile_rows=16, **variants), rows.programs)
        if isinstance(rows, Rows):
            rows.attach(device)
        device.write(
            device.layout.batch, Batch(Span(3, 0, 2)).table(rows.programs[0].limits)
        )  # with positions to replay
        before = writable_memory(device)
        for calls in (calls for program in rows.programs[:2] for calls in device.layout.calls[program].values()):
            device.driver.replay(device.prepare(calls))
            launched |= {call.kernel for call in calls}
        assert writable_memory(device) == before
    assert launched == set(read_kernels(modules.code_object_path("gfx1201", False))) - OTHERS
