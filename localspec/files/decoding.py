"""Stored tensors as fp32, through the gguf package's decoders."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.files.gguf_file import GgufTensor


def decode_rows(tensor: GgufTensor, rows: NDArray[Any] | None = None) -> NDArray[np.float32]:
    """A copy of the whole tensor, or of these rows of it."""
    stored = tensor.data.reshape(*tensor.shape[:-1], -1)
    try:
        return np.array(gguf.dequantize(stored if rows is None else stored[rows], tensor.type), np.float32)
    except NotImplementedError:
        raise LocalspecError(
            f"The tensor {tensor.name} is of type {tensor.type.name}, which cannot be decoded. Use another file."
        ) from None
