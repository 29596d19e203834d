"""Drafters that read the target's hidden states: the MTP head, and DFlash."""

from collections.abc import Sequence

from localspec.backends.device import Device
from localspec.models.dflash import DFlash
from localspec.models.mtp import MtpHead
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.program.recorder import Recorder, record
from localspec.program.step_buffers import Span, StepBuffers
from localspec.speculation.neural import NeuralDrafter


def ring_rows(device: Device) -> int:
    """The target's states that wait to be read: a pass of prefill, and the one before it."""
    return device.prefill_rows + 1


class AttachedDrafter(NeuralDrafter):
    """Reads every real position, idle or not, before its states leave the ring. That takes only keys and values."""

    def follow(self, end: int) -> None:
        if self.evaluated < end:
            self._run(self._read, Span(self.evaluated, end - self.evaluated))
            self.evaluated = end

    def commit(self, tokens: Sequence[int], accepted: int) -> None:
        super().commit(tokens, accepted)
        if self._length - 1 - self.evaluated + MAX_DECODE_ROWS > self._read.max_rows:
            self.follow(self._length - 1)


class MtpDrafter(AttachedDrafter):
    def __init__(self, name: str, head: MtpHead, device: Device, state: StepBuffers) -> None:
        step = record(state, 1, lambda p: p.propose(head.draft_logits(p)))
        super().__init__(name, device, state, head.read, step, head.draft_logits)

    def _propose(self, count: int) -> None:
        self.follow(self._length - 1)
        for position in range(self.evaluated, self.evaluated + count):
            self._run(self._step, Span(position, 1))


class DFlashDrafter(AttachedDrafter):
    stepwise = False

    def __init__(self, name: str, network: DFlash, device: Device, state: StepBuffers) -> None:
        def step(p: Recorder) -> None:
            logits, selector = network.block_logits(p)
            p.propose(logits, block=True, selector=selector)

        self.longest = min(network.block_size, MAX_DECODE_ROWS) - 1
        block = record(state, self.longest + 1, step)
        super().__init__(name, device, state, network.read, block, lambda p: network.block_logits(p)[0])

    def _propose(self, count: int) -> None:
        self.follow(self._length - 1)
        self._run(self._step, Span(self.evaluated, count + 1))

    def _draft_seconds(self, most: int) -> list[float]:
        return self._step_costs.up_to(most + 1)[1:]

    def _step_size(self, span: Span) -> int:
        return span.rows
