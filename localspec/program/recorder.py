"""Turns a model function's calls into a program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from localspec.files.gguf_file import GgufTensor
from localspec.program import ops
from localspec.program.operands import Buffer, Cache, Matrix, Norm, Rope, Tensor, Vector
from localspec.program.round_state import RoundState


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
            if out is None or out in needed:
                kept.append(op)
                needed.update(op.operands(Tensor))
        return Program(tuple(reversed(kept)), max_rows)

    def embed(self, table: GgufTensor) -> Tensor:
        out = Tensor(table.shape[1])
        self._ops.append(ops.Embed(self._state.tokens, table, out))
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
    ) -> Tensor:
        segments = (matrices,) if isinstance(matrices, Matrix) else tuple(matrices)
        out = Tensor(sum(matrix.outputs for matrix in segments))
        self._ops.append(ops.Project(x, norm, segments, add_to, last_row, precise, out))
        return out

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix, *, norm: Norm | None = None) -> Tensor:
        out = Tensor(gate.outputs)
        self._ops.append(ops.Swiglu(x, norm, gate, up, out))
        return out

    def rope_angles(self, frequencies: Vector, magnitude: float) -> Tensor:
        out = Tensor(2 * len(frequencies))
        self._ops.append(ops.RopeAngles(frequencies, magnitude, out))
        return out

    def remember(self, x: Tensor, cache: Cache, rope: Rope, *, norm: Norm | None = None) -> None:
        self._ops.append(ops.Remember(x, norm, rope, cache))

    def attend(self, x: Tensor, heads: int, cache: Cache, rope: Rope, *, norm: Norm | None = None) -> Tensor:
        out = Tensor(heads * cache.head_size)
        self._ops.append(ops.Attend(x, heads, norm, rope, cache, out))
        return out

    def export(self, x: Tensor, ring: Buffer) -> None:
        self._ops.append(ops.Export(x, ring))

    def propose(self, logits: Tensor) -> None:
        self._ops.append(ops.Propose(logits, self._state.sampler))

    def verify(self, logits: Tensor) -> None:
        self._ops.append(ops.Verify(logits, self._state.sampler, self._state.masks, self._state.verdict))


def record(state: RoundState, max_rows: int, function: Callable[[Recorder], object]) -> Program:
    recorder = Recorder(state)
    function(recorder)
    return recorder.finish(max_rows)
