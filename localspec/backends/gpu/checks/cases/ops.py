"""One op each, on seeded inputs. `spoil` names the rows that are to be NaN."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu.checks.cases.rows import Rows, as_tensor
from localspec.gguf.dequantize import decode_rows
from localspec.gguf.random_blocks import random_weight
from localspec.gguf.reader import GgufTensor
from localspec.program.cache_layout import CacheLayout
from localspec.program.draft_head import DraftHead
from localspec.program.operands import DRAFT_HEAD_PICKS, Matrix, Recurrence, Ring, RMSNorm, Rope, Tensor, Vector
from localspec.program.recorder import Recorder

Weights = Callable[[Type, int, int, np.random.Generator], GgufTensor]

ATTENTION_POSITIONS = 275  # past the end of the first page, and of several chunks
DELTA_POSITIONS = 80
SMALL_TILE_ROWS, LARGE_TILE_ROWS = 66, 130  # with either tile of the GEMM, a wave then has a second 16 rows


def decoded_weight(kind: Type, outputs: int, inputs: int, rng: np.random.Generator) -> GgufTensor:
    """The values of random_weight in fp32, as the gguf package decodes them."""
    return as_tensor(decode_rows(random_weight(kind, outputs, inputs, rng)))


def matmul(kind: Type, weights: Weights = random_weight) -> Rows:
    """The rows are embeddings of the same type. Their width gives some waves two turns, and ends oddly if it can."""
    rng, width = np.random.default_rng(0), 768 - 32 * (GGML_QUANT_SIZES[kind][0] <= 32)
    matrix = Matrix(weights(kind, 51, width, rng))
    return Rows(weights(kind, SMALL_TILE_ROWS, width, rng), lambda p, x: p.project(x, matrix))


def growing_rows(weights: Weights = random_weight) -> Rows:
    """Their scales fall, or rise, along them. They are longer than the 8,192 columns whose squares are read at once."""
    rng, rows, width = np.random.default_rng(9), 50, 8448
    matrix, norm = Matrix(weights(Type.Q8_0, 16, width, rng)), RMSNorm(_near_one(rng, width), 1e-5)
    x = rng.standard_normal((rows, width)) * np.geomspace(np.geomspace(1e-9, 1e9, rows), 1, width, axis=1)
    x[::2, -256:] *= 1000
    return Rows(x, lambda p, x: p.project(x, matrix, norm=norm))


def feed_forward(weights: Weights = random_weight) -> Rows:
    """In decoding each matmul writes the rows of the next in f16."""
    rng, width, hidden = np.random.default_rng(10), 256, 256
    first, gate, up = (Matrix(weights(Type.Q4_K, each, width, rng)) for each in (width, hidden, hidden))
    down, norm = Matrix(weights(Type.Q8_0, width, hidden, rng)), RMSNorm(_near_one(rng, width), 1e-5)

    def function(p: Recorder, x: Tensor) -> Tensor:
        x = p.project(x, first, add_to=x)
        return p.project(p.swiglu(x, gate, up, norm=norm), down, add_to=x)

    return Rows(rng.standard_normal((50, width)) * np.resize([1e-5, 1, 1e6], (50, 1)), function)


def side_by_side(kinds: Sequence[Type], weights: Weights, rows: int, outputs: int, width: int) -> Rows:
    """If the 8-bit matmul did not mix columns, the rows' outlier would take most of the range."""
    rng = np.random.default_rng(8)
    segments, x = [Matrix(weights(kind, outputs, width, rng)) for kind in kinds], rng.standard_normal((rows, width))
    x[:, 77] *= 20
    return Rows(x, lambda p, x: p.project(x, segments))


def fused_matmuls(weights: Weights = random_weight, rows: int = SMALL_TILE_ROWS) -> Rows:
    """Segments of several types with a norm, biases and a residual, and then a gated pair, on rows of many sizes."""
    rng, width = np.random.default_rng(5), 256

    def matrix(kind: Type, outputs: int) -> Matrix:
        return Matrix(weights(kind, outputs, width, rng), _near_one(rng, outputs))

    segments = [matrix(*each) for each in ((Type.Q4_K, 70), (Type.F16, 7), (Type.IQ4_XS, 128), (Type.Q8_0, 51))]
    gate, up, norm = matrix(Type.Q5_K, 75), matrix(Type.MXFP4, 75), RMSNorm(_near_one(rng, width), 1e-5)
    x = rng.standard_normal((rows, width)) * np.resize([1e-2, 1, 1e6], (rows, 1))
    return Rows(x, lambda p, x: p.swiglu(p.project(x, segments, norm=norm, add_to=x), gate, up, norm=norm))


def heads(rng: np.random.Generator, panels: int = 40) -> tuple[Matrix, Matrix]:
    """An output head and its draft head.

    DRAFT_HEAD_PICKS of the panels are so much the largest that they are picked, and the others' error is lost.
    """
    sizes = np.where(rng.permutation(panels) < DRAFT_HEAD_PICKS, 1, 1e-3).repeat(64)
    head = Matrix(as_tensor(rng.standard_normal((sizes.size, 256)) * sizes[:, None]))
    return head, replace(head, weight=DraftHead.of(head.weight))


