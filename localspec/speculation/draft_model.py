"""Drafts with a smaller model that shares the target's vocabulary."""

from collections.abc import Sequence

from localspec.backends.device import Device
from localspec.models.decoder import Decoder
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.program.recorder import Program, record, state_committing
from localspec.program.step_buffers import CommittedState, Span, StepBuffers
from localspec.speculation.neural import NeuralDrafter

_TIMED_DEPTH = 4096


class DraftModel(NeuralDrafter):
    """A plain one reads a prompt only once the policy wants it to. A hybrid must be in step at every checkpoint."""

    def __init__(self, name: str, model: Decoder, device: Device, state: StepBuffers) -> None:
        step = record(state, MAX_DECODE_ROWS, lambda p: p.propose(model.draft_logits(p)))
        super().__init__(name, device, state, model.hidden, step, model.draft_logits)
        self._commit_state = state_committing(step)
        self.programs = [*self.programs, self._commit_state]

    def warm_up(self, context: int) -> None:
        """Attention makes a long prompt several times as dear to catch up on as its first tokens suggest."""
        super().warm_up(context)
        rows = min(self._read.max_rows, 2 * MAX_DECODE_ROWS)
        if (depth := min(context - rows, _TIMED_DEPTH)) >= 8 * rows and not self._commit_state.ops:
            turns = [[self._device.run(self._read, Span(at, rows)) for at in (0, depth)] for _ in range(2)]
            self._device.wait()
            shallow, deep = (min(each.seconds for each in tries) for tries in zip(*turns, strict=True))
            self._growth = (deep / shallow - 1) / depth if 0 < shallow < deep else 0.0

    def begin(self, tokens: Sequence[int], kept: int, cached: int) -> None:
        super().begin(tokens, kept, cached)
        self._committed = CommittedState(cached)

    def follow(self, end: int) -> None:
        self.evaluated = min(self.evaluated, end)  # a round may have failed after its drafts
        if not self._commit_state.ops:
            return
        while self.evaluated < end:
            self._advance(self._read, min(end, self.evaluated + self._read.max_rows))
        if self._committed.count < end:
            self._advance(self._commit_state, end)

    def catch_up(self) -> bool:
        if self._length - self.evaluated <= MAX_DECODE_ROWS:  # the first step takes these in its stride
            return False
        self._advance(self._read, min(self._length - 1, self.evaluated + self._read.max_rows))
        self._device.wait()  # the next offer needs this pass's time
        return True

    def _propose(self, count: int) -> None:
        for end in range(self._length, self._length + count):
            self._advance(self._step, end)

    def _take_back(self, skipped: int) -> None:
        super()._take_back(skipped)
        self.evaluated -= skipped

    def _advance(self, program: Program, end: int) -> None:
        self._run(program, self._committed.span(self.evaluated, end - self.evaluated, real=self._length - 1))
        self.evaluated = end
