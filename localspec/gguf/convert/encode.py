"""fp32 rows to a weight type's bytes.

Q8_0 and Q4_0 give the very bytes of `gguf.quantize`, in fewer passes over memory.
"""

import numpy as np
from gguf import GGMLQuantizationType, quantize
from numpy.typing import NDArray

_BLOCK = 32
_JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def encode(values: NDArray[np.float32], weight_type: GGMLQuantizationType) -> NDArray[np.uint8]:
    """Raises FloatingPointError for a value that is NaN, infinite, or too large for the type."""
    with np.errstate(all="ignore"):
        if weight_type == GGMLQuantizationType.Q8_0:
            return _encode_q8_0(values.reshape(-1, _BLOCK))
        if weight_type == GGMLQuantizationType.Q4_0:
            return _encode_q4_0(values.reshape(-1, _BLOCK))
        if weight_type == GGMLQuantizationType.F16:
            return _encode_f16(values)
    if not np.isfinite(values).all():
        raise FloatingPointError
    return quantize(values, weight_type).view(np.uint8)


def _encode_f16(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    bits = values.astype(np.float16).view(np.uint16)
    if (bits & 0x7FFF).max() >= 0x7C00:
        raise FloatingPointError
    return bits.view(np.uint8)


def _encode_q8_0(blocks: NDArray[np.float32]) -> NDArray[np.uint8]:
    scales = np.abs(_extremes(blocks))
    scales /= 127
    encoded = np.empty((len(blocks), 2 + _BLOCK), np.uint8)
    encoded[:, :2] = _encode_f16(scales)
    scaled = blocks * _inverse(scales)
    # The cast truncates, so adding a signed 0.49999997 first rounds halves away from zero, as C's roundf does.
    halves = scaled.view(np.uint32) & np.uint32(1 << 31)
    halves |= _JUST_UNDER_HALF.view(np.uint32)
    scaled += halves.view(np.float32)
    encoded[:, 2:] = scaled.astype(np.int8).view(np.uint8)
    return encoded


def _encode_q4_0(blocks: NDArray[np.float32]) -> NDArray[np.uint8]:
    scales = _extremes(blocks) / np.float32(-8)
    encoded = np.empty((len(blocks), 2 + _BLOCK // 2), np.uint8)
    encoded[:, :2] = _encode_f16(scales)
    scaled = blocks * _inverse(scales)
    scaled += np.float32(8.5)
    codes = scaled.astype(np.uint8).clip(0, 15).view(np.uint64)  # [blocks, 4]: eight codes a word
    encoded[:, 2:] = (codes[:, :2] | codes[:, 2:] << np.uint64(4)).view(np.uint8)
    return encoded


def _extremes(blocks: NDArray[np.float32]) -> NDArray[np.float32]:
    """[blocks, 1]: each block's first value of the largest magnitude. On short rows argmax is faster than max."""
    columns = np.abs(blocks).view(np.int32).argmax(axis=1)
    extremes: NDArray[np.float32] = blocks.ravel()[columns + np.arange(0, blocks.size, _BLOCK)]
    return extremes[:, None]


def _inverse(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    inverse = np.float32(1) / scales
    inverse[np.isinf(inverse)] = 0
    return inverse
