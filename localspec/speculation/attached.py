"""Drafters that read the target's hidden states: the MTP head, and DFlash."""

from localspec.backends.device import Stopwatch
from localspec.cache.sequence import CachedSequence
from localspec.models.dflash import DFlash
from localspec.models.mtp import MtpHead
from localspec.program.batch import Span
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.program.recorder import PassKind, Recorder, record
from localspec.program.step_buffers import StepBuffers
from localspec.speculation.drafter import Runner
from localspec.speculation.neural import NeuralDrafter


def ring_rows(prefill_rows: int) -> int:
    """Of tapped hidden states: a pass of prefill, and the position before it."""
    return prefill_rows + 1


class AttachedDrafter(NeuralDrafter):
    """It caches every real position, idle or not, before the target's hidden state leaves the ring."""

    eager = True
    prefill_kind = PassKind.DECODE  # it caches a few rows in every round, and its share of a prompt's time is tiny


class MtpDrafter(AttachedDrafter):
    def __init__(self, name: str, head: MtpHead, buffers: StepBuffers, prefill_rows: int) -> None:
        step = record(buffers, 1, lambda p: p.propose(head.draft_logits(p)))
        super().__init__(name, buffers, prefill_rows, head.read, step, head.draft_logits)
        self.taps, self.max_backlog = head.taps, prefill_rows - MAX_DECODE_ROWS

    def _draft(self, runner: Runner, sequence: CachedSequence, count: int) -> list[tuple[Span, Stopwatch]]:
        self.prefill(runner, sequence, whole=True)
        # The cursor stays: drafted positions are cached from the head's own states, and again from the target's.
        return [self._run_step(runner, sequence, Span(len(sequence.tokens) - 1 + index, 1)) for index in range(count)]


class DFlashDrafter(AttachedDrafter):
    def __init__(self, name: str, network: DFlash, buffers: StepBuffers, prefill_rows: int) -> None:
        def step(p: Recorder) -> None:
            logits, selector = network.block_logits(p)
            p.propose(logits, block=True, selector=selector)

        self.block_size = min(network.block_size, MAX_DECODE_ROWS)
        block = record(buffers, self.block_size, step)
        super().__init__(name, buffers, prefill_rows, network.read, block, lambda p: network.block_logits(p)[0])
        self.taps, self.max_backlog = network.taps, prefill_rows - MAX_DECODE_ROWS

    def _draft(self, runner: Runner, sequence: CachedSequence, count: int) -> list[tuple[Span, Stopwatch]]:
        self.prefill(runner, sequence, whole=True)
        return [self._run_step(runner, sequence, Span(len(sequence.tokens) - 1, count + 1))]
