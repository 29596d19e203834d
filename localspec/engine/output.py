"""A sequence's output: detokenizes verified tokens, checks the stops, and makes the request's events."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

from localspec.cache.sequence import CachedSequence
from localspec.engine.constraints import Constraints
from localspec.engine.events import Candidate, Event, Finished, Part, Progress, Round, Started, Timings, Token
from localspec.speculation.drafter import VerifyResult
from localspec.text.alignment import TokenAligner
from localspec.text.reader import ReplyReader, joined
from localspec.text.thinking import Phase


class Output:
    """`piece` gives a token's bytes. `context`, `prompt` and `sampling` are only reported, in Finished."""

    def __init__(
        self,
        reader: ReplyReader,
        piece: Callable[[int], bytes],
        end_ids: frozenset[int],
        top_logprobs: int | None,
        *,
        context: int | None = None,
        prompt: str = "",
        sampling: Mapping[str, float] | None = None,
    ) -> None:
        self._context, self._prompt, self._sampling = context, prompt, sampling or {}
        self._reader, self._piece, self._end_ids, self._top_logprobs = reader, piece, end_ids, top_logprobs
        self.finish_reason: Literal["stop", "length"] | None = None
        self._rounds: list[Round] = []
        self._logprobs: list[float] = []
        self._aligner = TokenAligner()
        self._cached = self._prefilled = self._thinking_n = 0
        self._admitted_at = self._prefilled_at = self._last_event_at = 0.0
        self.waited = 0.0  # seconds since its last event, of steps that served only others

    def started(self, sequence: CachedSequence, model: str, admitted_at: float) -> list[Event]:
        self._cached, self._admitted_at = sequence.cursor.num_computed, admitted_at
        progress = self.prefilled(sequence, model)
        started = Started(len(sequence.tokens), self._cached, self._prefilled_at - admitted_at, sequence.slot)
        return [started, progress] if progress.total else [started]

    def prefilled(self, sequence: CachedSequence, model: str) -> Progress:
        self._prefilled = sequence.cursor.num_computed - self._cached
        self._prefilled_at = self._last_event_at = time.perf_counter()
        self.waited = 0.0
        total = len(sequence.tokens) - 1 - self._cached
        return Progress("prefill", model, self._prefilled, total, self._prefilled_at - self._admitted_at)

    def take(
        self, result: VerifyResult, constraints: Constraints, room: int
    ) -> tuple[list[int], VerifyResult, Callable[[], Round]]:
        """Takes tokens up to the first that ends the reply or changes its constraints, and at most `room`.

        Returns them; the result, in which a token that a constraint replaced counts as a rejected draft; and a function
        that gives the round, to be called before the next `take`. Unless their text may cut the round short, that
        function is what reads it. It cannot be left to cut the round: by then a recurrent state may have taken them in.
        """
        tokens = result.tokens
        if (
            len(tokens) >= room
            or not self._end_ids.isdisjoint(tokens)
            or constraints.may_change(len(tokens))
            or self._reader.may_turn(b"".join(map(self._piece, tokens)))
        ):
            taken, result = self._read(result, constraints, room)
            return list(taken.ids), result, lambda: taken

        def read() -> Round:
            whole, _ = self._read(result, constraints, room)
            assert list(whole.ids) == tokens and not (self.finish_reason or constraints.forced or constraints.grammar)
            return whole

        return tokens, result, read

    def _read(self, result: VerifyResult, constraints: Constraints, room: int) -> tuple[Round, VerifyResult]:
        ids: list[int] = []
        tokens: list[Token] = []
        texts: list[tuple[str, list[Part]]] = []
        for row, (token, logprob) in enumerate(zip(result.tokens, result.logprobs, strict=True)):
            grammar = constraints.grammar
            substitute = constraints.substitute(self._piece(token), ends_reply=token in self._end_ids)
            if substitute is not None:
                token, logprob, result = substitute, math.nan, replace(result, tokens=[*ids, substitute])
            ids.append(token)
            self._logprobs.append(logprob)
            place = self._detokenize(token, texts)
            if self._top_logprobs is not None:
                tokens.append(Token(token, self._piece(token), logprob, place, self._top(result, row)))
                self._aligner.add(tokens[-1])
            if place == "end" or self._reader.is_over or len(ids) == room:
                stopped = place == "end" or (self._reader.is_over and not self._reader.lines.reached)
                self.finish_reason = "stop" if stopped else "length"
                texts.append(self._reader.finish(cut_off=place != "end"))
                break
            if not constraints.accept(token, grammar) or substitute is not None:
                break
        parts = [part for _, each in texts for part in each]
        if self._top_logprobs is not None:
            parts = self._aligner.align(parts, final=bool(self.finish_reason))
        text, accepted = "".join(text for text, _ in texts), min(result.accepted, len(ids))
        taken = Round(text, tuple(ids), None, result.submitted, accepted, 0, joined(parts), tuple(tokens))
        return replace(taken, extended=result.extended), result

    def record(self, taken: Round, drafter: str | None, plain_seconds: float | None) -> Round:
        """Completes a round once it is committed. Its time includes any catching up that came before it."""
        start, self._last_event_at = self._last_event_at, time.perf_counter()
        seconds, waited, self.waited = self._last_event_at - start, self.waited, 0.0
        plain_seconds = None if plain_seconds is None else plain_seconds + waited
        self._rounds.append(replace(taken, drafter=drafter, seconds=seconds, plain_seconds=plain_seconds))
        return self._rounds[-1]

    def finished(self, sequence: CachedSequence) -> Finished:
        prompt_n, reader, rounds = sequence.num_prompt_tokens, self._reader, self._rounds
        timings = Timings(
            cache_n=self._cached,
            prompt_n=prompt_n - self._cached,
            **_rates("prompt", self._prefilled, self._prefilled_at - self._admitted_at),
            predicted_n=sequence.num_generated,
            **_rates("predicted", sequence.num_generated, self._last_event_at - self._prefilled_at),
            draft_n=sum(each.drafted for each in rounds),
            draft_n_accepted=sum(each.accepted for each in rounds),
            rounds=len(rounds),
        )
        return Finished(
            text="".join(each.text for each in rounds),
            prompt_ids=tuple(sequence.tokens[:prompt_n]),
            ids=tuple(sequence.tokens[prompt_n:]),
            logprobs=tuple(self._logprobs),
            finish_reason="length" if reader.violation else self.finish_reason or "cancelled",
            timings=timings,
            parts=joined(part for each in rounds for part in each.parts),
            thinking_n=self._thinking_n,
            stop_string=reader.stop_string,
            violation=reader.violation,
            filled_context=len(sequence.tokens) == self._context,
            prompt=self._prompt,
            sampling=self._sampling,
        )

    def _detokenize(self, token: int, texts: list[tuple[str, list[Part]]]) -> Literal["thinking", "answer", "end"]:
        if token in self._end_ids:
            return "end"
        was_thinking = self._reader.thinking.phase == Phase.THINKING
        texts.append(self._reader.push(self._piece(token)))
        if was_thinking or self._reader.thinking.phase in (Phase.THINKING, Phase.GAP):
            self._thinking_n += 1
            return "thinking"
        return "answer"

    def _top(self, result: VerifyResult, row: int) -> tuple[Candidate, ...]:
        ids, logprobs = (each[row, : self._top_logprobs].tolist() for each in (result.top_tokens, result.top_logprobs))
        pairs = zip(ids, logprobs, strict=True)  # -1 pads a list for which too few tokens are left
        return tuple(Candidate(token, self._piece(token), value) for token, value in pairs if token >= 0)


def _rates(stem: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{stem}_ms": 1000 * seconds,
        f"{stem}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stem}_per_second": tokens / seconds if tokens else 0.0,
    }
