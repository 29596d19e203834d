"""The loop that makes one reply: prefill, then rounds until a stop."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from localspec.engine.events import Event, Finished, Progress, Round, Timings
from localspec.engine.sampling import SamplerSetup
from localspec.engine.session import Session, Verdict
from localspec.speculation.drafter import Drafter
from localspec.speculation.policy import Policy
from localspec.text.stream import TextStream


@dataclass
class Reply:
    session: Session
    policy: Policy
    drafters: Sequence[Drafter]
    setup: SamplerSetup
    stream: TextStream
    end_ids: frozenset[int]
    limit: int
    cancelled: Callable[[], bool]
    _rounds: list[Round] = field(default_factory=list)
    _ids: list[int] = field(default_factory=list)
    _logprobs: list[float] = field(default_factory=list)
    _reason: Literal["stop", "length"] | None = None

    def events(self, prompt: Sequence[int], subject: str) -> Iterator[Event]:
        start = time.perf_counter()
        self.session.begin(prompt)
        cached = self.session.evaluated
        to_read = len(prompt) - 1 - cached
        if to_read:
            yield Progress("prefill", subject, 0, to_read)
        for _ in self.session.prefill():
            yield Progress("prefill", subject, self.session.evaluated - cached, to_read)
            if self.cancelled():
                break
        read, prefill_seconds = self.session.evaluated - cached, time.perf_counter() - start

        start = time.perf_counter()
        while read == to_read and not self._reason and not self.cancelled() and (done := self._round()):
            self._rounds.append(done)
            yield done
        timings = Timings(
            cache_n=cached,
            prompt_n=len(prompt) - cached,
            **_rates("prompt", read, prefill_seconds),
            predicted_n=len(self._ids),
            **_rates("predicted", len(self._ids), time.perf_counter() - start),
            draft_n=sum(each.drafted for each in self._rounds),
            draft_n_accepted=sum(each.accepted for each in self._rounds),
            rounds=len(self._rounds),
        )
        text = "".join(each.text for each in self._rounds)
        yield Finished(
            text, tuple(prompt), tuple(self._ids), tuple(self._logprobs), self._reason or "cancelled", timings
        )

    def _round(self) -> Round | None:
        """None if the reply was cancelled while a drafter was catching up."""
        start = time.perf_counter()
        choice = self.policy.choose(self.drafters, len(self._ids), self.limit - len(self._ids))
        while choice.drafter and choice.drafter.catch_up():
            if self.cancelled():
                return None
        verdict = self.session.speculate(choice, self.setup)
        self.policy.observe(choice.length + 1, verdict.seconds)
        text, count = self._keep(verdict)
        self.session.commit(verdict, count)
        return Round(
            text=text,
            ids=tuple(verdict.tokens[:count]),
            drafter=choice.drafter.name if choice.drafter else None,
            drafted=choice.length,
            accepted=min(verdict.accepted, count),
            seconds=time.perf_counter() - start,
        )

    def _keep(self, verdict: Verdict) -> tuple[str, int]:
        """Takes tokens up to the first that ends the reply. Returns their text, and how many they are."""
        text, before = "", len(self._ids)
        for token, logprob in zip(verdict.tokens, verdict.logprobs, strict=True):
            self._ids.append(token)
            self._logprobs.append(logprob)
            if token not in self.end_ids:
                text += self.stream.push(token)
            if token in self.end_ids or self.stream.stopped:
                self._reason = "stop"
            elif len(self._ids) == self.limit:
                self._reason = "length"
            if self._reason:
                text += self.stream.finish()
                break
        return text, len(self._ids) - before


def _rates(stem: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{stem}_ms": 1000 * seconds,
        f"{stem}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stem}_per_second": tokens / seconds if tokens else 0.0,
    }
