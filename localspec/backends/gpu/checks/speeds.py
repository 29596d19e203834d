"""Programs that repeat a matmul of one of the 27B's shapes, for timing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from localspec.backends.gpu import packing
from localspec.backends.gpu.checks.cases.rows import as_tensor
from localspec.gguf.random_blocks import WEIGHT_TYPES, random_weight
from localspec.gguf.reader import GgufTensor
from localspec.program import ops
from localspec.program.operands import PANEL_ROWS, Buffer, Matrix, RMSNorm, Table, Tensor
from localspec.program.recorder import Program

ROWS = 8


@dataclass(frozen=True)
class Shape:
    role: str
    outputs: int
    inputs: int
    normed: bool = False  # else it adds to the residual stream
    gated: bool = False
    cycled_bytes: int = 3 * 64 << 20  # three times the Infinity Cache, so each weight is evicted before its next use


GATE_AND_UP = Shape("gate and up", 17408, 5120, normed=True, gated=True)
DOWN = Shape("down", 5120, 17408)
MIXER_OUTPUT = Shape("a mixer's output", 5120, 6144)


def matmuls() -> Iterator[tuple[Type, Shape]]:
    """The feed-forward's, which hold most of the weights, in every layout. The others in their usual types."""
    for layout in dict.fromkeys(map(packing.layout_of, WEIGHT_TYPES)):
        yield layout, GATE_AND_UP
        yield layout, DOWN
    for kind in (Type.Q5_K, Type.MXFP4):
        yield kind, Shape("DeltaNet's input", 16480, 5120, normed=True)
        yield kind, Shape("attention's input", 14336, 5120, normed=True)
        yield kind, MIXER_OUTPUT
    yield Type.Q6_K, Shape("head", 248320, 5120, normed=True)


def repeated_panel(kind: Type, outputs: int, inputs: int) -> GgufTensor:
    """A matrix that is quick to make, and as slow to read as any."""
    panel = random_weight(kind, PANEL_ROWS, inputs, np.random.default_rng(0))
    return GgufTensor("timed", kind, (outputs, inputs), np.resize(panel.data, outputs * panel.data.size // PANEL_ROWS))


def matmul_chain(kind: Type, shape: Shape, most_rows: int, turns: int) -> Program:
    """Cycles `turns` times through copies of the matrix that fill the shape's cycled_bytes."""
    rng, weight = np.random.default_rng(0), repeated_panel(kind, shape.outputs, shape.inputs)
    size = packing.packed_bytes(Matrix(weight).source) * (1 + shape.gated)

    x, out = Tensor(shape.inputs), Tensor(shape.outputs)
    norm = RMSNorm(np.ones(shape.inputs, np.float32), 1e-6) if shape.normed else None

    def on_new_weights() -> ops.Op:
        if shape.gated:
            return ops.Swiglu(x, norm, Matrix(replace(weight)), Matrix(replace(weight)), out)
        return ops.Project(x, norm, (Matrix(replace(weight)),), None if norm else x, False, False, out)

    zeros = Buffer("tokens", np.dtype(np.int32), (most_rows,))
    embed = ops.Embed(zeros, Table(as_tensor(rng.standard_normal((1, shape.inputs)))), -1, x)
    return Program((embed, *[on_new_weights() for _ in range(math.ceil(shape.cycled_bytes / size))] * turns), most_rows)
