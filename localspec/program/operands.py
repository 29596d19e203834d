"""What ops read and write. Each is a description: a device gives it memory when it loads the programs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import DTypeLike, NDArray

from localspec.gguf.dequantize import grid_ranks
from localspec.gguf.reader import GgufTensor
from localspec.program.abi import CONSTANTS
from localspec.program.parallel.sharding import Sharding
from localspec.program.rotation import GROUP, Rotation

MAX_DRAFTS, MAX_DECODE_ROWS, MAX_REPLAY = CONSTANTS["MAX_DRAFTS"], CONSTANTS["MAX_DECODE_ROWS"], CONSTANTS["MAX_REPLAY"]
TILE_ROWS, PANEL_ROWS, PAGE_TOKENS = CONSTANTS["TILE_ROWS"], CONSTANTS["PANEL_ROWS"], CONSTANTS["PAGE_TOKENS"]
MAX_HEAD_SIZE, MAX_DELTA_SIZE = CONSTANTS["MAX_HEAD_SIZE"], CONSTANTS["MAX_DELTA_SIZE"]
HEAD_PART, MAX_INDEX_QUERY = CONSTANTS["HEAD_PART"], CONSTANTS["MAX_INDEX_QUERY"]
MAX_TAPS, MAX_EXPERTS, MAX_EXPERTS_USED = CONSTANTS["MAX_TAPS"], CONSTANTS["MAX_EXPERTS"], CONSTANTS["MAX_EXPERTS_USED"]
MAX_SELECTOR_RANK, MAX_SELECTOR_CANDIDATES = CONSTANTS["MAX_SELECTOR_RANK"], CONSTANTS["MAX_SELECTOR_CANDIDATES"]
DRAFT_HEAD_CLASSES, DRAFT_HEAD_PICKS = CONSTANTS["DRAFT_HEAD_CLASSES"], CONSTANTS["DRAFT_HEAD_PICKS"]
MAX_STEP_ROWS = 64  # of all the sequences in a verify pass

Vector = NDArray[np.float32]  # a small constant, such as a norm's weight
Rows = range | tuple[int, ...]  # in rising order
Columns = tuple[range, ...]  # of a matrix, each of whole blocks


@dataclass(frozen=True, eq=False)
class Tensor:
    """fp32 activations, [rows of the pass, width], that last only until their last reader has run."""

    width: int
    sharding: Sharding | None = None  # under tensor parallelism; None is replicated


@dataclass(frozen=True, eq=False)
class Buffer:
    """Device memory that lasts between passes. It starts zeroed. Its rows are divided equally among the slots."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    slots: int = 1

    @classmethod
    def per_slot(cls, name: str, dtype: DTypeLike, slots: int, rows: int, *row_shape: int) -> Self:
        return cls(name, np.dtype(dtype), (slots * rows, *row_shape), slots)

    @property
    def slot_rows(self) -> int:
        return self.shape[0] // self.slots

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Region = tuple[Buffer, int, int | None]  # buffer[start : start + count]; a count of None goes to the end


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """weight * x / sqrt(mean(x^2) + epsilon)"""

    weight: Vector
    epsilon: float


