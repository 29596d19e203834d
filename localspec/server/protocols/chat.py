"""/v1/chat/completions"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from localspec.engine.events import Finished, Part, Round, Started
from localspec.engine.requests import Chat, Request
from localspec.server.body import Fields
from localspec.server.protocols.chunks import ChunkFields, ChunkWriter
from localspec.server.protocols.common import (
    Content,
    Conversation,
    Function,
    Json,
    Reasoning,
    ToolChoice,
    Writer,
    answer_tokens,
    first,
    logprob_entry,
    new_id,
    text_of,
)

_TEXT_FIELDS = {"thinking": "reasoning_content", "content": "content"}


class _Called(Fields):
    name: str
    arguments: Any = None


class _Call(Fields):
    id: str | None = None
    function: _Called


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatCompletion(Conversation, ChunkFields):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Conversation.UNSUPPORTED,
        "audio": (),
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "web_search_options": (),
        "chat_template": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: ToolChoice | _Tool | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: int | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def chat(self) -> Chat:
        messages = [
            {
                "role": message.role,
                "content": text_of(message.content, f"messages.{index}.content"),
                "reasoning_content": message.reasoning_content or message.reasoning,
                "tool_calls": [
                    {"id": call.id, "name": call.function.name, "arguments": call.function.arguments}
                    for call in message.tool_calls or ()
                ],
                "tool_call_id": message.tool_call_id,
                "name": message.name,
            }
            for index, message in enumerate(self.messages)
        ]
        choice = self.tool_choice or "auto"
        return Chat(
            messages,
            tools=[tool.function.tool() for tool in self.tools or ()],
            tool_choice="required" if isinstance(choice, _Tool) else choice,
            only_tool=choice.function.name if isinstance(choice, _Tool) else None,
            parallel_calls=self.parallel_tool_calls is not False and not isinstance(choice, _Tool),
            effort=self.reasoning_effort or (self.reasoning.effort if self.reasoning else None),
            thinking_budget=self.budget,
            variables=self.chat_template_kwargs or {},
        )

    def translate(self) -> tuple[Request, Writer]:
        top = first(self.top_logprobs, 0) if self.logprobs or self.top_logprobs else None
        request = self.request(
            self.chat(),
            cap=self.max_completion_tokens,
            schema=self.wanted_schema(),
            top_logprobs=self.token_detail(top),
        )
        return request, _ChatWriter(self, top is not None)


class _ChatWriter(ChunkWriter):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _calls = 0

    def opening(self, started: Started | None) -> Iterable[str]:
        return [self.chunk({"delta": {"role": "assistant", "content": ""}})]

    def empty_choice(self) -> Json:
        return {"delta": {}}

    def round_choices(self, done: Round) -> list[Json]:
        return [{"delta": self._delta(part)} for part in done.parts if part.kind != "call_end"]

    def _delta(self, part: Part) -> Json:
        if part.kind in _TEXT_FIELDS:
            return {_TEXT_FIELDS[part.kind]: part.text}
        self._calls += part.kind == "call"
        call = _new_call(part.text) if part.kind == "call" else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls - 1, **call}]}

    def whole_choice(self, reply: Finished) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for part in reply.parts:
            if field := _TEXT_FIELDS.get(part.kind):
                message[field] = message.get(field, "") + part.text
            elif part.kind == "call":
                message.setdefault("tool_calls", []).append(_new_call(part.text))
            else:
                message["tool_calls"][-1]["function"]["arguments"] += part.text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {"message": message}

    def logprobs_of(self, rounds: Sequence[Round]) -> Json | None:
        tokens = answer_tokens(rounds)
        return {"content": list(map(logprob_entry, tokens))} if tokens else None


def _new_call(name: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}
