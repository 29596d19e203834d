"""What drafters that run a network have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from localspec.cache.sequence import CachedSequence, Cursor
from localspec.program.batch import Span
from localspec.program.operands import MAX_DECODE_ROWS, Ring, Tensor
from localspec.program.recorder import PassKind, Program, Recorder, record, state_committing
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.drafter import DamagedDrafterError, DraftBatch, Drafter, Part, Runner
from localspec.speculation.neural_estimator import DraftStep, DraftTimings, NeuralEstimator

WARM_UP_ROWS = 2 * MAX_DECODE_ROWS


class NeuralDrafter(Drafter):
    """`prefill` records the caching of real positions, `step` is a pass that drafts, and `logits` records a draft's."""

    block_size: int | None = None  # that it was trained on, if a step drafts them all; None drafts a token a step
    prefill_kind = PassKind.PREFILL

    def __init__(
        self,
        name: str,
        buffers: StepBuffers,
        prefill_rows: int,
        prefill: Callable[[Recorder], object],
        step: Program,
        logits: Callable[[Recorder], Tensor],
    ) -> None:
        def check(p: Recorder) -> None:
            row = logits(p)
            self._checked = Ring.of("draft logits", 1, row.width)
            p.save_hidden(row, self._checked)

        self.name, self._timings = name, DraftTimings()
        self._prefill, self._step = record(buffers, prefill_rows, prefill, self.prefill_kind), step
        self._check, self._commit_state = record(buffers, 1, check), state_committing(step)
        self.programs = [self._prefill, self._step, self._check, self._commit_state]

    def new_estimator(self) -> NeuralEstimator:
        return NeuralEstimator(self, self._timings, self.block_size)

    def propose(self, runner: Runner, batch: DraftBatch) -> None:
        self._timings.steps = self._draft(runner, batch)

    def catch_up(self, runner: Runner, sequences: Sequence[CachedSequence], *, whole: bool) -> None:
        while parts := self._next_backlog(sequences, self._prefill.max_rows):
            self._read(runner, self._prefill, parts)
            if not whole:
                return
        for sequence in sequences if self._commit_state.ops else ():
            cursor, end = sequence.draft_cursors[self.name], sequence.cursor.num_computed
            if cursor.num_committed < end:
                runner.run(self._commit_state, (sequence, cursor.advance(end, real=end)))

    def warm_up(self, runner: Runner, scratch: CachedSequence, context: int) -> None:
        """Times a few passes, so that the first offer has costs to go on, and checks that the weights make sense."""
        span = Span(0, min(self._prefill.max_rows, WARM_UP_ROWS, context))
        self._read(runner, self._prefill, [(scratch, span)], least_timed=1)
        runner.run(self._check, (scratch, Span(1, 1)))
        if not np.isfinite(runner.device.read(self._checked.buffer)).all():
            raise DamagedDrafterError(
                f"The drafter {self.name} is damaged: its output is not a number. Download it again."
            )
        for _ in range(2):
            scratch.draft_cursors[self.name] = Cursor()
            self._timings.steps += self._draft(runner, [(scratch, 1)])
        runner.device.wait()

    @abstractmethod
    def _draft(self, runner: Runner, batch: DraftBatch) -> list[DraftStep]: ...

    def _run_step(self, runner: Runner, parts: Sequence[Part]) -> DraftStep:
        return DraftStep([span.rows for _, span in parts], runner.run(self._step, *parts))

    def _run_steps(
        self, runner: Runner, batch: DraftBatch, span_of: Callable[[CachedSequence, int], Span]
    ) -> list[DraftStep]:
        """A pass for each draft index, over the sequences that draft that far."""
        return [
            self._run_step(runner, [(sequence, span_of(sequence, index)) for sequence, count in batch if index < count])
            for index in range(max(count for _, count in batch))
        ]

    def _next_backlog(self, sequences: Sequence[CachedSequence], room: int) -> list[Part]:
        """Advances the cursors over as many rows of it."""
        parts = []
        for sequence in sequences:
            if (rows := min(room, self.backlog(sequence))) > 0:
                cursor, room = sequence.draft_cursors[self.name], room - rows
                parts.append((sequence, cursor.advance(cursor.num_computed + rows, real=sequence.cursor.num_computed)))
        return parts

    def _read(self, runner: Runner, program: Program, parts: list[Part], least_timed: int = MAX_DECODE_ROWS) -> None:
        """A pass of fewer rows than `least_timed` says little of the cost of a token."""
        if not program.ops:  # a drafter with no cache of its own
            return
        stopwatch = runner.run(program, *parts)
        if len(parts) == 1 and parts[0][1].rows >= least_timed:
            self._timings.prefill = parts[0][1], stopwatch
