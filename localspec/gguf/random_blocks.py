"""Matrices of random valid blocks, since the gguf package cannot quantize most types."""

import functools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from localspec.gguf.reader import GgufTensor

FLOAT_TYPES = [Type.F32, Type.F16, Type.BF16]
# Where a block keeps its f16 scales. Every other byte may hold anything.
_F16_SCALE_OFFSETS = {
    Type.Q8_0: [0],
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
    Type.IQ4_XS: [0],
    Type.IQ3_S: [0],
    Type.IQ3_XXS: [0],
    Type.IQ2_XXS: [0],
    Type.IQ2_XS: [0],
    Type.IQ2_S: [0],
    Type.IQ1_S: [0],
}
WEIGHT_TYPES = [*FLOAT_TYPES, *_F16_SCALE_OFFSETS, Type.IQ1_M, Type.MXFP4, Type.NVFP4]

_CALIBRATION_VALUES = 1 << 16


def random_weight(
    kind: Type, outputs: int, inputs: int, rng: np.random.Generator, fill: int | None = None
) -> GgufTensor:
    """A matrix of unit gain: its values have about zero mean and a standard deviation of about 1 / sqrt(inputs).

    `fill` gives one value to every byte of a block but its floating-point scales, for the extremes of a type.
    """
    block_values, _ = gguf.GGML_QUANT_SIZES[kind]
    if inputs % block_values:
        raise ValueError(f"a row of {inputs} values is not made of whole {kind.name} blocks")
    blocks = random_blocks(kind, outputs * inputs // block_values, inputs**-0.5, rng, fill)
    return GgufTensor(kind.name, kind, (outputs, inputs), blocks.ravel())


def random_blocks(
    kind: Type, count: int, deviation: float, rng: np.random.Generator, fill: int | None = None
) -> NDArray[np.uint8]:
    """[count, bytes in a block]. A block of a floating-point type is one value."""
    if kind in FLOAT_TYPES:
        values = rng.standard_normal((1, count), np.float32) * np.float32(deviation)
        return gguf.quantize(values, kind).view(np.uint8).reshape(count, -1)
    return _scaled_blocks(kind, count, deviation / _deviation_at_unit_scale(kind), rng, fill)


@functools.cache
def _deviation_at_unit_scale(kind: Type) -> float:
    count = _CALIBRATION_VALUES // gguf.GGML_QUANT_SIZES[kind][0]
    return float(gguf.dequantize(_scaled_blocks(kind, count, 1, np.random.default_rng(0), None), kind).std())


def _scaled_blocks(
    kind: Type, count: int, scale: float, rng: np.random.Generator, fill: int | None
) -> NDArray[np.uint8]:
    shape = (count, gguf.GGML_QUANT_SIZES[kind][1])
    blocks = rng.integers(0, 256, shape, np.uint8) if fill is None else np.full(shape, fill, np.uint8)

    def magnitudes(columns: int) -> NDArray[np.float64]:
        return scale * rng.uniform(0.4, 1.6, (count, columns))

    def f16_scales() -> NDArray[np.float16]:
        return np.array(magnitudes(1) * rng.choice([-1, 1], (count, 1)), np.float16)

    if kind == Type.MXFP4:
        blocks[:, :1] = 127 + np.round(np.log2(magnitudes(1)))
    elif kind == Type.NVFP4:
        blocks[:, :4] = _nearest_e4m3(magnitudes(4))
    elif kind == Type.IQ1_M:  # its f16 is spread over the top nibbles of the last four 16-bit words, lowest first
        nibbles = f16_scales().view(np.uint16) >> np.array([0, 4, 8, 12], np.uint16) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for at in _F16_SCALE_OFFSETS[kind]:
            blocks[:, at : at + 2] = f16_scales().view(np.uint8)
    return blocks


def _nearest_e4m3(magnitudes: NDArray[np.float64]) -> NDArray[np.intp]:
    """Never 0 or 0x7F, both of which read as zero."""
    exponents, mantissas = np.divmod(np.arange(1, 0x7F), 8)
    values = np.where(exponents == 0, mantissas * 2.0**-9, (1 + mantissas / 8) * 2.0 ** (exponents - 7))
    return 1 + np.searchsorted((values[:-1] + values[1:]) / 2, magnitudes)
