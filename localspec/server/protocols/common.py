"""The request fields that the APIs share: sampling, tools and the answer's format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from localspec.engine.requests import Chat, DraftLength, Infill, RawPrompt, Request, Sampling, Tool
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.server.body import Fields
from localspec.server.errors import ApiError, unsupported
from localspec.server.protocols.content import Json
from localspec.server.protocols.unsupported import EVERY_API, Unsupported
from localspec.server.protocols.writer import Writer
from localspec.server.settings import MAX_BODY_BYTES, MAX_STOP_STRINGS

ToolChoice = Literal["auto", "none", "required"]
ToolName = Annotated[str, Field(pattern=r'^[^\s<>"\\]+$')]

# Our samplers in their order, each with the settings that turn it off.
_SAMPLERS: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_OFF_BY_DEFAULT = ("dry", "top_n_sigma", "typ_p", "typical_p", "xtc")  # their own fields would turn them on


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
    draft_len: DraftLength | None = None
    samplers: str | list[str] | None = None
    grammar: str | None = None

    @property
    def choices(self) -> int:
        return 1

    @abstractmethod
    def translate(self) -> tuple[Request, Writer]: ...

    def each_choice(self, request: Request) -> list[Request]:
        return [replace(request, sampling=replace(request.sampling, seed_offset=i)) for i in range(self.choices)]

    def request(
        self,
        prompt: Chat | Infill | RawPrompt,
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
        settings = {name: getattr(self, name) for name in SAMPLER_SETTINGS}
        if self.top_k == -1:  # vLLM's spelling of "off"
            settings["top_k"] = 0
        if self.repeat_penalty is None:
            settings["repeat_penalty"] = self.repetition_penalty
        settings |= self._samplers_left_out()
        biases = {token: -math.inf if bias is False else bias for token, bias in dict(self.logit_bias or {}).items()}
        return Request(
            prompt,
            Sampling(**settings, logit_bias=biases),
            max_tokens=None if cap == -1 else cap,
            stop=stops,
            ignore_eos=bool(self.ignore_eos),
            drafters=self.drafters,
            draft_len=self.draft_len,
            cache_prompt=self.cache_prompt is not False,
            schema=schema,
            top_logprobs=top_logprobs,
            grammar=self.grammar or None,
        )

    def _samplers_left_out(self) -> dict[str, float]:
        names = self.samplers.split(";") if isinstance(self.samplers, str) else self.samplers
        if not self.samplers or not names:
            return {}
        if [name for name in names if name not in _OFF_BY_DEFAULT] != [name for name in _SAMPLERS if name in names]:
            raise unsupported("samplers", f"List some of {', '.join(_SAMPLERS)}, in that order.")
        return {key: off for name, settings in _SAMPLERS.items() if name not in names for key, off in settings.items()}


class Conversation(Generation, ABC):
    """The fields of every API that goes through the chat template."""

    MOST_BYTES: ClassVar[int] = MAX_BODY_BYTES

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
