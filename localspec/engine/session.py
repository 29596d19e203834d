"""One sequence of tokens on a device: its prefill, and its rounds of drafting and verifying."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device
from localspec.engine.sampling import SamplerSetup
from localspec.errors import LocalspecError
from localspec.models.decoder import Decoder
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import VERIFY_ROWS
from localspec.program.recorder import record
from localspec.program.round_state import Fault, RoundState, Span
from localspec.speculation.drafter import Drafter
from localspec.speculation.policy import Choice

_FAULTS = {
    Fault.NOT_FINITE: "The model's output is not a number, so its file is probably damaged. Download it again.",
    Fault.ALL_BANNED: "Every token is banned, so there is nothing to generate. Remove a logit bias.",
}


@dataclass(frozen=True)
class Verdict:
    """The accepted drafts and then the target's own token. None of them is real until it is committed."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: NDArray[np.int32]  # [token, TOP_LOGPROBS], filled as far as the sampler settings ask
    top_logprobs: NDArray[np.float32]
    seconds: float  # of the target's pass

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1


class Session:
    """The cache holds tokens[:evaluated]. Between rounds that is every token but the last, the next round's anchor."""

    def __init__(
        self, model: Decoder, drafters: Sequence[Drafter], device: Device, state: RoundState, layout: CacheLayout
    ) -> None:
        self.drafters = drafters
        self._device, self._state, self._layout = device, state, layout
        self._prefill = record(state, device.prefill_rows, model.hidden)
        self._verify = record(state, VERIFY_ROWS, lambda p: p.verify(model.logits(p)))
        self.programs = (self._prefill, self._verify)
        self.tokens: list[int] = []
        self.evaluated = 0

    def forget(self) -> None:
        self.tokens, self.evaluated = [], 0
        self._device.write(self._layout.page_table, np.arange(self._layout.pages, dtype=np.int32))
        for drafter in self.drafters:
            drafter.forget()

    def begin(self, prompt: Sequence[int]) -> None:
        """Makes the prompt the sequence, keeping what is cached of the start that it shares with the one before."""
        pairs = enumerate(zip(self.tokens, prompt, strict=False))
        kept = next((index for index, (old, new) in pairs if old != new), min(len(self.tokens), len(prompt)))
        self.tokens = list(prompt)
        self.evaluated = min(self.evaluated, kept, len(prompt) - 1)
        self._device.write(self._state.tokens, np.array(prompt[kept:], np.int32), kept)
        for drafter in self.drafters:
            drafter.begin(self.tokens, kept)

    def prefill(self) -> Iterator[None]:
        """Evaluates all but the last token, pausing after each chunk. Chunks that were done stay cached."""
        while rows := min(self._prefill.max_rows, len(self.tokens) - 1 - self.evaluated):
            self._device.run(self._prefill, Span(self.evaluated, rows))
            self.evaluated += rows
            yield

    def speculate(
        self, choice: Choice, setup: SamplerSetup, before_verify: Callable[[list[int]], None] | None = None
    ) -> Verdict:
        """Drafts and verifies. It waits for the device only once, and once more to show `before_verify` any drafts."""
        setup.start_round(self._device, self.evaluated, certain_drafts=bool(choice.drafter and choice.drafter.certain))
        if choice.drafter:
            choice.drafter.draft(choice.length)
        if before_verify:
            before_verify(self._device.read(self._state.tokens, len(self.tokens), choice.length).tolist())
        return self.verify(Span(self.evaluated, choice.length + 1))

    def verify(self, span: Span) -> Verdict:
        stopwatch = self._device.run(self._verify, span)
        verdict = self._device.read(self._state.verdict)[0]
        if verdict["fault"]:
            raise LocalspecError(_FAULTS[Fault(verdict["fault"])])
        tokens, logprobs, top_tokens, top_logprobs = (
            verdict[field][: verdict["accepted"] + 1] for field in ("tokens", "logprobs", "top_tokens", "top_logprobs")
        )
        return Verdict(tokens.tolist(), logprobs.tolist(), top_tokens, top_logprobs, stopwatch.seconds)

    def commit(self, verdict: Verdict, count: int) -> None:
        """Makes the verdict's first `count` tokens real, for the target and every drafter alike."""
        tokens = verdict.tokens[:count]
        self._device.write(self._state.tokens, np.array(tokens, np.int32), len(self.tokens))
        self.tokens += tokens
        self.evaluated += count
        for drafter in self.drafters:
            drafter.commit(tokens, verdict.accepted)
