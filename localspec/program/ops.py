"""The op table. An op is as large as one fused GPU kernel, and its docstring is its definition.

Fields and properties have the names of the C interface (kernels/abi.h), from which the bindings are made.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from localspec.gguf.reader import GgufTensor
from localspec.program.abi import CONSTANTS
from localspec.program.operands import (
    SILU,
    Activation,
    Buffer,
    IndexLayer,
    KVLayer,
    Matrix,
    Recurrence,
    Ring,
    RMSNorm,
    Rope,
    Selection,
    Selector,
    Table,
    Tensor,
    Vector,
)
from localspec.program.parallel.sharding import Shard, Sharding
from localspec.program.step_buffers import Sampler

Operand = TypeVar("Operand")


@dataclass(frozen=True, eq=False)
class Op:
    """An op writes the tensor `out`, or has no `out` and writes buffers or the batch. Only the delta rule does both."""

    def operands(self, kind: type[Operand]) -> Iterator[Operand]:
        return _find(self, kind)

    @property
    def per_sequence(self) -> bool:
        """Whether it works on one row for each sequence of the pass, in their order."""
        return False


@dataclass(frozen=True, eq=False)
class RowOp(Op):
    x: Tensor

    @property
    def width(self) -> int:
        return self.x.width


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """The embedding of each row's token."""

    tokens: Buffer
    table: Table
    filler: int  # unless it is -1, this token stands for those of all a sequence's rows but the first
    out: Tensor

    @property
    def context(self) -> int:
        return self.tokens.slot_rows


@dataclass(frozen=True, eq=False)
class Project(RowOp):
    """Each segment times norm(x), side by side, plus add_to. With last_row, only of each sequence's last row.

    A `draft_head` is a low-bit copy of the only segment, from which a device estimates every logit. Panel p (64
    outputs) is in class p mod DRAFT_HEAD_CLASSES. Each class nominates the panel with the row's best estimate, and the
    best DRAFT_HEAD_PICKS nominees are computed from the real weights.
    """

    norm: RMSNorm | None
    segments: tuple[Matrix, ...]
    add_to: Tensor | None
    last_row: bool
    precise: bool  # a device that rounds its activations to 8 bits must keep more here
    out: Tensor
    draft_head: Matrix | None = None

    @property
    def segment_count(self) -> int:
        return len(self.segments)

    @property
    def per_sequence(self) -> bool:
        return self.last_row


@dataclass(frozen=True, eq=False)
class Swiglu(RowOp):
    """activation(gate u, up u), where u = norm(x)."""

    norm: RMSNorm | None
    gate: Matrix
    up: Matrix
    out: Tensor
    activation: Activation = SILU


@dataclass(frozen=True, eq=False)
class Experts(RowOp):
    """add_to + the sum of weight * down(activation(gate u, up u)) over the `used` best-routed experts, in order.

    u = norm(x), and the weights are the softmax of those routes. `shared` is added last, times sigmoid(the last route).
    """

    norm: RMSNorm | None
    routes: Tensor
    used: int
    gate: Matrix
    up: Matrix
    down: Matrix
    shared: Tensor | None
    add_to: Tensor | None
    out: Tensor
    sharding: Sharding | None = None  # of each expert's hidden columns
    activation: Activation = SILU

    @property
    def experts(self) -> int:
        return self.gate.source.experts

    @property
    def route_width(self) -> int:
        return self.routes.width


class Axis(IntEnum):
    TIME = CONSTANTS["AXIS_TIME"]
    Y = CONSTANTS["AXIS_Y"]
    X = CONSTANTS["AXIS_X"]


@dataclass(frozen=True, eq=False)
class RopeAngles(Op):
    """magnitude * cos, then magnitude * sin, of RoPE position * frequencies, an angle formed in double precision.

    `axes` gives each pair an Axis, for M-RoPE. A row of an image adds its y or its x to such a pair's position.
    """

    frequencies: Vector
    magnitude: float
    out: Tensor
    axes: NDArray[np.uint8] | None = None

    @property
    def pairs(self) -> int:
        return len(self.frequencies)


@dataclass(frozen=True, eq=False)
class WriteKv(RowOp):
    """Writes to the KV cache the keys and then the values with which each row of x ends. Keys get RMSNorm and RoPE."""

    norm: RMSNorm | None
    rope: Rope
    cache: KVLayer
    value_norm: RMSNorm | None = None
    keys_as_values: bool = False  # a row ends with the keys, which are also the values, before either's norm