@dataclass(frozen=True)
class Activation:
    """Of a gated unit: g * sigmoid(linear * g + cubic * g^3) * (u + offset).

    g is the gate, and u the up projection. Neither exceeds `limit`, and u is no less than -limit.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Activation()
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # in its tanh form


@dataclass(frozen=True)
class WeightRows:
    """Some rows of a stored matrix, or of each expert's. A device keeps one packed copy of equal ones."""

    tensor: GgufTensor  # [outputs, inputs] or [experts, outputs, inputs]
    rows: Rows
    columns: Columns | None = None  # None is all

    @property
    def experts(self) -> int:
        return math.prod(self.tensor.shape[:-2])

    @property
    def inputs(self) -> int:
        return sum(map(len, self.columns)) if self.columns else self.tensor.shape[-1]

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.tensor.type, self.inputs)

    @property
    def size_bytes(self) -> int:
        return self.experts * len(self.rows) * self.row_bytes

    def stored(self, expert: int, first: int = 0, count: int | None = None) -> NDArray[np.uint8]:
        """The bytes of some of these rows, in one run."""
        kind, rows = self.tensor.type, self.rows[first:][:count]
        stride, before = row_bytes(kind, self.tensor.shape[-1]), expert * self.tensor.shape[-2]
        spanned = self.tensor.read((before + rows[0]) * stride, (before + rows[-1] + 1) * stride).reshape(-1, stride)
        picked = spanned if isinstance(rows, range) else spanned[np.subtract(rows, rows[0])]
        if self.columns:
            picked = np.hstack(
                [picked[:, row_bytes(kind, run.start) : row_bytes(kind, run.stop)] for run in self.columns]
            )
        return np.ravel(picked)


@dataclass(frozen=True, eq=False)
class Matrix:
    """x -> scale * (weight rotation(x)) + bias, with the weight as the file stores it."""

    weight: GgufTensor
    bias: Vector | None = None  # [outputs], or [experts, outputs]
    scales: Vector | None = None  # one, or one for each expert
    rows: Rows | None = None  # of the weight; None is all
    columns: Columns | None = None
    rotation: Rotation | None = None  # of those columns. An output head has none, and experts' gate and up share one

    @property
    def source(self) -> WeightRows:
        return WeightRows(self.weight, self.rows or range(self.weight.shape[-2]), self.columns)

    @property
    def type(self) -> GGMLQuantizationType:
        return self.weight.type

    @property
    def outputs(self) -> int:
        return len(self.source.rows)

    @property
    def block(self) -> int:
        """Its inputs can be sharded at multiples of this."""
        return max(32 if self.rotation is None else GROUP, GGML_QUANT_SIZES[self.type][0])

    def picked(self, *runs: range) -> Self:
        """With only these of its outputs."""
        rows, kept = self.source.rows, list(chain(*runs))
        picked = rows[runs[0].start : runs[0].stop] if len(runs) == 1 else tuple(rows[i] for i in kept)
        return replace(self, rows=picked, bias=None if self.bias is None else self.bias.take(kept, axis=-1))

    def times(self, factor: float) -> Self:
        scales = np.ones(self.source.experts, np.float32) if self.scales is None else self.scales
        return replace(self, scales=scales * factor, bias=None if self.bias is None else self.bias * factor)


@dataclass(frozen=True, eq=False)
class Table:
    """One vector for each token, times `scale`. A token that it lacks has zeros."""

    tensor: GgufTensor
    scale: float = 1.0

    @property
    def type(self) -> GGMLQuantizationType:
        return self.tensor.type

    @property
    def grid(self) -> NDArray[np.uint8] | None:
        return grid_ranks(self.type)

    @property
    def entries(self) -> int:
        return self.tensor.shape[0]

    @property
    def width(self) -> int:
        return self.tensor.shape[1]


@dataclass(frozen=True, eq=False)
class Ring:
    """Keeps an fp32 row for each of a slot's latest positions, at position % rows.

    A ring of one slot is shared by all the slots, so a pass that uses it has one sequence.
    """

    buffer: Buffer
    fold: int = 1  # rows of the buffer that make one of its own. Only ops may use a ring of more

    @classmethod
    def of(cls, name: str, rows: int, width: int, slots: int = 1) -> Self:
        return cls(Buffer.per_slot(name, np.float32, slots, rows, width))

    @property
    def rows(self) -> int:
        return self.buffer.slot_rows // self.fold

    @property
    def width(self) -> int:
        return self.buffer.shape[1] * self.fold

    @property
    def shared(self) -> bool:
        return self.buffer.slots == 1

    @property
    def slot_stride(self) -> int:
        return 0 if self.shared else self.rows

    def regions(self, slot: int, end: int, count: int) -> list[Region]:
        """Of a slot's `count` positions just before `end`, in order: two if they wrap round."""
        first = (end - count) % self.rows
        before_wrap = min(count, self.rows - first)
        regions: list[Region] = [(self.buffer, slot * self.rows + first, before_wrap)]
        return regions + [(self.buffer, slot * self.rows, count - before_wrap)] * (before_wrap < count)


