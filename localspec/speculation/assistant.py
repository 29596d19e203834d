"""Drafts with Gemma 4's assistant, which needs only the target's KV cache and its last hidden state."""

from localspec.models.decoder import Tap
from localspec.models.gemma4_assistant import Assistant
from localspec.program.batch import Span
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_STEP_ROWS, Tensor
from localspec.program.recorder import Recorder, record
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.drafter import DraftBatch, Runner
from localspec.speculation.neural import NeuralDrafter
from localspec.speculation.neural_estimator import DraftStep


def draft_span(anchor: int, index: int) -> Span:
    """Every step has the anchor's RoPE position, and attends to what came before the anchor."""
    return Span(anchor + index, 1, replayed=index, rope_offset=-index)


class AssistantDrafter(NeuralDrafter):
    """It caches nothing, so catching up only moves its cursor."""

    eager = True
    max_backlog = 0

    def __init__(self, name: str, network: Assistant, buffers: StepBuffers, layout: CacheLayout) -> None:
        ring = layout.add_history("outputs", network.tapped_width, 1)
        self.taps = self.prefill_taps = [Tap(ring)]

        def logits(p: Recorder) -> Tensor:
            return network.draft_logits(p, ring)

        step = record(buffers, buffers.slots, lambda p: p.propose(logits(p)))
        super().__init__(name, buffers, MAX_STEP_ROWS, lambda _: None, step, logits)

    def _draft(self, runner: Runner, batch: DraftBatch) -> list[DraftStep]:
        return self._run_steps(runner, batch, lambda sequence, index: draft_span(len(sequence.tokens) - 1, index))
