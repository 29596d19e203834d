"""Random weights at the speed of a disk. Every matrix has unit gain, so activations stay small at any depth."""

import math
import re
from collections.abc import Iterator

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from localspec.gguf.random_blocks import random_blocks

_RUN_VALUES = 256  # whole blocks of every type, and a divisor of every matrix
_POOL_RUNS = 1 << 12
_CHUNK_RUNS = 1 << 13


class Filler:
    """Draws each run of a matrix from a small pool. Rows still differ, as each is another combination of runs."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._pools: dict[tuple[GGMLQuantizationType, int], NDArray[np.uint8]] = {}

    def chunks(self, name: str, shape: tuple[int, ...], kind: GGMLQuantizationType) -> Iterator[memoryview]:
        if kind == GGMLQuantizationType.F32:
            yield _small_tensor(name, self._rng.standard_normal(shape)).astype(np.float32).data
            return
        pool, runs = self._pool(kind, shape[-1]), math.prod(shape) // _RUN_VALUES
        for start in range(0, runs, _CHUNK_RUNS):
            yield pool.take(self._rng.integers(_POOL_RUNS, size=min(_CHUNK_RUNS, runs - start)), axis=0).data

    def _pool(self, kind: GGMLQuantizationType, inputs: int) -> NDArray[np.uint8]:
        if (kind, inputs) not in self._pools:
            count = _POOL_RUNS * _RUN_VALUES // GGML_QUANT_SIZES[kind][0]
            self._pools[kind, inputs] = random_blocks(kind, count, inputs**-0.5, self._rng).reshape(_POOL_RUNS, -1)
        return self._pools[kind, inputs]


def _small_tensor(name: str, noise: NDArray[np.float64]) -> NDArray[np.float64]:
    if name.endswith("paro_pairs"):
        return noise.argsort().astype(noise.dtype)
    if "norm" in name or name.endswith("paro_scales") or re.search(r"ln\d?\.weight", name):
        return 1 + 0.1 * noise
    if name.endswith("ssm_a"):
        return -np.exp(noise - 1.5)  # negative, so that the state decays
    if name.endswith("ssm_dt.bias"):
        return noise - 1.5
    return 0.5 * noise  # a convolution's taps, a bias, an angle or a position table