@dataclass(frozen=True, eq=False)
class Attend(RowOp):
    """GQA over the KV cache, for the query heads with which each row of x starts. They get RMSNorm and RoPE.

    A score is gain * (1 + temperature_scale * ln(1 + RoPE position // temperature_length)) * q.k / sqrt(head size).
    """

    heads: int
    norm: RMSNorm | None
    rope: Rope
    cache: KVLayer
    out: Tensor
    gated: bool = False  # each query is followed by as many gates, whose sigmoid multiplies its result
    causal: bool = True  # else a row attends to its sequence's later rows too, and to the span's positions `ahead`
    window: int = 0  # unless it is 0, a sliding window: only positions less than this far behind a row
    # The cache is another model's, which lacks this pass and the span's `replayed` positions. Each row attends as if it
    # stood at the first of those, and not to itself, unless that is position 0.
    borrowed: bool = False
    gain: float = 1.0
    temperature_scale: float = 0.0
    temperature_length: int = 1
    sinks: Vector | None = None  # for each head, one more score in the softmax, which has no value
    selection: Selection | None = None  # of a paged cache, with a causal mask and no window


@dataclass(frozen=True, eq=False)
class WriteIndex(RowOp):
    """A block's last row writes its key: the mean of the block's keys, with RMSNorm and its first row's RoPE."""

    norm: RMSNorm
    index: IndexLayer


@dataclass(frozen=True, eq=False)
class SelectBlocks(RowOp):
    """Lists the `budget` whole blocks up to a row that score best, or all if there are fewer, and then any partial one.

    A score is the sum over the query heads, after RMSNorm and RoPE, of max(q.k, 0). Ties go to the earlier block. The
    list is in order of position, and names a block by its first cache slot over the block size. Zeros pad it.
    """

    norm: RMSNorm
    index: IndexLayer
    out: Tensor

    @property
    def budget(self) -> int:
        return self.out.width - 1

    @property
    def pages(self) -> int:
        return self.index.keys.shape[0]


@dataclass(frozen=True, eq=False)
class DeltaRule(RowOp):
    """Gated DeltaNet, for rows of x that hold q, k, v, z, beta and alpha.

    q, k and v go through the causal convolution and silu; q gets the length size^-0.5, and k the length 1. With
    g = decay_rates * softplus(alpha + decay_bias), each head does S = e^g S; S += k (sigmoid(beta) (v - S'k))', and
    gives norm(S'q) * silu(z), or * sigmoid(z). S is zero before position 0. Span says what reaches the stored state.
    """

    recurrence: Recurrence
    out: Tensor


@dataclass(frozen=True, eq=False)
class CommitState(Op):
    """The delta rule for a pass of no rows, which only replays."""

    recurrence: Recurrence


@dataclass(frozen=True, eq=False)
class Convolve(RowOp):
    """add_to + the sum over t of (base[t] + a[t]) * norm(x)[row - t], with zeros before the sequence's first row.

    a is [taps, groups] of the row's own adjustments, from first_adjustment on; a group is group_size neighbours.
    """

    norm: RMSNorm | None
    base: Vector  # [taps, width]
    adjustments: Tensor
    first_adjustment: int
    group_size: int
    add_to: Tensor | None
    out: Tensor

    @property
    def taps(self) -> int:
        return len(self.base)

    @property
    def adjustment_width(self) -> int:
        return self.adjustments.width


@dataclass(frozen=True, eq=False)
class SaveHidden(RowOp):
    """Keeps norm(x) in each position's row of the ring, from `column` on. A long pass leaves its last rows."""

    norm: RMSNorm | None
    ring: Ring
    column: int


@dataclass(frozen=True, eq=False)
class LoadHidden(Op):
    """The ring's row for each position less `lag`; zeros before position 0."""

    ring: Ring
    lag: int
    out: Tensor


@dataclass(frozen=True, eq=False)
class Concat(RowOp):
    """norm(x) and then second_norm(second)."""

    norm: RMSNorm | None
    second: Tensor
    second_norm: RMSNorm | None
    out: Tensor

    @property
    def second_width(self) -> int:
        return self.second.width


@dataclass(frozen=True, eq=False)
class Normalize(RowOp):
    """scale * (add_to + norm(x)). A row is `streams` equal parts, each with its own mean square and its own weights."""

    norm: RMSNorm | None
    streams: int
    add_to: Tensor | None
    scale: float
    out: Tensor


class Function(IntEnum):
    COPY = CONSTANTS["UNARY_COPY"]
    SILU = CONSTANTS["UNARY_SILU"]
    SOFTCAP = CONSTANTS["UNARY_SOFTCAP"]  # cap * tanh(x / cap)
    GELU = CONSTANTS["UNARY_GELU"]  # in its tanh form
    GELU_ERF = CONSTANTS["UNARY_GELU_ERF"]


@dataclass(frozen=True, eq=False)
class Unary(RowOp):
    """A function of each of x's columns from `first_column` on, as far as `out` is wide."""

    function: Function
    cap: float
    first_column: int
    last_row: bool  # x has a row for each sequence
    out: Tensor

    @property
    def out_width(self) -> int:
        return self.out.width

    @property
    def per_sequence(self) -> bool:
        return self.last_row


@dataclass(frozen=True, eq=False)
class MixStreams(RowOp):
    """The mean of the residual streams that lie side by side in x, each value times the sigmoid of any gate."""

    streams: int
    gates: Tensor | None
    out: Tensor


