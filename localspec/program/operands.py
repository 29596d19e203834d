"""What ops read and write. Each is a description: a device gives it memory when it loads the programs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from localspec.files.gguf_file import GgufTensor

VERIFY_ROWS = 16
PAGE_TOKENS = 256
MAX_HEAD_SIZE = 256

Vector = NDArray[np.float32]  # a small constant, such as a norm's weight


@dataclass(frozen=True, eq=False)
class Tensor:
    """fp32 activations, [rows of the pass, width], that last only until their last reader has run."""

    width: int


@dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory that lasts between passes. It starts zeroed."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Norm:
    """weight * x / sqrt(mean(x^2) + epsilon)"""

    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class Matrix:
    """x -> weight x + bias, with the weight [outputs, inputs] as the file stores it."""

    weight: GgufTensor
    bias: Vector | None = None

    @property
    def type(self) -> GGMLQuantizationType:
        return self.weight.type

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the first 2 * pairs values of a head: (2i, 2i + 1) if `neighbours`, else (i, i + pairs)."""

    angles: Tensor  # the cosines, then the sines
    neighbours: bool

    @property
    def pairs(self) -> int:
        return self.angles.width // 2


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values, each [page, bytes]. The order within a page is the device's own."""

    page_table: Buffer  # the page of each run of PAGE_TOKENS positions
    keys: Buffer
    values: Buffer
    key_type: GGMLQuantizationType
    value_type: GGMLQuantizationType
    heads: int
    head_size: int


def row_bytes(kind: GGMLQuantizationType, width: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return width // block_values * block_bytes
