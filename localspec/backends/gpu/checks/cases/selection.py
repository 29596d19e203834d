"""The cases of a self-test. Between them they launch every kernel, with every weight type and cache type."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.checks.cases import ops
from localspec.backends.gpu.checks.cases.kinds import (
    BYTES_LIMIT,
    F16_LIMIT,
    FP32_LIMIT,
    QUANTIZED_CACHE_LIMIT,
    Case,
    DecodeCase,
    LastRowsCase,
    RowsCase,
    SamplingCase,
    SequencesCase,
    VisionCase,
)
from localspec.gguf.random_blocks import WEIGHT_TYPES
from localspec.gguf.reader import GgufTensor
from localspec.program.operands import MAX_DECODE_ROWS, Activation

_MOST_SEGMENTS = 4
_ACTIVATION = Activation(1.6, 0.07, 1.5, 0.5)  # with every term at work

INT8_GROUP = "8-bit matmul"  # the cases that run with int8 prefill
EXPERT_CACHE_GROUP = "expert cache"  # those that run with the experts in the host's memory
CACHE_TYPES = (("q8_0", "q5_1"), ("q5_1", "q4_0"), ("q4_0", "q8_0"), ("f16", "f16"))  # of keys and of values


def every_case(
    any_weights: ops.Weights, kinds: Sequence[Type] = WEIGHT_TYPES, caches: Sequence[tuple[str, str]] = CACHE_TYPES
) -> list[Case]:
    """With only these types of weights, and of keys and values."""

    def weights(kind: Type, outputs: int, inputs: int, rng: np.random.Generator) -> GgufTensor:
        if kind not in kinds:
            fitting = [each for each in kinds if inputs % GGML_QUANT_SIZES[each][0] == 0] or [Type.F32]
            kind = fitting[kind % len(fitting)]
        return any_weights(kind, outputs, inputs, rng)

    cases: list[Case] = [
        *(
            RowsCase("embedding and matmul", kind.name, F16_LIMIT, ops.matmul(kind, weights), batched=True)
            for kind in kinds
        ),
        RowsCase("fused matmuls", "mixed types", F16_LIMIT, ops.fused_matmuls(weights), batched=True),
        RowsCase(
            "fused matmuls", "growing rows", F16_LIMIT, ops.growing_rows(weights), (MAX_DECODE_ROWS,), batched=True
        ),
        RowsCase("fused matmuls", "a feed-forward", F16_LIMIT, ops.feed_forward(weights, _ACTIVATION), batched=True),
        RowsCase("experts", "3 of 7", F16_LIMIT, ops.experts(weights, rows=19), batched=True),
        RowsCase(
            "experts", "with biases", F16_LIMIT, ops.experts(weights, rows=19, activation=_ACTIVATION), batched=True
        ),
        RowsCase(
            EXPERT_CACHE_GROUP, "4 slots for 7", F16_LIMIT, ops.experts(weights, rows=19), (17, 1, 1), batched=True
        ),
        RowsCase("rotations", "fused matmuls", F16_LIMIT, ops.rotated_matmuls(weights), batched=True),
        RowsCase("rotations", "experts", F16_LIMIT, ops.experts(weights, rows=19, rotated=True), batched=True),
        RowsCase(INT8_GROUP, "rotated", 2 * BYTES_LIMIT, ops.rotated_matmuls(weights), steady_from=None),
    ]
    launches = -(-len(kinds) // _MOST_SEGMENTS)
    for together in (kinds[first::launches] for first in range(launches)):
        name = ", ".join(kind.name for kind in together)
        in_int8 = ops.side_by_side(together, weights, ops.SMALL_TILE_ROWS, 51, 768)
        in_f16 = ops.side_by_side(together, weights, ops.LARGE_TILE_ROWS, 115, 256)
        cases.append(RowsCase(INT8_GROUP, name, BYTES_LIMIT, in_int8, steady_from=None))
        cases.append(RowsCase("matmul of many rows", name, F16_LIMIT, in_f16, steady_from=None))
    fused = ops.fused_matmuls(weights, ops.LARGE_TILE_ROWS)
    cases.append(RowsCase("matmul of many rows", "fused", F16_LIMIT, fused, steady_from=None))
    for name, rows in (("fused", ops.SMALL_TILE_ROWS), ("fused, of many rows", ops.LARGE_TILE_ROWS)):
        cases.append(RowsCase(INT8_GROUP, name, 2 * BYTES_LIMIT, ops.fused_matmuls(weights, rows), steady_from=None))
    for cache in caches:
        name, limit = " and ".join(cache), F16_LIMIT if cache == ("f16", "f16") else QUANTIZED_CACHE_LIMIT
        # Many heads leave each only a few splits, so that a workgroup takes several chunks, and prefetches them.
        many, gated = ops.attention(32, 32, 32, cache=cache), ops.attention(2, 1, 256, cache=cache, gated=True)
        cases.append(RowsCase("attention", name, limit, many, (200, 7), steady_from=250))
        cases.append(RowsCase("attention", f"{name}, gated", limit, gated, (200, 7), steady_from=250))
        wide = ops.attention(2, 1, 512, 256, cache=cache, keys_as_values=True)
        cases.append(RowsCase("attention", f"{name}, heads of 512", limit, wide, (200, 7), steady_from=250))
        cases.append(RowsCase("sparse attention", name, limit, ops.sparse_attention(cache), (200, 7), steady_from=250))
        if cache == caches[-1]:
            scaled: dict[str, Any] = {"gain": 0.6, "temperature_scale": 0.1, "temperature_length": 50}
            sinks = ops.attention(cache=cache, sinks=np.linspace(-2, 6, 4, dtype=np.float32), **scaled)
            cases.append(RowsCase("attention", f"{name}, scaled, with sinks", limit, sinks, (200, 7), steady_from=250))
            sparse = ops.sparse_attention(cache, 2, 3, slots=3)
            cases.append(SequencesCase("sparse attention", f"{name}, three sequences", limit, sparse))
            several = ops.attention(20, 1, 32, cache=cache, slots=3)
            cases.append(SequencesCase("attention", f"{name}, three sequences", limit, several))
    if ("f16", "f16") in caches:
        windowed = ops.attention(3, 1, 80, 40, True, window=40, causal=False)
        cases.append(RowsCase("attention", "f16, in a window", F16_LIMIT, windowed, (200, 7), steady_from=None))
    cases += [
        RowsCase("DeltaNet", "heads of 128", FP32_LIMIT, ops.delta_rule(1, 2, 128), (1, 50, 7)),
        RowsCase(
            "DeltaNet", "heads of 96", FP32_LIMIT, ops.delta_rule(1, 1, 96, taps=2, sigmoid_gate=True), (1, 50, 7)
        ),
        RowsCase("DeltaNet", "halved heads", FP32_LIMIT, ops.delta_rule(3, 33, positions=130), steady_from=None),
        SequencesCase("DeltaNet", "three sequences", FP32_LIMIT, ops.delta_rule(1, 2, slots=3)),
        RowsCase("norms and functions", "three streams", FP32_LIMIT, ops.norms_and_functions(), (8, 1, 5)),
        RowsCase("residual streams", "every op", FP32_LIMIT, ops.residual_streams(), (1, 50, 7)),
        SequencesCase("residual streams", "three sequences", FP32_LIMIT, ops.residual_streams(64, slots=3)),
    ]
    for name in ("load_hidden", "concat", "convolve"):
        cases.append(RowsCase("drafters' ops", name, FP32_LIMIT, ops.row_ops(name), (8, 1, 5), steady_from=None))
    makers = {
        "attention": ops.attention(2, 1, 128, cache=caches[0], gated=True) if caches else None,
        "DeltaNet": ops.delta_rule(1, 2, 64),
        "experts": ops.experts(weights, rows=19),
        "convolve": ops.row_ops("convolve"),
        "a norm": ops.norms_and_functions(),
        "residual streams": ops.residual_streams(),
    }
    for name, maker in makers.items():
        if maker:
            limit = QUANTIZED_CACHE_LIMIT if name == "attention" else F16_LIMIT
            cases.append(DecodeCase("rows for the GEMV", f"from {name}", limit, maker.projected()))
    cases.append(RowsCase("drafters' ops", "a low-bit head", F16_LIMIT, ops.low_bit_head(), (2, 1), steady_from=None))
    return [*cases, VisionCase(), LastRowsCase(), SamplingCase(301, copies=3), SamplingCase(8300)]
