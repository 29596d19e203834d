"""The stream format that /v1/chat/completions and /v1/completions share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import ClassVar

from pydantic import Field

from localspec.engine.events import ROUND_FIGURES, Finished, Part, Progress, Round, Started, Swapped, Timings
from localspec.engine.worker.messages import Queued
from localspec.server.body import Fields
from localspec.server.errors import ApiError
from localspec.server.protocols.common import Format
from localspec.server.protocols.content import Json
from localspec.server.protocols.writer import Writer, frame, new_id, outcome
from localspec.server.settings import MAX_CHOICES
from localspec.server.tickets import Reply

_FINISH_REASONS = {"stop": "stop", "length": "length", "calls": "tool_calls"}


class StreamOptions(Fields):
    include_usage: bool | None = None


class ChunkFields(Fields):
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    n_cmpl: int | None = Field(None, ge=1, le=MAX_CHOICES)  # llama-server's
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    json_schema: Json | None = None  # llama-server's
    return_progress: bool | None = None
    return_rounds: bool | None = None
    return_waits: bool | None = None

    @property
    def choices(self) -> int:
        if self.n and self.n_cmpl and self.n != self.n_cmpl:
            raise ApiError(400, "n and n_cmpl mean the same, so they cannot differ. Leave one out.", "n_cmpl")
        return self.n or self.n_cmpl or 1

    def wanted_schema(self) -> Json | None:
        schema = self.response_format.wanted() if self.response_format else None
        return self.json_schema if schema is None else schema

    def token_detail(self, top_logprobs: int | None) -> int | None:
        return 0 if top_logprobs is None and self.return_rounds else top_logprobs


class ChoiceFormat(ABC):
    """How one API spells a choice. Each choice has its own, which may keep count of what it has written."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def opening(self) -> Json | None:
        return None

    @abstractmethod
    def empty(self) -> Json: ...

    @abstractmethod
    def part(self, part: Part) -> Json | None: ...

    @abstractmethod
    def whole(self, reply: Finished) -> Json: ...

    @abstractmethod
    def logprobs(self, parts: Sequence[Part]) -> Json | None: ...


class PrefillProgress:
    def __init__(self) -> None:
        self._starts: dict[int, tuple[Started, float]] = {}  # by a choice's index, with the time

    def of(self, index: int, event: Started | Progress) -> Json | None:
        """llama-server's prompt_progress, unless the event says nothing new."""
        if isinstance(event, Started):
            self._starts[index] = event, time.perf_counter() - event.seconds
        elif not event.done:
            return None
        started, start_time = self._starts[index]
        total, cached = started.prompt_n, started.cache_n
        processed = cached
        if isinstance(event, Progress):  # the last token belongs to the first round
            processed = total if event.done == event.total else cached + event.done
        seconds = event.seconds if isinstance(event, Started) else time.perf_counter() - start_time
        return {"total": total, "cache": cached, "processed": processed, "time_ms": 1000 * seconds}


