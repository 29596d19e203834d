"""/v1/chat/completions"""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from localspec.engine.events import Finished, Part
from localspec.engine.requests import Chat, Request, Tool
from localspec.server.body import Fields
from localspec.server.errors import ApiError, unsupported
from localspec.server.protocols.chunks import ChoiceFormat, ChunkFields, ChunkWriter
from localspec.server.protocols.client_tools import custom_input, custom_tool
from localspec.server.protocols.common import Conversation, Function, Reasoning, ToolChoice, ToolName, first
from localspec.server.protocols.content import Content, Json, Omissions, content_of, newest
from localspec.server.protocols.unsupported import Unsupported, empty_or
from localspec.server.protocols.writer import Writer, logprob_entries, new_id

_TEXT_FIELDS = {"thinking": "reasoning_content", "content": "content"}


class _Called(Fields):
    name: str
    arguments: Any = None
    input: str | None = None  # a custom tool's


class _Call(Fields):
    id: str | None = None
    function: _Called = Field(validation_alias=AliasChoices("function", "custom"))

    def replayed(self) -> Json:
        called = self.function
        arguments = called.arguments if called.input is None else {"input": called.input}
        return {"id": self.id, "name": called.name, "arguments": arguments}


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Custom(Fields):
    name: ToolName
    description: str | None = None
    format: Json | None = None


class _Tool(Fields):
    type: str = "function"
    function: Function | None = None
    custom: _Custom | None = None

    def tool(self, param: str) -> Tool | None:
        """None for a type that localspec lacks."""
        if self.type == "function" and self.function:
            return self.function.tool()
        if self.type == "custom" and self.custom:
            return custom_tool(self.custom.name, self.custom.description, self.custom.format)
        if self.type in ("function", "custom"):
            raise ApiError(400, f"{param}.{self.type} is missing. It holds the tool's name.", f"{param}.{self.type}")
        return None


class ChatCompletion(ChunkFields, Conversation):
    UNSUPPORTED: ClassVar[Unsupported] = {
        **Conversation.UNSUPPORTED,
        "modalities": empty_or(["text"]),
        "functions": empty_or(),
        "function_call": empty_or("none", "auto"),
        "chat_template": empty_or(),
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
    web_search_options: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def chat(self) -> Chat:
        omissions, roles = Omissions(), [message.role for message in self.messages]
        continues = self._continues()
        new = newest(roles[:-1] if continues else roles)
        messages: list[Json] = [
            {
                "role": message.role,
                "content": content_of(
                    message.content, message.role, f"messages.{at}.content", None if at == new else omissions
                ),
                "reasoning_content": message.reasoning_content or message.reasoning,
                "tool_calls": [call.replayed() for call in message.tool_calls or ()],
                "tool_call_id": message.tool_call_id,
                "name": message.name,
            }
            for at, message in enumerate(self.messages)
        ]
        begun = messages.pop() if continues else {}
        tools = []
        for at, entry in enumerate(self.tools or ()):
            if tool := entry.tool(f"tools.{at}"):
                tools.append(tool)
            else:
                omissions.tool(entry.type)
        if self.web_search_options is not None:
            omissions.tool("web_search")
        choice, named = self.tool_choice or "auto", None
        if isinstance(choice, _Tool):
            if not (named := choice.tool("tool_choice")):
                raise unsupported(f"tool_choice, of type {choice.type[:40]},")
            choice = "required"
        return Chat(
            omissions.conclude(messages),
            tools=tools,
            tool_choice=choice,
            only_tool=named.name if named else None,
            parallel_calls=self.parallel_tool_calls is not False and not named,
            effort=self.reasoning_effort or (self.reasoning.effort if self.reasoning else None),
            thinking_budget=self.budget,
            thinking_start=begun.get("reasoning_content") or "",
            answer_start=begun.get("content", ""),
            generation_prompt=bool(begun) or self.add_generation_prompt is not False,
            variables=self.chat_template_kwargs or {},
        )

    def _continues(self) -> bool:
        """Whether the reply goes on from the last message. As in llama-server, by default it does if it can."""
        last, param = self.messages[-1], "continue_final_message"
        can_continue = last.role == "assistant" and not last.tool_calls
        if self.continue_final_message is None:
            return can_continue and not self.add_generation_prompt
        if self.continue_final_message and self.add_generation_prompt:
            raise ApiError(400, "continue_final_message and add_generation_prompt cannot both be true.", param)
        if self.continue_final_message and not can_continue:
            raise ApiError(400, "continue_final_message needs a last message from the assistant, without calls.", param)
        return self.continue_final_message

    def translate(self) -> tuple[Request, Writer]:
        top = first(self.top_logprobs, 0) if self.logprobs or self.top_logprobs else None
        request = self.request(
            self.chat(),
            cap=self.max_completion_tokens,
            schema=self.wanted_schema(),
            top_logprobs=self.token_detail(top),
        )
        custom = {tool.custom.name for tool in self.tools or () if tool.type == "custom" and tool.custom}
        return request, ChunkWriter(self, top is not None, lambda: _ChatChoice(custom))


class _ChatChoice(ChoiceFormat):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, custom_tools: Collection[str]) -> None:
        self._custom_tools = custom_tools
        self._calls = 0
        self._custom_call: list[str] = []  # its name and its arguments. It is sent only once it is whole

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def empty(self) -> Json:
        return {"delta": {}}

    def part(self, part: Part) -> Json | None:
        if part.kind in _TEXT_FIELDS:
            return {"delta": {_TEXT_FIELDS[part.kind]: part.text}}
        if not (call := self._call_delta(part)):
            return None
        self._calls += "id" in call
        return {"delta": {"tool_calls": [{"index": self._calls - 1, **call}]}}

    def whole(self, reply: Finished) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for part in reply.parts:
            if field := _TEXT_FIELDS.get(part.kind):
                message[field] = message.get(field, "") + part.text
            elif (call := self._call_delta(part)) and "id" in call:
                message.setdefault("tool_calls", []).append(call)
            elif call:
                message["tool_calls"][-1]["function"]["arguments"] += part.text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {"message": message}

    def logprobs(self, parts: Sequence[Part]) -> Json | None:
        entries = logprob_entries(parts)
        return {"content": entries} if entries else None

    def _call_delta(self, part: Part) -> Json | None:
        if part.kind == "call_end" and self._custom_call:
            (name, *arguments), self._custom_call = self._custom_call, []
            custom = {"name": name, "input": custom_input("".join(arguments))}
            return {"id": new_id("call_"), "type": "custom", "custom": custom}
        if self._custom_call or (part.kind == "call" and part.text in self._custom_tools):
            self._custom_call.append(part.text)
        elif part.kind == "call":
            return {"id": new_id("call_"), "type": "function", "function": {"name": part.text, "arguments": ""}}
        elif part.kind == "arguments":
            return {"function": {"arguments": part.text}}
        return None
