"""Stored tensors as fp32, through the gguf package's decoders."""

from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufTensor


@cache
def grid_ranks(kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8] | None:
    """An i-quant's codebook, each element as an index into its sorted values. None for other types."""
    decoder = getattr(gguf.quants, kind.name, None)
    if decoder is None or decoder.grid_hex is None:
        return None
    decoder.init_grid()
    return np.array(np.searchsorted(decoder.grid_map, decoder.grid.ravel()), np.uint8)


def decode_rows(tensor: GgufTensor, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
    """A copy of the whole tensor, or of these rows of it."""
    stored = tensor.read().reshape(*tensor.shape[:-1], -1) if rows is None else tensor.read_rows(rows)
    try:
        return np.array(gguf.dequantize(stored, tensor.type), np.float32)
    except NotImplementedError:
        raise LocalspecError(
            f"The tensor {tensor.name} is of type {tensor.type.name}, which cannot be decoded. Use another file."
        ) from None
