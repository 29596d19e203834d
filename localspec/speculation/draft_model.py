"""Drafts with a smaller model that shares the target's vocabulary."""

from localspec.cache.sequence import CachedSequence
from localspec.models.decoder import Decoder
from localspec.program.batch import Span
from localspec.program.operands import MAX_DECODE_ROWS, KVLayer
from localspec.program.recorder import record
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.drafter import DraftBatch, Runner
from localspec.speculation.neural import WARM_UP_ROWS, NeuralDrafter
from localspec.speculation.neural_estimator import DraftStep

_TIMED_DEPTH = 4096


class DraftModel(NeuralDrafter):
    """It prefills only once the policy picks it, unless it has a state or a window, which checkpoints hold too."""

    standalone = True
    max_backlog_to_propose = MAX_DECODE_ROWS - 1  # the first step computes these with the anchor

    def __init__(self, name: str, model: Decoder, buffers: StepBuffers, prefill_rows: int) -> None:
        step = record(buffers, buffers.slots * MAX_DECODE_ROWS, lambda p: p.propose(model.draft_logits(p)))
        super().__init__(name, buffers, prefill_rows, model.hidden, step, model.draft_logits)
        windowed = any(not cache.paged for op in step.ops for cache in op.operands(KVLayer))
        self.eager = windowed or bool(self._commit_state.ops)

    def warm_up(self, runner: Runner, scratch: CachedSequence, context: int) -> None:
        """Attention makes a long prompt several times as dear to catch up on as its first tokens suggest."""
        super().warm_up(runner, scratch, context)
        rows = min(self._prefill.max_rows, WARM_UP_ROWS)
        if (depth := min(context - rows, _TIMED_DEPTH)) >= 8 * rows and not self.eager:
            turns = [[runner.run(self._prefill, (scratch, Span(at, rows))) for at in (0, depth)] for _ in range(2)]
            runner.device.wait()
            shallow, deep = (min(each.seconds for each in tries) for tries in zip(*turns, strict=True))
            self._timings.growth = (deep / shallow - 1) / depth if 0 < shallow < deep else 0.0

    def _draft(self, runner: Runner, batch: DraftBatch) -> list[DraftStep]:
        def span_of(sequence: CachedSequence, index: int) -> Span:
            length = len(sequence.tokens)
            return sequence.draft_cursors[self.name].advance(length + index, real=length - 1)

        return self._run_steps(runner, batch, span_of)
