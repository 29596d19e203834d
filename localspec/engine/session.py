"""The current sequence of tokens on a device: its prefill, and its rounds of drafting and verifying."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device, DeviceFaultError
from localspec.cache.checkpoint_positions import LONGEST_GAP, first_turn_end, plan_stops
from localspec.cache.pages import shared_length
from localspec.cache.prefix_cache import PrefixCache
from localspec.engine.sampling import SamplerSetup
from localspec.errors import LocalspecError
from localspec.models.decoder import Decoder
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.program.recorder import PassKind, record, state_committing
from localspec.program.step_buffers import CommittedState, Fault, Span, StepBuffers
from localspec.speculation.drafter import Drafter
from localspec.speculation.policy import Choice

_FAULTS = {
    Fault.NOT_FINITE: "The model's output is not a number, so its file is probably damaged. Download it again.",
    Fault.ALL_BANNED: "Every token is banned, so there is nothing to generate. Remove a logit bias.",
}


@dataclass(frozen=True)
class VerifyResult:
    """The accepted drafts and then the target's own token. None of them is real until it is committed."""

    tokens: list[int]
    logprobs: list[float]
    top_tokens: NDArray[np.int32]  # [token, TOP_LOGPROBS], filled as far as the sampler settings ask
    top_logprobs: NDArray[np.float32]
    seconds: float  # of the target's pass
    submitted: int  # drafts, which are fewer than were asked for if the draft stopped early
    buckets: list[int]

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1


