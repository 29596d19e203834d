"""Turns a model function's calls into a program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.program import ops
from localspec.program.batch import BatchLimits
from localspec.program.operands import (
    PANEL_ROWS,
    SILU,
    Activation,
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
from localspec.program.ops import Collective, Op
from localspec.program.parallel.sharding import Sharding
from localspec.program.step_buffers import StepBuffers


class PassKind(Enum):
    """Chooses a back end's arithmetic. Within one kind, a row's bits do not depend on the other rows of its pass."""

    DECODE = "decode"
    PREFILL = "prefill"


@dataclass(frozen=True, eq=False)
class Program:
    """Ops that run in order, over any number of rows up to max_rows."""

    ops: tuple[ops.Op, ...]
    max_rows: int
    kind: PassKind = PassKind.DECODE
    block_outputs: frozenset[Tensor] = frozenset()  # the residual stream wherever a layer split may cut

    @cached_property
    def limits(self) -> BatchLimits:
        return BatchLimits.of(self.ops, self.max_rows)

    def rows_of(self, op: Op, rows: int) -> int:
        """The most rows that one of its ops works on, in a pass of that many."""
        return min(rows, self.limits.sequences) if op.per_sequence else rows

    def tensor_bytes(self) -> dict[Tensor, int]:
        """Room for the most rows that any op reads or writes."""
        sizes: dict[Tensor, int] = {}
        for op in self.ops:
            for tensor in op.operands(Tensor):
                sizes[tensor] = max(sizes.get(tensor, 0), 4 * tensor.width * self.rows_of(op, self.max_rows))
        return sizes

    @property
    def collectives(self) -> list[Collective]:
        return [op for op in self.ops if isinstance(op, Collective)]

    @property
    def verifies(self) -> bool:
        """Whether it is the target's decode pass."""
        return bool(self.ops) and isinstance(self.ops[-1], ops.Verify)


