"""Drafts with a smaller model that shares the target's vocabulary."""

from collections.abc import Sequence

import numpy as np

from localspec.backends.device import Device, Stopwatch
from localspec.errors import LocalspecError
from localspec.models.decoder import Decoder
from localspec.program.operands import VERIFY_ROWS, Buffer
from localspec.program.recorder import record
from localspec.program.round_state import RoundState, Span
from localspec.speculation.drafter import Drafter, Offer
from localspec.speculation.estimates import Chance, PassCosts

_PRIOR = 0.75
# An idle drafter's measured costs shrink, so that a slow moment cannot bar it for good.
_COST_KEPT_PER_IDLE_TOKEN = 0.999


class DraftModel(Drafter):
    def __init__(self, name: str, model: Decoder, device: Device, state: RoundState) -> None:
        self.name = name
        self._device = device
        self._logits = Buffer("draft logits", np.dtype(np.float32), (1, model.vocabulary))
        self._prefill = record(state, device.prefill_rows, model.hidden)
        self._step = record(state, VERIFY_ROWS, lambda p: p.propose(model.draft_logits(p)))
        self._check = record(state, 1, lambda p: p.export(model.draft_logits(p), self._logits))
        self.programs = (self._prefill, self._step, self._check)
        self._step_costs = PassCosts()
        self._seconds_per_token = 0.0  # in prefill
        self._passes: list[tuple[Span, Stopwatch]] = []  # of this round
        self._length = self._drafted = self._idle_tokens = 0
        self.forget()

    def warm_up(self, context: int) -> None:
        """Times a few passes, so that the first offer has costs to go on, and checks that the model makes sense."""
        self._run(Span(0, min(self._prefill.max_rows, 2 * VERIFY_ROWS, context)), step=False)
        for _ in range(2):
            self._run(Span(0, 1), step=True)
        self._evaluated = 0
        self._device.run(self._check, Span(0, 1))
        if not np.isfinite(self._device.read(self._logits)).all():
            raise LocalspecError(
                f"The draft model {self.name} is damaged: its output is not a number. Download it again."
            )

    def forget(self) -> None:
        self._evaluated = 0  # positions that its cache holds
        self._chances = [Chance() for _ in range(VERIFY_ROWS - 1)]

    def begin(self, tokens: Sequence[int], kept: int) -> None:
        self._length, self._drafted = len(tokens), 0
        self._evaluated = min(self._evaluated, kept, self._length - 1)

    def offer(self, most: int) -> Offer:
        self._read_stopwatches()
        chances = [_PRIOR]
        for chance in self._chances[:most]:  # with little evidence, a slot is taken to be like the one before
            chances.append(chance.estimate(chances[-1]))
        hope = _COST_KEPT_PER_IDLE_TOKEN**self._idle_tokens
        step = hope * self._step_costs.up_to(1)[0]
        behind = self._length - 1 - self._evaluated
        return Offer(chances[1:], [step * (slot + 1) for slot in range(most)], hope * behind * self._seconds_per_token)

    def catch_up(self) -> bool:
        if self._length - self._evaluated <= VERIFY_ROWS:  # the first step takes these in its stride
            return False
        self._run(Span(self._evaluated, min(self._prefill.max_rows, self._length - 1 - self._evaluated)), step=False)
        return True

    def draft(self, count: int) -> None:
        for end in range(self._length, self._length + count):
            self._run(Span(self._evaluated, end - self._evaluated), step=True)
        self._drafted = count

    def commit(self, tokens: Sequence[int], accepted: int) -> None:
        tried = min(self._drafted, accepted + 1)
        for slot, chance in enumerate(self._chances):
            if slot < tried:
                chance.observe(slot < accepted)
            elif slot >= self._drafted:
                chance.fade(len(tokens))
        self._idle_tokens = 0 if self._drafted else self._idle_tokens + len(tokens)
        self._length += len(tokens)
        self._evaluated = min(self._evaluated, self._length - 1)
        self._drafted = 0

    def _run(self, span: Span, *, step: bool) -> None:
        self._passes.append((span, self._device.run(self._step if step else self._prefill, span)))
        self._evaluated = span.position + span.rows

    def _read_stopwatches(self) -> None:
        for span, stopwatch in self._passes:
            if span.rows >= VERIFY_ROWS:
                self._seconds_per_token = stopwatch.seconds / span.rows
            elif span.rows <= 2:
                self._step_costs.observe(1, stopwatch.seconds)
        self._passes.clear()
