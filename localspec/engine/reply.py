"""The loop that makes one reply: prefill, then rounds until a stop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from localspec.engine.events import Candidate, Event, Finished, Part, Progress, Round, Started, Timings, Token
from localspec.engine.prompts import Prompt
from localspec.engine.sampling import SamplerSetup
from localspec.engine.session import Session, VerifyResult
from localspec.speculation.drafter import Drafter
from localspec.speculation.policy import Policy
from localspec.text.alignment import TokenAligner
from localspec.text.reader import joined
from localspec.text.thinking import Phase


@dataclass
class _Kept:
    """What a reply takes from one verify result."""

    result: VerifyResult
    count: int = 0
    text: str = ""
    parts: list[Part] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)

    def add(self, text: str, parts: list[Part]) -> None:
        self.text += text
        self.parts += parts


@dataclass
class Reply:
    session: Session
    policy: Policy
    drafters: Sequence[Drafter]
    setup: SamplerSetup
    write_masks: Callable[[NDArray[np.uint32]], None]
    prompt: Prompt
    piece: Callable[[int], bytes]
    end_ids: frozenset[int]
    limit: int
    top_logprobs: int | None
    cache_prompt: bool
    cancelled: Callable[[], bool]
    _rounds: list[Round] = field(default_factory=list)
    _ids: list[int] = field(default_factory=list)
    _logprobs: list[float] = field(default_factory=list)
    _aligner: TokenAligner = field(default_factory=TokenAligner)
    _thinking_n: int = 0
    _reason: Literal["stop", "length"] | None = None

    def events(self, subject: str) -> Iterator[Event]:
        prompt, reader = self.prompt.ids, self.prompt.reader
        start = time.perf_counter()
        self.session.begin(prompt, cache_prompt=self.cache_prompt)
        cached = self.session.evaluated
        yield Started(len(prompt), cached, time.perf_counter() - start)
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
        yield Finished(
            text="".join(each.text for each in self._rounds),
            prompt_ids=tuple(prompt),
            ids=tuple(self._ids),
            logprobs=tuple(self._logprobs),
            finish_reason="length" if reader.violation else self._reason or "cancelled",
            timings=timings,
            parts=joined(part for each in self._rounds for part in each.parts),
            thinking_n=self._thinking_n,
            stop_string=reader.stop_string,
            violation=reader.violation,
        )

    def _round(self) -> Round | None:
        """None if the reply was cancelled while a drafter was catching up."""
        start = time.perf_counter()
        while True:  # each pass of a catch-up shows what the rest would cost, so the choice is made again
            choice = self.policy.choose(self.drafters, len(self._ids), self.limit - len(self._ids))
            if not (choice.drafter and choice.drafter.catch_up()):
                break
            if self.cancelled():
                return None
        grammar = self.prompt.constraints.grammar
        self.setup.constrain(self.prompt.constraints.forced, masked=grammar is not None)
        before_verify = (lambda drafts: self.write_masks(grammar.masks(drafts))) if grammar else None
        result = self.session.speculate(choice, self.setup, before_verify)
        self.policy.observe(result.submitted + 1, result.seconds)
        kept = self._keep(result)
        self.session.commit(kept.result, kept.count)
        return Round(
            text=kept.text,
            ids=tuple(kept.result.tokens[: kept.count]),
            drafter=choice.drafter.name if choice.drafter else None,
            drafted=result.submitted,
            accepted=min(kept.result.accepted, kept.count),
            seconds=time.perf_counter() - start,
            parts=joined(kept.parts),
            tokens=tuple(kept.tokens),
            plain_seconds=self.policy.plain_seconds(),
        )

    def _keep(self, result: VerifyResult) -> _Kept:
        """Takes tokens up to the first that ends the reply or changes its course."""
        reader, constraints = self.prompt.reader, self.prompt.constraints
        kept = _Kept(result)
        for row, (token, logprob) in enumerate(zip(result.tokens, result.logprobs, strict=True)):
            grammar = constraints.grammar
            substitute = constraints.substitute(self.piece(token), ends_reply=token in self.end_ids)
            if substitute is not None:
                # To the session and the drafters it is the target's own token, after a rejected draft.
                token, logprob = substitute, math.nan
                kept.result = replace(result, tokens=[*result.tokens[:row], token])
            self._ids.append(token)
            self._logprobs.append(logprob)
            kept.count += 1
            place = self._read(token, kept)
            if self.top_logprobs is not None:
                kept.tokens.append(Token(token, self.piece(token), logprob, place, self._top(result, row)))
                self._aligner.add(kept.tokens[-1])
            if place == "end" or reader.is_over:
                self._reason = "stop"
            elif len(self._ids) == self.limit:
                self._reason = "length"
            if self._reason:
                kept.add(*reader.finish(cut_off=place != "end"))
                break
            if not constraints.took(token, grammar) or substitute is not None:
                break
        if self.top_logprobs is not None:
            kept.parts = self._aligner.align(kept.parts, final=bool(self._reason))
        return kept

    def _read(self, token: int, kept: _Kept) -> Literal["thinking", "answer", "end"]:
        if token in self.end_ids:
            return "end"
        reader = self.prompt.reader
        was_thinking = reader.thinking.phase == Phase.THINKING
        kept.add(*reader.push(self.piece(token)))
        if was_thinking or reader.thinking.phase in (Phase.THINKING, Phase.GAP):
            self._thinking_n += 1
            return "thinking"
        return "answer"

    def _top(self, result: VerifyResult, row: int) -> tuple[Candidate, ...]:
        ids, logprobs = (each[row, : self.top_logprobs].tolist() for each in (result.top_tokens, result.top_logprobs))
        pairs = zip(ids, logprobs, strict=True)  # -1 fills the places for which no token is left
        return tuple(Candidate(token, self.piece(token), value) for token, value in pairs if token >= 0)


def _rates(stem: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{stem}_ms": 1000 * seconds,
        f"{stem}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stem}_per_second": tokens / seconds if tokens else 0.0,
    }
