"""What the APIs share: the sampler's fields, tools, log-probabilities, and the duties of a writer."""

import codecs
import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from localspec.engine.events import Candidate, Finished, Part, Progress, Round, Started
from localspec.engine.requests import Chat, Request, Sampling, Tool
from localspec.server.body import Fields
from localspec.server.errors import ApiError, unsupported
from localspec.server.protocols.content import Json
from localspec.server.protocols.unsupported import EVERY_API, Unsupported
from localspec.server.settings import MAX_STOP_STRINGS

ToolChoice = Literal["auto", "none", "required"]
ToolName = Annotated[str, Field(pattern=r'^[^\s<>"\\]+$')]

_LOWEST_LOGPROB = -9999.0  # as OpenAI writes minus infinity


class Writer(ABC):
    """Writes one reply, either as frames of server-sent events or whole."""

    def __init__(self) -> None:
        self.model = ""
        self.created = int(time.time())

    @abstractmethod
    def opening(self, started: Started | None) -> Iterable[str]:
        """`started` is None if the request is still waiting."""

    def prefill(self, event: Started | Progress) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    @abstractmethod
    def round(self, done: Round) -> Iterable[str]: ...

    @abstractmethod
    def closing(self, reply: Finished) -> Iterable[str]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[str]: ...

    @abstractmethod
    def whole(self, rounds: Sequence[Round], reply: Finished) -> Json: ...


class Generation(Fields, ABC):
    """The fields that every API takes, llama-server's and localspec's own among them."""

    UNSUPPORTED: ClassVar[Unsupported] = EVERY_API

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    logit_bias: dict[int, float | bool] | list[tuple[int, float | bool]] | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    n_predict: int | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    drafters: list[str] | None = None

    @abstractmethod
    def translate(self) -> tuple[Request, Writer]: ...

    def request(
        self,
        prompt: Chat | str | Sequence[int],
        *,
        cap: int | None = None,
        stop: Sequence[str] = (),
        schema: Json | None = None,
        top_logprobs: int | None = None,
    ) -> Request:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and not self.UNSUPPORTED[name](value, self):
                raise unsupported(name)
        stops = [*stop, *([self.stop] if self.stop and isinstance(self.stop, str) else self.stop or ())]
        if len(stops) > MAX_STOP_STRINGS:
            raise ApiError(400, f"A request takes at most {MAX_STOP_STRINGS} stop strings.", "stop")
        cap = first(cap, self.max_tokens, self.n_predict)
        biases = dict(self.logit_bias or {})
        sampling = Sampling(
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repeat_last_n=self.repeat_last_n,
            seed=self.seed,
            logit_bias={token: -math.inf if bias is False else bias for token, bias in biases.items()},
        )
        return Request(
            prompt,
            sampling,
            max_tokens=None if cap == -1 else cap,
            stop=stops,
            ignore_eos=bool(self.ignore_eos),
            drafters=self.drafters,
            cache_prompt=self.cache_prompt is not False,
            schema=schema,
            top_logprobs=top_logprobs,
        )


class Conversation(Generation, ABC):
    """The fields of every API that goes through the chat template."""

    chat_template_kwargs: Json | None = None
    thinking_budget_tokens: int | None = None

    @abstractmethod
    def chat(self) -> Chat: ...

    @property
    def budget(self) -> int | None:
        return None if self.thinking_budget_tokens == -1 else self.thinking_budget_tokens


class Reasoning(Fields):
    effort: str | None = None


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self, name: str | None = None) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(name or self.name, self.description or "", parameters, bool(self.strict))


class Format(Fields):
    """An answer's format, in the form of any of the APIs."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = None
    bare_schema: Json | None = Field(None, alias="schema")

    def wanted(self) -> Json | None:
        schema = (self.json_schema or {}).get("schema", self.bare_schema)
        if self.type == "text":
            return None
        if self.type == "json_object" and schema is None:
            return {"type": "object"}
        if not isinstance(schema, dict):
            raise ApiError(400, "The format json_schema needs a schema, as a JSON object.", "schema")
        return schema


def first(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def frame(data: Mapping[str, object], event: str | None = None) -> str:
    """ASCII only, as some clients split lines at U+2028 too."""
    line = f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
    return f"event: {event}\n{line}" if event else line


def outcome(reply: Finished) -> Literal["stop", "length", "calls"]:
    """A call that was left open counts as cut off, whatever ended the reply, so that no client runs half of it."""
    kinds = [part.kind for part in reply.parts]
    if reply.finish_reason != "stop" or kinds.count("call") > kinds.count("call_end"):
        return "length"
    return "calls" if "call" in kinds else "stop"


def timings(reply: Finished) -> Json:
    return asdict(reply.timings)


def logprob_entries(parts: Iterable[Part]) -> list[Json]:
    """Their tokens join to the content, as do their bytes. A character goes to the token that completes it."""
    entries = []
    for part in parts:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for count, token in enumerate(part.tokens, 1):
            text = decoder.decode(token.piece, final=count == len(part.tokens))
            entries.append(_entry(token) | {"token": text, "top_logprobs": list(map(_entry, token.top))})
    return entries


def _entry(token: Candidate) -> Json:
    return {
        "id": token.id,
        "token": token.piece.decode(errors="replace"),
        "bytes": list(token.piece),
        "logprob": max(token.logprob, _LOWEST_LOGPROB),
    }