class Recorder:
    """Each method records one op, and returns its output. See the op for what it computes."""

    def __init__(self, state: StepBuffers) -> None:
        self._state = state
        self._ops: list[ops.Op] = []
        self._block_outputs: set[Tensor] = set()
        self._angles: dict[tuple[bytes, float, bytes], Tensor] = {}

    def finish(self, max_rows: int, kind: PassKind) -> Program:
        """Leaves out the ops whose output nothing reads, such as the end of the last layer in prefill."""
        needed: set[Tensor] = set()
        kept = []
        for op in reversed(self._ops):
            out = getattr(op, "out", None)
            if out is None or out in needed or isinstance(op, ops.DeltaRule):
                kept.append(op)
                needed.update(op.operands(Tensor))
        return Program(tuple(reversed(kept)), max_rows, kind, frozenset(self._block_outputs))

    def end_block(self, x: Tensor) -> Tensor:
        """Marks x as the residual stream after a mixer or a feed-forward block."""
        self._block_outputs.add(x)
        return x

    def embed(self, table: Table, *, filler: int = -1) -> Tensor:
        out = Tensor(table.width)
        self._ops.append(ops.Embed(self._state.tokens, table, filler, out))
        return out

    def project(
        self,
        x: Tensor,
        matrices: Matrix | Sequence[Matrix],
        *,
        norm: RMSNorm | None = None,
        add_to: Tensor | None = None,
        last_row: bool = False,
        precise: bool = False,
        draft_head: Matrix | None = None,
        sharding: Sharding | None = None,
    ) -> Tensor:
        segments = (matrices,) if isinstance(matrices, Matrix) else tuple(matrices)
        out = Tensor(sum(matrix.outputs for matrix in segments), sharding)
        self._ops.append(ops.Project(x, norm, segments, add_to, last_row, precise, out, draft_head))
        return out

    def lm_head(self, x: Tensor, head: Matrix, norm: RMSNorm | None, **options: Any) -> Tensor:
        """A projection that is sharded by vocabulary, in whole panels."""
        sharding = Sharding("panels of the vocabulary", head.outputs, granule=PANEL_ROWS, gathered=True)
        return self.project(x, head, norm=norm, sharding=sharding, **options)

    def merge(self, x: Tensor, matrix: Matrix) -> Tensor:
        """A drafter's projection of the target's hidden states, which is sharded by outputs."""
        return self.project(x, matrix, sharding=Sharding("outputs", matrix.outputs, gathered=True))

    def swiglu(
        self,
        x: Tensor,
        gate: Matrix,
        up: Matrix,
        *,
        norm: RMSNorm | None = None,
        sharding: Sharding | None = None,
        activation: Activation = SILU,
    ) -> Tensor:
        out = Tensor(gate.outputs, sharding)
        self._ops.append(ops.Swiglu(x, norm, gate, up, out, activation))
        return out

    def experts(
        self,
        x: Tensor,
        routes: Tensor,
        used: int,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        *,
        norm: RMSNorm | None = None,
        shared: Tensor | None = None,
        sharding: Sharding | None = None,
        activation: Activation = SILU,
        residual: bool = True,
    ) -> Tensor:
        out = Tensor(x.width)
        add_to = x if residual else None
        self._ops.append(ops.Experts(x, norm, routes, used, gate, up, down, shared, add_to, out, sharding, activation))
        return out

    def rope_angles(self, frequencies: Vector, magnitude: float, axes: NDArray[np.uint8] | None = None) -> Tensor:
        """Layers with the same settings share one op."""
        if (key := (frequencies.tobytes(), magnitude, b"" if axes is None else axes.tobytes())) not in self._angles:
            self._angles[key] = Tensor(2 * len(frequencies))
            self._ops.append(ops.RopeAngles(frequencies, magnitude, self._angles[key], axes))
        return self._angles[key]

    def write_kv(self, x: Tensor, cache: KVLayer, rope: Rope, *, norm: RMSNorm | None = None, **options: Any) -> None:
        self._ops.append(ops.WriteKv(x, norm, rope, cache, **options))

    def attend(
        self, x: Tensor, heads: int, cache: KVLayer, rope: Rope, *, norm: RMSNorm | None = None, **options: Any
    ) -> Tensor:
        group_width = heads // cache.heads * cache.head_size  # of the query heads that share a KV head
        out = Tensor(heads * cache.head_size, x.sharding and replace(x.sharding, sections=(group_width,), replicated=0))
        self._ops.append(ops.Attend(x, heads, norm, rope, cache, out, **options))
        return out

    def write_index(self, x: Tensor, index: IndexLayer, norm: RMSNorm) -> None:
        self._ops.append(ops.WriteIndex(x, norm, index))
        self.save_hidden(x, index.recent)

    def select_blocks(self, x: Tensor, index: IndexLayer, norm: RMSNorm, budget: int) -> Selection:
        self._ops.append(ops.SelectBlocks(x, norm, index, out := Tensor(budget + 1)))
        return Selection(out, index.block_size)

    def delta_rule(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        out = Tensor(recurrence.value_heads * recurrence.size, recurrence.sharding(value_sizes=[recurrence.size]))
        self._ops.append(ops.DeltaRule(x, recurrence, out))
        return out

    def convolve(
        self,
        x: Tensor,
        base: Vector,
        adjustments: Tensor,
        first_adjustment: int,
        group_size: int,
        *,
        norm: RMSNorm | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        out = Tensor(x.width)
        self._ops.append(ops.Convolve(x, norm, base, adjustments, first_adjustment, group_size, add_to, out))
        return out

    def save_hidden(self, x: Tensor, ring: Ring, *, norm: RMSNorm | None = None, column: int = 0) -> None:
        self._ops.append(ops.SaveHidden(x, norm, ring, column))

    def load_hidden(self, ring: Ring, *, lag: int = 0) -> Tensor:
        out = Tensor(ring.width)
        self._ops.append(ops.LoadHidden(ring, lag, out))
        return out

    def concat(self, x: Tensor, norm: RMSNorm | None, second: Tensor, second_norm: RMSNorm | None) -> Tensor:
        out = Tensor(x.width + second.width)
        self._ops.append(ops.Concat(x, norm, second, second_norm, out))
        return out

    def normalize(
        self, x: Tensor, norm: RMSNorm | None, *, streams: int = 1, add_to: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        self._ops.append(ops.Normalize(x, norm, streams, add_to, scale, out := Tensor(x.width)))
        return out

    def columns(self, x: Tensor, columns: range, function: ops.Function = ops.Function.COPY) -> Tensor:
        self._ops.append(ops.Unary(x, function, 1.0, columns.start, False, out := Tensor(len(columns))))
        return out

    def unary(self, x: Tensor, function: ops.Function) -> Tensor:
        return self.columns(x, range(x.width), function)

    def softcap(self, x: Tensor, cap: float, *, last_row: bool = False) -> Tensor:
        self._ops.append(ops.Unary(x, ops.Function.SOFTCAP, cap, 0, last_row, out := Tensor(x.width)))
        return out

    def mix_streams(self, x: Tensor, streams: int, gates: Tensor | None = None) -> Tensor:
        self._ops.append(ops.MixStreams(x, streams, gates, out := Tensor(x.width // streams)))
        return out

    def add_to_streams(
        self, x: Tensor, streams: int, gates: Tensor | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        self._ops.append(ops.AddToStreams(x, streams, gates, add_to, out := Tensor(streams * x.width)))
        return out

    def gate_streams(self, x: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        self._ops.append(ops.GateStreams(x, queries, keys, out := Tensor(queries.width)))
        return out

    def dilated_conv(self, x: Tensor, weights: Vector, dilation: int, recent: Ring, add_to: Tensor) -> Tensor:
        self._ops.append(ops.DilatedConv(x, weights, dilation, recent, add_to, out := Tensor(x.width)))
        self.save_hidden(x, recent)
        return out

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor:
        self._ops.append(ops.LayerNorm(x, weight, bias, epsilon, out := Tensor(x.width)))
        return out

    def pad_heads(self, x: Tensor, heads: int, size: int) -> Tensor:
        if x.width == heads * size:
            return x
        self._ops.append(ops.PadHeads(x, heads, out := Tensor(heads * size)))
        return out

    def add_positions(self, x: Tensor, points: Tensor, table: Vector) -> Tensor:
        self._ops.append(ops.AddPositions(x, points, table, out := Tensor(x.width)))
        return out

    def embed_images(self, x: Tensor, ring: Ring) -> Tensor:
        self._ops.append(ops.EmbedImages(x, ring, out := Tensor(x.width)))
        return out

    def propose(self, logits: Tensor, *, block: bool = False, selector: Selector | None = None) -> None:
        """Unless it draws a whole block, the pass is one step of several, and so it also begins with a Trim."""
        if not block:
            self._ops.insert(0, ops.Trim(self._state.sampler.control, drafting=True))
        self._ops.append(ops.Propose(logits, self._state.sampler, block, selector))

    def verify(self, logits: Tensor) -> None:
        """The pass also begins with a Trim."""
        self._ops.insert(0, ops.Trim(self._state.sampler.control, drafting=False))
        self._ops.append(ops.Verify(logits, self._state.sampler, self._state.masks, self._state.result))


def record(
    state: StepBuffers, max_rows: int, function: Callable[[Recorder], object], kind: PassKind = PassKind.DECODE
) -> Program:
    recorder = Recorder(state)
    function(recorder)
    return recorder.finish(max_rows, kind)


def state_committing(program: Program) -> Program:
    """The program for a pass of no rows, which brings the recurrent states of another up to date."""
    return Program(tuple(ops.CommitState(op.recurrence) for op in program.ops if isinstance(op, ops.DeltaRule)), 0)