class ChunkWriter(Writer):
    def __init__(self, fields: ChunkFields, logprobs: bool, new_format: Callable[[], ChoiceFormat]) -> None:
        super().__init__()
        self._logprobs, self.tells_of_waits = logprobs, bool(fields.return_waits)
        self._with_progress, self._with_rounds = fields.return_progress, fields.return_rounds
        self._with_usage = fields.stream_options and fields.stream_options.include_usage
        self._formats = [new_format() for _ in range(fields.choices)]
        self._id = new_id(self._formats[0].ID_PREFIX)
        self._progress = PrefillProgress()
        self._replies: list[Reply] = []

    def opening(self, started: Started | None) -> Iterable[str]:
        choices = enumerate(each.opening() for each in self._formats)
        return [self._chunk(index, choice) for index, choice in choices if choice] or [self.keep_alive()]

    def wait(self, index: int, event: Queued | Swapped) -> Iterable[str]:
        wait = "queued" if isinstance(event, Queued) else "swapped" if event.out else "resumed"
        return [self._chunk(index, wait=wait)]

    def prefill(self, index: int, event: Started | Progress) -> Iterator[str]:
        if self._with_progress and (progress := self._progress.of(index, event)):
            yield self._chunk(index, prompt_progress=progress)

    def round(self, index: int, done: Round) -> Iterator[str]:
        """A round's statistics are attached to its last chunk."""
        own = self._formats[index]
        choices = [
            choice | {"logprobs": own.logprobs([part]) if self._logprobs else None}
            for part in done.parts
            if (choice := own.part(part))
        ]
        extras = {"round": _statistics(done)} if self._with_rounds else {}
        if choices or extras:
            *others, last = choices or [own.empty()]
            yield from (self._chunk(index, choice) for choice in others)
            yield self._chunk(index, last, **extras)

    def closing(self, reply: Reply) -> Iterable[str]:
        self._replies.append(reply)
        index = reply.index
        choice = self._formats[index].empty() | {"finish_reason": _FINISH_REASONS[outcome(reply.finished)]}
        if len(self._replies) < len(self._formats):
            return [self._chunk(index, choice)]
        totals = _totals(sorted(self._replies, key=lambda each: each.index))
        if self._with_usage:
            usage = frame(self._envelope(self._formats[0].CHUNK_OBJECT, []) | totals)
            return [self._chunk(index, choice), usage, "data: [DONE]\n\n"]
        # A client that did not ask for the chunk without choices may not expect one.
        return [self._chunk(index, choice, **totals), "data: [DONE]\n\n"]

    def failure(self, error: ApiError) -> Iterable[str]:
        return [frame(error.body())]

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {"index": reply.index, "finish_reason": _FINISH_REASONS[outcome(reply.finished)]}
            | own.whole(reply.finished)
            | {"logprobs": own.logprobs(reply.finished.parts) if self._logprobs else None}
            for own, reply in zip(self._formats, replies, strict=True)
        ]
        answer = self._envelope(self._formats[0].WHOLE_OBJECT, choices) | _totals(replies)
        if self._with_rounds:
            answer["rounds"] = [_statistics(done) | {"index": each.index} for each in replies for done in each.rounds]
        return answer

    def _chunk(self, index: int, choice: Json | None = None, **extras: object) -> str:
        choices = [{"index": index, "finish_reason": None, **(choice or self._formats[index].empty())}]
        return frame(self._envelope(self._formats[index].CHUNK_OBJECT, choices) | extras)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self.created, "model": self.model, "choices": choices}


def _totals(replies: Sequence[Reply]) -> Json:
    """The prompt counts once, as the first choice found it: the others take it from the cache."""
    prompt_n, timings = len(replies[0].finished.prompt_ids), joint_timings(replies)
    completion_n = sum(len(reply.finished.ids) for reply in replies)
    usage = {
        "prompt_tokens": prompt_n,
        "completion_tokens": completion_n,
        "total_tokens": prompt_n + completion_n,
        "prompt_tokens_details": {"cached_tokens": timings.cache_n},
        "completion_tokens_details": {"reasoning_tokens": sum(reply.finished.thinking_n for reply in replies)},
    }
    return {"usage": usage, "timings": asdict(timings)}


def joint_timings(replies: Sequence[Reply]) -> Timings:
    """Counts are summed. Time in which several choices were decoded counts once."""
    each = [reply.finished.timings for reply in replies]
    ends = [1000 * (reply.ended_at - replies[0].ended_at) for reply in replies]
    spans = sorted((end - timings.predicted_ms, end) for end, timings in zip(ends, each, strict=True))
    milliseconds, reached = 0.0, spans[0][0]
    for start, end in spans:
        milliseconds, reached = milliseconds + max(end - max(start, reached), 0), max(reached, end)
    tokens = sum(timings.predicted_n for timings in each)
    return replace(
        each[0],
        predicted_n=tokens,
        predicted_ms=milliseconds,
        predicted_per_token_ms=milliseconds / tokens if tokens else 0.0,
        predicted_per_second=1000 * tokens / milliseconds if milliseconds else 0.0,
        draft_n=sum(timings.draft_n for timings in each),
        draft_n_accepted=sum(timings.draft_n_accepted for timings in each),
        rounds=sum(timings.rounds for timings in each),
    )


def _statistics(done: Round) -> Json:
    tokens = [
        {
            "id": token.id,
            "text": token.piece.decode(errors="replace"),
            "bytes": list(token.piece),
            "place": token.place,
            "drafter": done.origin(index),
        }
        for index, token in enumerate(done.tokens)
    ]
    return {name: getattr(done, name) for name in ROUND_FIGURES} | {"tokens": tokens}
