"""The stream format that /v1/chat/completions and /v1/completions share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from localspec.engine.events import Finished, Part, Progress, Round, Started
from localspec.server.body import Fields
from localspec.server.errors import ApiError
from localspec.server.protocols.common import Format
from localspec.server.protocols.content import Json
from localspec.server.protocols.writer import Writer, frame, new_id, outcome, timings

_FINISH_REASONS = {"stop": "stop", "length": "length", "calls": "tool_calls"}


class StreamOptions(Fields):
    include_usage: bool | None = None


class ChunkFields(Fields):
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    json_schema: Json | None = None  # llama-server's
    return_progress: bool | None = None
    return_rounds: bool | None = None

    def wanted_schema(self) -> Json | None:
        schema = self.response_format.wanted() if self.response_format else None
        return self.json_schema if schema is None else schema

    def token_detail(self, top_logprobs: int | None) -> int | None:
        return 0 if top_logprobs is None and self.return_rounds else top_logprobs


class ChunkWriter(Writer, ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, fields: ChunkFields, logprobs: bool) -> None:
        super().__init__()
        self._fields, self.logprobs = fields, logprobs
        self._id = new_id(self.ID_PREFIX)
        self._started = Started(0, 0, 0.0)
        self._start_time = 0.0

    @abstractmethod
    def empty_choice(self) -> Json: ...

    @abstractmethod
    def part_choice(self, part: Part) -> Json | None: ...

    @abstractmethod
    def whole_choice(self, reply: Finished) -> Json: ...

    @abstractmethod
    def logprobs_of(self, parts: Sequence[Part]) -> Json | None: ...

    def chunk(self, choice: Json | None, **extras: object) -> str:
        return frame(self._envelope(self.CHUNK_OBJECT, choice) | extras)

    def prefill(self, event: Started | Progress) -> Iterator[str]:
        if isinstance(event, Started):
            self._started, self._start_time = event, time.perf_counter() - event.seconds
        if self._fields.return_progress and (isinstance(event, Started) or event.done):
            total, cached = self._started.prompt_n, self._started.cache_n
            processed = cached
            if isinstance(event, Progress):  # the last token belongs to the first round
                processed = total if event.done == event.total else cached + event.done
            seconds = event.seconds if isinstance(event, Started) else time.perf_counter() - self._start_time
            progress = {"total": total, "cache": cached, "processed": processed, "time_ms": 1000 * seconds}
            yield self.chunk(self.empty_choice(), prompt_progress=progress)

    def round(self, done: Round) -> Iterator[str]:
        """A round's statistics are attached to its last chunk."""
        choices = [
            choice | {"logprobs": self.logprobs_of([part]) if self.logprobs else None}
            for part in done.parts
            if (choice := self.part_choice(part))
        ]
        extras = {"round": _statistics(done)} if self._fields.return_rounds else {}
        if choices or extras:
            *others, last = choices or [self.empty_choice()]
            yield from map(self.chunk, others)
            yield self.chunk(last, **extras)

    def closing(self, reply: Finished) -> Iterable[str]:
        choice = self.empty_choice() | {"finish_reason": _FINISH_REASONS[outcome(reply)]}
        if self._fields.stream_options and self._fields.stream_options.include_usage:
            return [self.chunk(choice), self.chunk(None, **_totals(reply)), "data: [DONE]\n\n"]
        # A client that did not ask for the chunk without choices may not expect one.
        return [self.chunk(choice, **_totals(reply)), "data: [DONE]\n\n"]

    def failure(self, error: ApiError) -> Iterable[str]:
        return [frame(error.body())]

    def whole(self, rounds: Sequence[Round], reply: Finished) -> Json:
        choice = self.whole_choice(reply) | {"finish_reason": _FINISH_REASONS[outcome(reply)]}
        choice["logprobs"] = self.logprobs_of(reply.parts) if self.logprobs else None
        extras = {"rounds": list(map(_statistics, rounds))} if self._fields.return_rounds else {}
        return self._envelope(self.WHOLE_OBJECT, choice) | _totals(reply) | extras

    def _envelope(self, kind: str, choice: Json | None) -> Json:
        choices = [] if choice is None else [{"index": 0, "finish_reason": None, **choice}]
        return {"id": self._id, "object": kind, "created": self.created, "model": self.model, "choices": choices}


def _totals(reply: Finished) -> Json:
    usage = {
        "prompt_tokens": len(reply.prompt_ids),
        "completion_tokens": len(reply.ids),
        "total_tokens": len(reply.prompt_ids) + len(reply.ids),
        "prompt_tokens_details": {"cached_tokens": reply.timings.cache_n},
        "completion_tokens_details": {"reasoning_tokens": reply.thinking_n},
    }
    return {"usage": usage, "timings": timings(reply)}


def _statistics(done: Round) -> Json:
    tokens = [
        {
            "id": token.id,
            "text": token.piece.decode(errors="replace"),
            "bytes": list(token.piece),
            "place": token.place,
            "drafter": done.drafter if index < done.accepted else None,
        }
        for index, token in enumerate(done.tokens)
    ]
    figures = {"drafter": done.drafter, "drafted": done.drafted, "accepted": done.accepted, "seconds": done.seconds}
    return figures | {"plain_seconds": done.plain_seconds, "tokens": tokens}