@dataclass(frozen=True, eq=False)
class AddToStreams(RowOp):
    """Each stream of add_to, plus x times twice the sigmoid of any gate. A row of `gates` ends with each stream's."""

    streams: int
    gates: Tensor | None
    add_to: Tensor | None
    out: Tensor

    @property
    def gate_width(self) -> int:
        return self.gates.width if self.gates else 0


@dataclass(frozen=True, eq=False)
class GateStreams(RowOp):
    """For each stream, x * sigmoid(sign(s) * sqrt(max(|s|, 1e-6))), where s = its query . its key / sqrt(width)."""

    queries: Tensor
    keys: Tensor
    out: Tensor

    @property
    def streams(self) -> int:
        return self.out.width // self.width


@dataclass(frozen=True, eq=False)
class DilatedConv(RowOp):
    """add_to + silu(the sum over t of weights[t] * x[position - t * dilation]), with zeros before position 0."""

    weights: Vector  # [taps, width]
    dilation: int
    recent: Ring  # the x of earlier passes
    add_to: Tensor
    out: Tensor

    @property
    def taps(self) -> int:
        return len(self.weights)


@dataclass(frozen=True, eq=False)
class LayerNorm(RowOp):
    """weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias"""

    weight: Vector
    bias: Vector
    epsilon: float
    out: Tensor


@dataclass(frozen=True, eq=False)
class PadHeads(RowOp):
    """Each of x's heads, padded with zeros or cut to the size of out's. Both sizes are even."""

    heads: int
    out: Tensor

    @property
    def size(self) -> int:
        return self.width // self.heads

    @property
    def out_size(self) -> int:
        return self.out.width // self.heads


@dataclass(frozen=True, eq=False)
class AddPositions(RowOp):
    """x + the table, interpolated bilinearly at each row's point: a y and an x, from 0 to side - 1."""

    points: Tensor
    table: Vector  # [side, side, width]
    out: Tensor

    @property
    def side(self) -> int:
        return len(self.table)


@dataclass(frozen=True, eq=False)
class EmbedImages(RowOp):
    """x, but for the rows of images, which are the ring's for their positions."""

    ring: Ring
    out: Tensor


@dataclass(frozen=True, eq=False)
class Trim(Op):
    """Drops rows of each sequence whose draft has stopped, from the rest of the pass. Later rows close the gap.

    A `drafting` pass drops the whole sequence. Any other keeps the anchor and the drafts that were submitted.
    """

    control: Buffer
    drafting: bool


@dataclass(frozen=True, eq=False)
class Propose(Op):
    """Samples drafts through the sampler chain, and records each and its distribution, until the StopRule ends them.

    It then extends them as that rule says.

    The logits have a row for each sequence, which gives the draft that follows its part of the pass. In a `block`,
    instead, they have the rows of the pass, and each but a sequence's first gives the draft at its own position.
    """

    logits: Tensor
    sampler: Sampler
    block: bool
    selector: Selector | None

    @property
    def width(self) -> int:
        return self.logits.width

    @property
    def per_sequence(self) -> bool:
        return not self.block


@dataclass(frozen=True, eq=False)
class Verify(Op):
    """Finds how many of each sequence's drafts are accepted, and samples the token that follows them.

    Greedy or seeded, that is for as long as each row gives the draft after it. Otherwise it is by block verification.
    """

    logits: Tensor
    sampler: Sampler
    masks: Buffer  # a set bit allows a token
    result: Buffer


@dataclass(frozen=True, eq=False)
class Collective(Op):
    """Moves rows between ranks. Those that take part have theirs in the same order."""

    shard: Shard


@dataclass(frozen=True, eq=False)
class AllReduce(Collective):
    """add_to + the sum of every rank's x in rank order. A device may round each x, but all ranks get the same bits."""

    x: Tensor
    add_to: Tensor | None
    out: Tensor


@dataclass(frozen=True, eq=False)
class AllGather(Collective):
    """Every rank's x, side by side in rank order."""

    x: Tensor
    widths: tuple[int, ...]  # by rank
    last_row: bool  # x has a row for each sequence
    precise: bool  # else a device may round each x to 16 bits, alike on all ranks
    out: Tensor

    @property
    def per_sequence(self) -> bool:
        return self.last_row


@dataclass(frozen=True, eq=False)
class Send(Collective):
    x: Tensor | Buffer  # a buffer is sent whole
    destination: int


@dataclass(frozen=True, eq=False)
class Receive(Collective):
    source: int
    out: Tensor | Buffer


_LEAVES = (Buffer, GgufTensor, Tensor, RMSNorm)


def _find(value: object, kind: type[Operand]) -> Iterator[Operand]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple):
        if value and not isinstance(value[0], int | range):  # a shard's rows and columns can be thousands of those
            for item in value:
                yield from _find(item, kind)
    elif hasattr(value, "__dataclass_fields__") and not isinstance(value, _LEAVES):
        for item in vars(value).values():
            yield from _find(item, kind)
