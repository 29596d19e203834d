"""Matrices of random valid blocks, since the gguf package cannot quantize most types."""

import gguf
import numpy as np

from localspec.files.gguf_file import GgufTensor

Type = gguf.GGMLQuantizationType
FLOAT_TYPES = [Type.F32, Type.F16, Type.BF16]
# Where a block keeps its f16 scales. Every other byte may hold anything.
HALVES_AT = {
    Type.Q8_0: [0],
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
}
WEIGHT_TYPES = [*FLOAT_TYPES, *HALVES_AT]


def random_weight(kind, outputs, inputs, rng, fill=None):
    """`fill` gives every code byte one value, for the extremes of a type."""
    if kind in FLOAT_TYPES:
        data = gguf.quantize(rng.standard_normal((outputs, inputs), np.float32), kind).view(np.uint8)
    else:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        data = rng.integers(0, 256, (outputs * inputs // block_values, block_bytes), np.uint8)
        if fill is not None:
            data[:] = fill
        for at in HALVES_AT[kind]:
            scales = rng.uniform(0.002, 0.01, (len(data), 1)) * rng.choice([-1, 1], (len(data), 1))
            data[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return GgufTensor(kind.name, kind, (outputs, inputs), data.ravel())
