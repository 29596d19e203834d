"""The vision tower of Qwen3.5 and later, from an mmproj file: a ViT over patches, and a merger of each 2 x 2."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType

from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufFile, GgufTensor
from localspec.models.weights import MAX_HEADS, Weights
from localspec.program.operands import HEAD_PART, KVLayer, Matrix, Rope, Tensor, Vector
from localspec.program.ops import Axis, Function
from localspec.program.recorder import Recorder

PROJECTOR = "qwen3vl_merger"
IMAGE_FAMILIES = ("qwen35", "qwen35moe", "qwen4exp")
CHANNELS = 3
_ROPE_BASE = 10000.0
_MOST_PATCH_SIZE, _MOST_MERGE_SIZE = 32, 4


class _TowerWeights(Weights):
    def key(self, name: str) -> str:
        return f"clip.vision.{name}"

    def refusal(self, cause: str) -> LocalspecError:
        return LocalspecError(f"{self.metadata.path} {cause}. Use the mmproj file of this model.")


@dataclass(frozen=True)
class _LayerNorm:
    weight: Vector
    bias: Vector
    epsilon: float

    @classmethod
    def read(cls, weights: Weights, stem: str, width: int) -> Self:
        weight, bias = (weights.vector(f"{stem}.{name}", width) for name in ("weight", "bias"))
        return cls(weight, bias, weights.amount("attention.layer_norm_epsilon"))

    def __call__(self, p: Recorder, x: Tensor) -> Tensor:
        return p.layer_norm(x, self.weight, self.bias, self.epsilon)


class VisionLayer:
    """Every patch attends to all the others. So all keys and values are cached first, and either half takes any rows.

    Attention's kernels take heads in multiples of 16. The cache's are padded to that with zeros, from 72 to 80.
    """

    def __init__(self, weights: Weights, block: str, width: int, heads: int, hidden: int) -> None:
        self._heads, self._head_size = heads, width // heads
        self._attention_norm, self._norm = (_LayerNorm.read(weights, f"{block}.ln{n}", width) for n in (1, 2))
        qkv = weights.matrix(f"{block}.attn_qkv", 3 * width, width)
        self._q, self._kv = qkv.picked(range(width)), qkv.picked(range(width, 3 * width))
        self._output = weights.matrix(f"{block}.attn_out", width, width)
        self._up = weights.matrix(f"{block}.ffn_up", hidden, width)
        self._down = weights.matrix(f"{block}.ffn_down", width, hidden)

    def write_kv(self, p: Recorder, x: Tensor, cache: KVLayer, rope: Rope) -> None:
        kv = p.project(self._attention_norm(p, x), self._kv)
        p.write_kv(p.pad_heads(kv, 2 * self._heads, cache.head_size), cache, rope)

    def __call__(self, p: Recorder, x: Tensor, cache: KVLayer, rope: Rope) -> Tensor:
        queries = p.pad_heads(p.project(self._attention_norm(p, x), self._q), self._heads, cache.head_size)
        gain = math.sqrt(cache.head_size / self._head_size)
        mixed = p.attend(queries, self._heads, cache, rope, causal=False, gain=gain)
        x = p.project(p.pad_heads(mixed, self._heads, self._head_size), self._output, add_to=x)
        return p.project(p.unary(p.project(self._norm(p, x), self._up), Function.GELU), self._down, add_to=x)


class VisionTower:
    """`output_width` is the language model's."""

    def __init__(self, file: GgufFile, output_width: int) -> None:
        self.file, self.output_width, weights = file, output_width, _TowerWeights(file)
        _require_known_projector(weights, output_width)
        self.width, self.heads = weights.size("embedding_length"), weights.size("attention.head_count", most=MAX_HEADS)
        width, hidden, head_size = self.width, weights.size("feed_forward_length"), self.width // self.heads
        self.patch_size = weights.size("patch_size", most=_MOST_PATCH_SIZE)
        self.merge_size = weights.size("spatial_merge_size", 2, most=_MOST_MERGE_SIZE)
        if width % (4 * self.heads) or head_size > HEAD_PART or (width | hidden | self.patch_values) % 8:
            raise weights.refusal(
                f"has {self.heads} heads in a width of {width}, a feed-forward of {hidden} and patches of "
                f"{self.patch_size}. localspec has no kernel for that"
            )
        self.cached_head_size = -(-head_size // 16) * 16
        self.mean, self.deviation = (_by_channel(weights, f"image_{name}") for name in ("mean", "std"))
        self._patches = self._patch_matrix(weights)
        self.table_side = side = weights.size("image_size") // self.patch_size
        if not side:
            raise weights.refusal("has an image size that is less than a patch, which is impossible")
        self._positions = weights.vector("v.position_embd.weight", side * side, width).reshape(side, side, width)
        depth = weights.size("block_count")
        self.layers = [VisionLayer(weights, f"v.blk.{index}", width, self.heads, hidden) for index in range(depth)]
        self.norm, merged = _LayerNorm.read(weights, "v.post_ln", width), width * self.merge_size**2
        self._merger = weights.matrix("mm.0", merged, merged), weights.matrix("mm.2", output_width, merged)
        weights.refuse_unused()

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch_size**2

    @property
    def token_size(self) -> int:
        """The side, in pixels, of the square that one token stands for."""
        return self.patch_size * self.merge_size

    def embed(self, p: Recorder, patches: Tensor, points: Tensor) -> Tensor:
        """A patch is [channel, y, x], and its point is where it samples the position table."""
        return p.add_positions(p.project(patches, self._patches), points, self._positions)

    def rope_angles(self, p: Recorder) -> Tensor:
        """The first half of a head's pairs turn with a patch's row, and the others with its column."""
        half = self.width // self.heads // 4
        frequencies = np.tile(_ROPE_BASE ** -(np.arange(half) / half), 2).astype(np.float32)
        return p.rope_angles(frequencies, 1.0, np.repeat([Axis.Y, Axis.X], half).astype(np.uint8))

    def merge(self, p: Recorder, x: Tensor) -> Tensor:
        """A row of x is a token's patches, after `norm`. The GELU is that of transformers: llama.cpp's is tanh here."""
        first, second = self._merger
        return p.project(p.unary(p.project(x, first), Function.GELU_ERF), second)

    def _patch_matrix(self, weights: Weights) -> Matrix:
        """The file has a kernel for each of two frames, and a still image is both."""
        shape, stem = (self.width, CHANNELS, self.patch_size, self.patch_size), "v.patch_embd"
        first, second = (weights.vector(f"{stem}.weight{frame}", *shape) for frame in ("", ".1"))
        data = (first + second).view(np.uint8).ravel()
        tensor = GgufTensor(f"{stem}.weight", GGMLQuantizationType.F32, (self.width, self.patch_values), data)
        return Matrix(tensor, weights.bias(stem, self.width))


def _require_known_projector(weights: Weights, output_width: int) -> None:
    metadata = weights.metadata
    if weights.architecture != "clip":
        raise weights.refusal(f"is a {weights.architecture!r} model, and no vision tower")
    kind = metadata.string("clip.projector_type", None) or metadata.string(weights.key("projector_type"), "")
    if kind != PROJECTOR:
        raise weights.refusal(f"is a projector of type {kind!r}, and localspec runs only {PROJECTOR}")
    if not metadata.flag("clip.use_gelu", False):
        raise weights.refusal("does not use GELU (clip.use_gelu), which localspec does not implement")
    if any(metadata.flags(weights.key("is_deepstack_layers"), None) or ()):
        raise weights.refusal("has deepstack layers, so it is Qwen3-VL's")
    if (width := weights.size("projection_dim")) != output_width:
        raise weights.refusal(f"is the vision tower of a model of width {width}, and this one's is {output_width}")


def _by_channel(weights: Weights, name: str) -> Vector:
    values = weights.metadata.numbers(key := weights.key(name))
    if len(values) != CHANNELS or not all(1e-3 * name.endswith("std") <= value <= 1 for value in values):
        raise weights.refusal(f"sets {key} to {values[: CHANNELS + 1]}, which is impossible")
    return np.array(values, np.float32)
