"""What drafters that run a network have in common."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from localspec.backends.device import Stopwatch
from localspec.cache.sequence import CachedSequence, Cursor
from localspec.program.batch import Span
from localspec.program.operands import MAX_DECODE_ROWS, Ring, Tensor
from localspec.program.recorder import PassKind, Program, Recorder, record, state_committing
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.drafter import DamagedDrafterError, DraftBatch, Drafter, Runner
from localspec.speculation.neural_estimator import DraftTimings, NeuralEstimator

WARM_UP_ROWS = 2 * MAX_DECODE_ROWS


class NeuralDrafter(Drafter):
    """`prefill` records the caching of real positions, `step` is a pass that drafts, and `logits` records a draft's."""

    block_size: int | None = None  # the rows of a step that drafts them all at once; None drafts a token a step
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
        self._timings.steps = [step for sequence, count in batch for step in self._draft(runner, sequence, count)]

    def prefill(self, runner: Runner, sequence: CachedSequence, *, whole: bool) -> None:
        cursor, end = sequence.draft_cursors[self.name], sequence.cursor.num_computed
        while cursor.num_computed < end:
            span = cursor.advance(min(end, cursor.num_computed + self._prefill.max_rows), real=end)
            stopwatch = runner.run(self._prefill, sequence, span)
            if span.rows >= MAX_DECODE_ROWS:  # a shorter pass says little of the cost of a token
                self._timings.prefill = span, stopwatch
            if not whole:
                return
        if cursor.num_committed < end and self._commit_state.ops:
            runner.run(self._commit_state, sequence, cursor.advance(end, real=end))

    def warm_up(self, runner: Runner, scratch: CachedSequence, context: int) -> None:
        """Times a few passes, so that the first offer has costs to go on, and checks that the weights make sense."""
        span = Span(0, min(self._prefill.max_rows, WARM_UP_ROWS, context))
        self._timings.prefill = span, runner.run(self._prefill, scratch, span)
        runner.run(self._check, scratch, Span(1, 1))
        if not np.isfinite(runner.device.read(self._checked.buffer)).all():
            raise DamagedDrafterError(
                f"The drafter {self.name} is damaged: its output is not a number. Download it again."
            )
        for _ in range(2):
            scratch.draft_cursors[self.name] = Cursor()
            self._timings.steps += self._draft(runner, scratch, 1)
        runner.device.wait()

    @abstractmethod
    def _draft(self, runner: Runner, sequence: CachedSequence, count: int) -> list[tuple[Span, Stopwatch]]:
        """Returns its steps."""

    def _run_step(self, runner: Runner, sequence: CachedSequence, span: Span) -> tuple[Span, Stopwatch]:
        return span, runner.run(self._step, sequence, span)
