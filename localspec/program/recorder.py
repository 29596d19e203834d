"""Turns a model function's calls into a program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from localspec.program import ops
from localspec.program.operands import Cache, Matrix, Norm, Recurrence, Ring, Rope, Selector, Table, Tensor, Vector
from localspec.program.step_buffers import RoundState


@dataclass(frozen=True, eq=False)
class Program:
    """Ops that run in order, over any number of rows up to max_rows."""

    ops: tuple[ops.Op, ...]
    max_rows: int


class Recorder:
    """Each method records one op, and returns its output. See the op for what it computes."""

    def __init__(self, state: RoundState) -> None:
        self._state = state
        self._ops: list[ops.Op] = []

    def finish(self, max_rows: int) -> Program:
        """Leaves out the ops whose output nothing reads, such as the end of the last layer in prefill."""
        needed: set[Tensor] = set()
        kept = []
        for op in reversed(self._ops):
            out = getattr(op, "out", None)
            if out is None or out in needed or isinstance(op, ops.DeltaRule):
                kept.append(op)
                needed.update(op.operands(Tensor))
        return Program(tuple(reversed(kept)), max_rows)

    def embed(self, table: Table, *, filler: int = -1) -> Tensor:
        out = Tensor(table.width)
        self._ops.append(ops.Embed(self._state.tokens, table, filler, out))
        return out

    def project(
        self,
        x: Tensor,
        matrices: Matrix | Sequence[Matrix],
        *,
        norm: Norm | None = None,
        add_to: Tensor | None = None,
        last_row: bool = False,
        precise: bool = False,
        sketch: Matrix | None = None,
    ) -> Tensor:
        segments = (matrices,) if isinstance(matrices, Matrix) else tuple(matrices)
        out = Tensor(sum(matrix.outputs for matrix in segments))
        self._ops.append(ops.Project(x, norm, segments, add_to, last_row, precise, out, sketch))
        return out

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix, *, norm: Norm | None = None) -> Tensor:
        out = Tensor(gate.outputs)
        self._ops.append(ops.Swiglu(x, norm, gate, up, out))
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
        norm: Norm | None = None,
        shared: Tensor | None = None,
    ) -> Tensor:
        out = Tensor(x.width)
        self._ops.append(ops.Experts(x, norm, routes, used, gate, up, down, shared, x, out))
        return out

    def rope_angles(self, frequencies: Vector, magnitude: float) -> Tensor:
        out = Tensor(2 * len(frequencies))
        self._ops.append(ops.RopeAngles(frequencies, magnitude, out))
        return out

    def remember(self, x: Tensor, cache: Cache, rope: Rope, *, norm: Norm | None = None) -> None:
        self._ops.append(ops.Remember(x, norm, rope, cache))

    def attend(
        self,
        x: Tensor,
        heads: int,
        cache: Cache,
        rope: Rope,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        causal: bool = True,
        window: int = 0,
    ) -> Tensor:
        out = Tensor(heads * cache.head_size)
        self._ops.append(ops.Attend(x, heads, norm, rope, cache, gated, causal, window, out))
        return out

    def delta_rule(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        out = Tensor(recurrence.value_heads * recurrence.size)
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
        norm: Norm | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        out = Tensor(x.width)
        self._ops.append(ops.Convolve(x, norm, base, adjustments, first_adjustment, group_size, add_to, out))
        return out

    def export(self, x: Tensor, ring: Ring, *, norm: Norm | None = None, column: int = 0) -> None:
        self._ops.append(ops.Export(x, norm, ring, column))

    def recall(self, ring: Ring, *, lag: int = 0) -> Tensor:
        out = Tensor(ring.width)
        self._ops.append(ops.Recall(ring, lag, out))
        return out

    def join(self, x: Tensor, norm: Norm, second: Tensor, second_norm: Norm) -> Tensor:
        out = Tensor(2 * x.width)
        self._ops.append(ops.Join(x, norm, second, second_norm, out))
        return out

    def propose(self, logits: Tensor, *, block: bool = False, selector: Selector | None = None) -> None:
        """Unless it draws a whole block, the pass is one step of several, and so it also begins with a Trim."""
        if not block:
            self._ops.insert(0, ops.Trim(self._state.sampler.control, drafting=True))
        self._ops.append(ops.Propose(logits, self._state.sampler, block, selector))

    def verify(self, logits: Tensor) -> None:
        """The pass also begins with a Trim."""
        self._ops.insert(0, ops.Trim(self._state.sampler.control, drafting=False))
        self._ops.append(ops.Verify(logits, self._state.sampler, self._state.masks, self._state.verdict))


def record(state: RoundState, max_rows: int, function: Callable[[Recorder], object]) -> Program:
    recorder = Recorder(state)
    function(recorder)
    return recorder.finish(max_rows)


def settling(program: Program) -> Program:
    """The program for a pass of no rows, which brings the recurrent states of another up to date."""
    return Program(tuple(ops.Settle(op.recurrence) for op in program.ops if isinstance(op, ops.DeltaRule)), 0)