@dataclass(frozen=True, eq=False)
class Rope:
    """RoPE on a head's first 2 * pairs dimensions: (2i, 2i + 1) if `neighbours`, else (i, i + pairs), as in NeoX."""

    angles: Tensor  # the cosines, then the sines
    neighbours: bool

    @property
    def pairs(self) -> int:
        return self.angles.width // 2


@dataclass(frozen=True, eq=False)
class KVLayer:
    """One layer's KV cache. Keys and values are each [page, bytes]. The order within a page is the device's own."""

    paged: bool  # sequences share the pages through their block tables; else each slot has a ring of pages
    slots: int
    keys: Buffer
    values: Buffer
    key_type: GGMLQuantizationType
    value_type: GGMLQuantizationType
    heads: int
    head_size: int

    @property
    def pages(self) -> int:
        return self.keys.slot_rows

    # Before a head is quantized, an orthonormal Hadamard transform of each this many values spreads its outliers.
    # Queries get the keys' transform, and attention's output the values'.

    @property
    def key_rotation(self) -> int:
        return math.gcd(self.head_size, HEAD_PART) if is_quantized(self.key_type) else 1

    @property
    def value_rotation(self) -> int:
        return math.gcd(self.head_size, 64) if is_quantized(self.value_type) else 1


@dataclass(frozen=True, eq=False)
class IndexLayer:
    """One layer's cache for sparse attention: an fp32 key for each block of `block_size` positions, in pages.

    Its ops take rows of the query heads, one key head, and the cosines and sines of `pairs` NeoX angles.
    """

    keys: Buffer
    heads: int
    size: int
    pairs: int
    block_size: int  # a power of two
    recent: Ring  # of those rows


@dataclass(frozen=True, eq=False)
class Selection:
    """The blocks that each row attends to, as SelectBlocks lists them."""

    blocks: Tensor
    block_size: int

    @property
    def budget(self) -> int:
        return self.blocks.width - 1


@dataclass(frozen=True, eq=False)
class Recurrence:
    """One Gated DeltaNet layer's constants and memory. Value head j reads key head j mod key_heads."""

    key_heads: int
    value_heads: int
    size: int  # of every head
    convolution: Vector  # [taps, the channels of q, k and v], oldest tap first
    decay_rates: Vector
    decay_bias: Vector
    norm: RMSNorm
    state: Buffer  # for each slot, one row of value_heads * size * size, in the device's own order
    records: Ring  # the q, k, v, beta and alpha of recent positions, before any arithmetic
    sigmoid_gate: bool = False  # on the output, in place of silu
    granule: int = 1  # key heads that stay on one card, as their outputs share a quantization block

    @property
    def taps(self) -> int:
        return len(self.convolution)

    def sharding(self, key_sizes: Sequence[int] = (), value_sizes: Sequence[int] = ()) -> Sharding:
        """Of sections with that many columns for each key head, then of those with that many for each value head."""
        rounds = self.value_heads // self.key_heads  # the value heads go round the key heads
        sections = *key_sizes, *(size for size in value_sizes for _ in range(rounds))
        return Sharding("DeltaNet key heads", self.key_heads, sections, self.granule)


@dataclass(frozen=True, eq=False)
class Selector:
    """Keeps the best `candidates` logits, and adds sum(predecessors[token before] * hidden * successors[token])."""

    hidden: Tensor
    predecessors: Table
    successors: Table
    candidates: int


def is_quantized(kind: GGMLQuantizationType) -> bool:
    return GGML_QUANT_SIZES[kind][0] > 1


def row_bytes(kind: GGMLQuantizationType, width: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return width // block_values * block_bytes