def low_bit_head(panels: int = 40, last_row: bool = False) -> Rows:
    head, draft_head = heads(rng := np.random.default_rng(7), panels)
    x = rng.standard_normal((3, head.source.inputs))
    return Rows(x, lambda p, x: p.project(x, head, last_row=last_row, draft_head=draft_head))


def experts(
    weights: Weights = random_weight,
    kinds: tuple[Type, Type] = (Type.Q4_K, Type.MXFP4),
    shared: bool = True,
    rows: int = 40,
    spoil: Sequence[int] = (),
) -> Rows:
    rng, count, width, hidden = np.random.default_rng(3), 7, 256, 96

    def matrix(kind: Type, outputs: int, inputs: int) -> Matrix:
        weight = replace(weights(kind, count * outputs, inputs, rng), shape=(count, outputs, inputs))
        return Matrix(weight, scales=rng.uniform(0.5, 2, count).astype(np.float32))

    fused, down = matrix(kinds[0], 2 * hidden, width), matrix(kinds[1], width, hidden)
    gate, up = (replace(fused, rows=range(first, first + hidden)) for first in (0, hidden))
    router = Matrix(weights(Type.F16, count + shared, width, rng))
    norm, x = RMSNorm(rng.uniform(0.5, 2, width).astype(np.float32), 1e-6), rng.standard_normal((rows, width))
    x[list(spoil)] = np.nan

    def function(p: Recorder, x: Tensor) -> Tensor:
        return p.experts(x, p.project(x, router), 3, gate, up, down, norm=norm, shared=x if shared else None)

    return Rows(x, function)


def attention(
    heads: int = 4,
    kv_heads: int = 2,
    size: int = 32,
    pairs: int = 16,
    neighbours: bool = False,
    cache: tuple[str, str] = ("f16", "f16"),
    spoil: Sequence[int] = (),
    slots: int = 1,
    **kind: Any,
) -> Rows:
    """`kind` goes to Recorder.attend."""
    rng = np.random.default_rng(1)
    x = rng.standard_normal((ATTENTION_POSITIONS, (heads * (1 + kind.get("gated", 0)) + 2 * kv_heads) * size))
    x[list(spoil)] = np.nan
    q_norm, k_norm = (RMSNorm((1.5 + 0.2 * rng.standard_normal(size)).astype(np.float32), 1e-6) for _ in range(2))
    layout = CacheLayout(slots * ATTENTION_POSITIONS, *cache, slots)
    layer = layout.add_layer(kv_heads, size, kind.get("window", 0))

    def function(p: Recorder, x: Tensor) -> Tensor:
        rope = Rope(p.rope_angles(np.geomspace(1, 1e-4, pairs, dtype=np.float32), 1.1), neighbours)
        p.write_kv(x, layer, rope, norm=k_norm)
        return p.attend(x, heads, layer, rope, norm=q_norm, **kind)

    return Rows(x, function, layout)


def delta_rule(
    key_heads: int = 2,
    heads: int = 4,
    size: int = 32,
    taps: int = 4,
    spoil: Sequence[int] = (),
    slots: int = 1,
    positions: int = DELTA_POSITIONS,
) -> Rows:
    layout = CacheLayout(1, slots=slots)
    layer, x = delta_layer(layout, key_heads, heads, size, taps, positions)
    x[5, -1], x[list(spoil)] = 100, np.nan  # softplus must not overflow
    return Rows(x, lambda p, x: p.delta_rule(x, layer), layout)


def delta_layer(
    layout: CacheLayout, key_heads: int, heads: int, size: int, taps: int, positions: int
) -> tuple[Recurrence, Vector]:
    """And its inputs."""
    rng, channels = np.random.default_rng(2), (2 * key_heads + heads) * size

    def noise(*shape: int) -> Vector:
        return rng.standard_normal(shape, np.float32)

    state = layout.add_state("state", heads, size * size)
    records = layout.add_ring("records", taps + 31, channels + 2 * heads, tail=taps - 1)
    rates, norm = -np.exp(noise(heads) - 2), RMSNorm(1 + 0.2 * noise(size), 1e-6)
    layer = Recurrence(key_heads, heads, size, noise(taps, channels), rates, noise(heads), norm, state, records)
    return layer, noise(positions, channels + heads * size + 2 * heads)


def row_ops(name: str) -> Rows:
    """The small ops of the attached drafters: recall, join or convolve."""
    rng, width = np.random.default_rng(4), 96
    x, base = rng.standard_normal((21, width)), rng.standard_normal((3, width), np.float32)
    first, second = (RMSNorm(rng.uniform(0.5, 2, width).astype(np.float32), 1e-6) for _ in range(2))

    def load_hidden(p: Recorder, x: Tensor) -> Tensor:
        ring = Ring.of("ring", 9, 2 * width)
        p.save_hidden(x, ring, norm=first)
        p.save_hidden(x, ring, column=width)
        return p.load_hidden(ring, lag=1)

    functions: dict[str, Callable[[Recorder, Tensor], Tensor]] = {
        "load_hidden": load_hidden,
        "concat": lambda p, x: p.concat(x, first, p.convolve(x, base, x, 0, 32), second),
        "convolve": lambda p, x: p.convolve(x, base, x, 18, 16, norm=first, add_to=x),
    }
    return Rows(x, functions[name])


def _near_one(rng: np.random.Generator, size: int) -> Vector:
    return (1 + 0.3 * rng.standard_normal(size)).astype(np.float32)
