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
from localspec.program.operands import (
    DRAFT_HEAD_PICKS,
    SILU,
    Activation,
    Matrix,
    Recurrence,
    Ring,
    RMSNorm,
    Rope,
    Tensor,
    Vector,
)
from localspec.program.ops import Function
from localspec.program.recorder import Recorder
from localspec.program.rotation import GROUP, ROUNDS, Rotation, pack_rotation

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


def feed_forward(weights: Weights = random_weight, activation: Activation = SILU) -> Rows:
    """In decoding each matmul writes the rows of the next in f16."""
    rng, width, hidden = np.random.default_rng(10), 256, 256
    first, gate, up = (Matrix(weights(Type.Q4_K, each, width, rng)) for each in (width, hidden, hidden))
    down, norm = Matrix(weights(Type.Q8_0, width, hidden, rng)), RMSNorm(_near_one(rng, width), 1e-5)

    def function(p: Recorder, x: Tensor) -> Tensor:
        x = p.project(x, first, add_to=x)
        return p.project(p.swiglu(x, gate, up, norm=norm, activation=activation), down, add_to=x)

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


def rotation(rng: np.random.Generator, width: int) -> Rotation:
    columns = np.broadcast_to(np.arange(GROUP), (width // GROUP, ROUNDS, GROUP))
    angles = rng.uniform(-np.pi, np.pi, columns[..., ::2].shape)
    return pack_rotation(rng.uniform(0.5, 1.5, (width // GROUP, GROUP)), rng.permuted(columns, axis=2), angles)


def rotated_matmuls(weights: Weights = random_weight, rows: int = SMALL_TILE_ROWS) -> Rows:
    """A gated pair with a rotation each, and then segments of which one has none."""
    rng, width, hidden = np.random.default_rng(11), 256, 256

    def matrix(outputs: int, inputs: int) -> Matrix:
        return Matrix(weights(Type.Q4_1, outputs, inputs, rng), rotation=rotation(rng, inputs))

    gate, up, norm = matrix(hidden, width), matrix(hidden, width), RMSNorm(_near_one(rng, width), 1e-5)
    segments = [matrix(70, hidden), replace(matrix(7, hidden), rotation=None), matrix(51, hidden)]
    x = rng.standard_normal((rows, width)) * np.resize([1e-2, 1, 1e6], (rows, 1))
    return Rows(x, lambda p, x: p.project(p.swiglu(x, gate, up, norm=norm), segments))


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
    activation: Activation = SILU,
    rotated: bool = False,
) -> Rows:
    """With another activation, the experts have biases too."""
    rng, count, width, hidden = np.random.default_rng(3), 7, 256, GROUP if rotated else 96

    def matrix(kind: Type, outputs: int, inputs: int) -> Matrix:
        weight = replace(weights(kind, count * outputs, inputs, rng), shape=(count, outputs, inputs))
        bias = None if activation is SILU else rng.standard_normal((count, outputs), np.float32)
        scales = rng.uniform(0.5, 2, count).astype(np.float32)
        return Matrix(weight, bias, scales, rotation=rotation(rng, inputs) if rotated else None)

    fused, down = matrix(kinds[0], 2 * hidden, width), matrix(kinds[1], width, hidden)
    gate, up = (fused.picked(range(first, first + hidden)) for first in (0, hidden))
    router = Matrix(weights(Type.F16, count + shared, width, rng))
    norm, x = RMSNorm(rng.uniform(0.5, 2, width).astype(np.float32), 1e-6), rng.standard_normal((rows, width))
    x[list(spoil)] = np.nan

    def function(p: Recorder, x: Tensor) -> Tensor:
        return p.experts(
            x, p.project(x, router), 3, gate, up, down, norm=norm, shared=x if shared else None, activation=activation
        )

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
    keys_as_values: bool = False,
    **kind: Any,
) -> Rows:
    """`kind` goes to Recorder.attend. Keys that are also the values get a norm as those."""
    rng, kv_parts = np.random.default_rng(1), 2 - keys_as_values
    x = rng.standard_normal((ATTENTION_POSITIONS, (heads * (1 + kind.get("gated", 0)) + kv_parts * kv_heads) * size))
    x[list(spoil)] = np.nan
    q_norm, k_norm = (RMSNorm((1.5 + 0.2 * rng.standard_normal(size)).astype(np.float32), 1e-6) for _ in range(2))
    layout = CacheLayout(slots * ATTENTION_POSITIONS, *cache, slots)
    layer = layout.add_draft_layer(kv_heads, size, kind.get("window", 0))

    def function(p: Recorder, x: Tensor) -> Tensor:
        rope = Rope(p.rope_angles(np.geomspace(1, 1e-4, pairs, dtype=np.float32), 1.1), neighbours)
        p.write_kv(
            x, layer, rope, norm=k_norm, keys_as_values=keys_as_values, value_norm=q_norm if keys_as_values else None
        )
        return p.attend(x, heads, layer, rope, norm=q_norm, **kind)

    return Rows(x, function, layout)


def sparse_attention(
    cache: tuple[str, str] = ("f16", "f16"), block_size: int = 4, budget: int = 11, slots: int = 1
) -> Rows:
    """Two heads leave a quarter of the scores tied at 0."""
    rng, heads, kv_heads, size, index_heads, index_size, pairs = np.random.default_rng(11), 6, 2, 64, 2, 48, 16
    index_width = (index_heads + 1) * index_size
    x = rng.standard_normal((ATTENTION_POSITIONS, (heads + 2 * kv_heads) * size))
    layout = CacheLayout(slots * ATTENTION_POSITIONS, *cache, slots)
    layer, index = layout.add_layer(kv_heads, size), layout.add_index(index_heads, index_size, pairs, block_size)
    q_norm, k_norm = (RMSNorm(_near_one(rng, index_size), 1e-6) for _ in range(2))

    def function(p: Recorder, x: Tensor) -> Tensor:
        rope = Rope(p.rope_angles(np.geomspace(1, 1e-4, pairs, dtype=np.float32), 1.0), False)
        rows = p.concat(p.columns(x, range(5, 5 + index_width)), None, rope.angles, None)
        p.write_index(rows, index, k_norm)
        selection = p.select_blocks(rows, index, q_norm, budget)
        p.write_kv(x, layer, rope)
        return p.attend(x, heads, layer, rope, selection=selection)

    return Rows(x, function, layout)


def delta_rule(
    key_heads: int = 2,
    heads: int = 4,
    size: int = 32,
    taps: int = 4,
    spoil: Sequence[int] = (),
    slots: int = 1,
    positions: int = DELTA_POSITIONS,
    sigmoid_gate: bool = False,
) -> Rows:
    layout = CacheLayout(1, slots=slots)
    layer, x = delta_layer(layout, key_heads, heads, size, taps, positions)
    x[5, -1], x[list(spoil)] = 100, np.nan  # softplus must not overflow
    return Rows(x, lambda p, x: p.delta_rule(x, replace(layer, sigmoid_gate=sigmoid_gate)), layout)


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


def norms_and_functions(size: int = 576) -> Rows:
    """Each stream takes more than one workgroup."""
    rng, streams = np.random.default_rng(12), 3
    norm = RMSNorm(_near_one(rng, streams * size), 1e-6)
    x = (rng.standard_normal((21, streams, size)) * [[0.01], [1], [30]]).reshape(21, -1)

    def function(p: Recorder, x: Tensor) -> Tensor:
        joined = p.concat(p.columns(x, range(3, 67), Function.SILU), None, p.columns(x, range(64, x.width)), None)
        capped = p.softcap(p.normalize(joined, norm, streams=streams), 3.0)
        return p.normalize(x, norm, add_to=p.normalize(capped, None, add_to=capped), scale=0.7)

    return Rows(x, function)


def residual_streams(size: int = 544, slots: int = 1) -> Rows:
    rng, streams, layout = np.random.default_rng(13), 3, CacheLayout(1, slots=slots)
    x, weights = (rng.standard_normal((rows, streams * size), np.float32) for rows in (DELTA_POSITIONS, 4))
    recent = layout.add_history("recent", streams * size, 9)

    def function(p: Recorder, x: Tensor) -> Tensor:
        mean = p.mix_streams(x, streams)
        added = p.add_to_streams(mean, streams, x, p.add_to_streams(mean, streams))
        return p.mix_streams(p.dilated_conv(p.gate_streams(mean, x, added), weights, 3, recent, added), streams, x)

    return Rows(x, function, layout)


def _near_one(rng: np.random.Generator, size: int) -> Vector:
    return (1 + 0.3 * rng.standard_normal(size)).astype(np.float32)