class Session:
    """The cache holds tokens[:evaluated]. Between rounds that is every token but the last, the next round's anchor."""

    def __init__(
        self,
        model: Decoder,
        drafters: list[Drafter],
        device: Device,
        state: StepBuffers,
        layout: CacheLayout,
        end_ids: Collection[int],
    ) -> None:
        self.drafters = drafters
        self._device, self._state, self._layout = device, state, layout
        self._end_ids = end_ids
        self.host_budget = 0  # of the prefix cache, from the next forget() on
        self.prefill_program = record(state, device.prefill_rows, model.hidden, PassKind.PREFILL)
        self.verify_program = record(state, MAX_DECODE_ROWS, lambda p: p.verify(model.logits(p)))
        self._commit_state = state_committing(self.verify_program)
        self.programs = [self.prefill_program, self.verify_program, self._commit_state]
        self.programs += [program for drafter in drafters for program in drafter.programs]

    def forget(self) -> None:
        """Empties the cache, and must precede the first use. Until the next begin(), page n holds the nth run."""
        self.tokens: list[int] = []
        self.evaluated = self._checkpointed = 0
        self._committed, self._stops = CommittedState(), list[int]()
        self.cache = PrefixCache(self._device, self._layout, self.host_budget)
        if self._layout.paged:
            self._device.write(self._layout.page_table, np.arange(self._layout.pages, dtype=np.int32))
        for drafter in self.drafters:
            drafter.forget()

    def begin(self, prompt: Sequence[int], *, cache_prompt: bool = True) -> None:
        """Makes the prompt the sequence, from the longest start of it that the cache can serve.

        Without `cache_prompt` it takes nothing from earlier requests, and is cached beside them like any other.
        """
        self._checkpoint()
        prompt = list(prompt)
        kept = shared_length(self.tokens, prompt)
        with self._forgetting_on_fault():
            resumed = self.cache.resume(prompt[:-1] if cache_prompt else [], self.evaluated)
        self.tokens = prompt
        self.evaluated = self._checkpointed = self._committed.count = resumed.position
        self._stops = plan_stops(prompt, resumed, self._end_ids) if self.cache.has_state else [len(prompt) - 1]
        self._device.write(self._state.tokens, np.array(prompt[kept:], np.int32), kept)
        for drafter in self.drafters:
            drafter.begin(prompt, kept, self.cache.pages.drafted(drafter.name))
            if not cache_prompt:
                drafter.hide_earlier_text()

    def prefill(self) -> Iterator[None]:
        """Evaluates all but the last token, pausing after each chunk. Chunks that were done stay cached."""
        system_end = first_turn_end(self.tokens, self._end_ids)
        for stop in self._stops:
            while rows := min(self.prefill_program.max_rows, stop - self.evaluated):
                self._reserve(rows)
                self._device.run(self.prefill_program, self._committed.span(self.evaluated, rows, real=stop))
                self.evaluated += rows
                for drafter in self.drafters:
                    drafter.follow(self.evaluated)
                with self._forgetting_on_fault():
                    self._device.wait()  # so that progress is true, and a cancel finds nothing queued
                if self.evaluated == stop:
                    self._checkpoint(opens_conversations=stop == system_end)
                yield

    def speculate(
        self, choice: Choice, setup: SamplerSetup, before_verify: Callable[[list[int]], None] | None = None
    ) -> VerifyResult:
        """Drafts and verifies. It waits for the device only once, and once more to show `before_verify` any drafts."""
        self._reserve(choice.length + 1)
        certain = bool(choice.drafter and choice.drafter.certain)
        setup.start_round(self._device, self.evaluated, certain_drafts=certain, rule=choice.rule)
        if choice.drafter:
            choice.drafter.draft(choice.length)
        if before_verify:
            with self._forgetting_on_fault():
                before_verify(self._device.read(self._state.tokens, len(self.tokens), choice.length).tolist())
        result = self.verify(self._committed.span(self.evaluated, choice.length + 1, real=self.evaluated))
        if choice.drafter:
            choice.drafter.review(result.submitted, result.buckets)
        return result

    def verify(self, span: Span) -> VerifyResult:
        stopwatch = self._device.run(self.verify_program, span)
        with self._forgetting_on_fault():
            result = self._device.read(self._state.result)[0]
        if result["fault"]:
            raise LocalspecError(_FAULTS[Fault(result["fault"])])
        tokens, logprobs, top_tokens, top_logprobs = (
            result[field][: result["accepted"] + 1] for field in ("tokens", "logprobs", "top_tokens", "top_logprobs")
        )
        drafts = result["drafts"]
        submitted = int(drafts["submitted"]) if drafts["stopped"] else span.rows - 1
        buckets = drafts["buckets"][: drafts["scored"]].tolist()
        return VerifyResult(
            tokens.tolist(), logprobs.tolist(), top_tokens, top_logprobs, stopwatch.seconds, submitted, buckets
        )

    def commit(self, result: VerifyResult, count: int) -> None:
        """Makes the verify result's first `count` tokens real, for the target and every drafter alike."""
        tokens = result.tokens[:count]
        self._device.write(self._state.tokens, np.array(tokens, np.int32), len(self.tokens))
        self.tokens += tokens
        self.evaluated += count
        for drafter in self.drafters:
            drafter.commit(tokens, result.accepted)
        if self.cache.has_state and self.evaluated + MAX_DECODE_ROWS > self._checkpointed + LONGEST_GAP:
            self._checkpoint()

    def _reserve(self, rows: int) -> None:
        with self._forgetting_on_fault():
            self.cache.pages.reserve(self.evaluated + rows)

    def _checkpoint(self, *, opens_conversations: bool = False) -> None:
        """Leaves nothing pending, and lets the cache know how far the sequence has got."""
        span = self._committed.span(self.evaluated, 0, real=self.evaluated)
        if span.replayed and self._commit_state.ops:
            self._device.run(self._commit_state, span)
        for drafter in self.drafters:
            drafter.follow(self.evaluated)
        self.cache.pages.record(self.tokens, self.evaluated, {each.name: each.evaluated for each in self.drafters})
        with self._forgetting_on_fault():
            self.cache.checkpoint(self.evaluated, opens_conversations=opens_conversations)
        self._checkpointed = self.evaluated

    @contextmanager
    def _forgetting_on_fault(self) -> Iterator[None]:
        """Around each wait, which is when a device reports one."""
        try:
            yield
        except DeviceFaultError:
            self.forget()
            raise
