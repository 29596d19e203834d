"""/v1/responses, without stored state: each request brings its whole conversation."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import ValidationError

from localspec.engine.requests import Chat, Request, Tool
from localspec.server.body import Fields
from localspec.server.errors import ApiError, unsupported
from localspec.server.protocols.client_tools import RESPONSES_TOOLS, custom_tool
from localspec.server.protocols.common import Conversation, Format, Function, Reasoning, ToolChoice, first
from localspec.server.protocols.content import Json, Omissions, content_of, newest, text_of
from localspec.server.protocols.responses_writer import Offer, ResponseWriter
from localspec.server.protocols.unsupported import Unsupported, empty_or
from localspec.server.protocols.writer import Writer

_CALLS = {"function_call", "custom_tool_call", *(f"{kind}_call" for kind in RESPONSES_TOOLS)}


class _Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Any = None
    summary: list[Json] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    output: Any = None
    input: Any = None

    @property
    def speaker(self) -> str:
        if self.type == "message":
            return self.role or "user"
        return "tool" if self.type.endswith("_output") else "assistant"


class _Tool(Fields):
    type: str
    name: str | None = None
    tools: list["_Tool"] | None = None
    format: Json | None = None


class _Named(Fields):
    type: str
    name: str = ""
    namespace: str | None = None


class _Text(Fields):
    format: Format | None = None


class Responses(Conversation):
    # `truncation` is not among them: it matters only in an overflow, which is refused in any case.
    UNSUPPORTED: ClassVar[Unsupported] = {
        **Conversation.UNSUPPORTED,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "background"], empty_or()),
    }

    input: str | list[_Item]
    instructions: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: ToolChoice | _Named | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    reasoning: Reasoning | None = None
    text: _Text | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None

    def chat(self) -> Chat:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if items and items[-1].type == "item_reference":
            raise unsupported("input that ends in an item_reference", "Nothing is stored, so send the item itself.")
        omissions = Omissions()
        new = newest([item.speaker for item in items])
        for index, item in enumerate(items):
            _add_item(messages, item, f"input.{index}", None if index == new else omissions)
        if not messages:
            raise ApiError(400, "input is empty. Give at least one message.", "input")
        tools = [tool for tool, _ in self._offers(omissions)]
        choice, only_tool = self.tool_choice or "auto", None
        if isinstance(choice, _Named):
            if choice.type not in ("function", "custom", *RESPONSES_TOOLS):
                raise unsupported(f"tool_choice, of type {choice.type[:40]},")
            only_tool = _flat_name(choice.namespace, choice.name or choice.type)
            choice = "required"
        return Chat(
            omissions.conclude(messages),
            tools=tools,
            tool_choice=choice,
            only_tool=only_tool,
            parallel_calls=self.parallel_tool_calls is not False and only_tool is None,
            effort=self.reasoning.effort if self.reasoning else None,
            thinking_budget=self.budget,
            variables=self.chat_template_kwargs or {},
        )

    def wanted_schema(self) -> Json | None:
        return self.text.format.wanted() if self.text and self.text.format else None

    def translate(self) -> tuple[Request, Writer]:
        logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        request = self.request(
            self.chat(),
            cap=self.max_output_tokens,
            schema=self.wanted_schema(),
            top_logprobs=first(self.top_logprobs, 0) if logprobs else None,
        )
        echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": self.parallel_tool_calls is not False}
        echoed |= self.model_dump(include={"tools", "tool_choice", "instructions"}, exclude_none=True)
        return request, ResponseWriter({tool.name: offer for tool, offer in self._offers(Omissions())}, echoed)

    def _offers(self, omissions: Omissions) -> Iterator[tuple[Tool, Offer]]:
        """Each tool that the client runs, as a function with a flat name."""
        for index, entry in enumerate(self.tools or ()):
            namespace = entry.name if entry.type == "namespace" else None
            for tool in entry.tools or () if namespace else [entry]:
                if built_in := RESPONSES_TOOLS.get(tool.type):
                    yield Tool(tool.type, built_in.description, built_in.schema, strict=True), Offer(tool.type, {})
                elif tool.type in ("function", "custom"):
                    function = _as_function(tool, f"tools.{index}")
                    name = _flat_name(namespace, function.name)
                    offer = Offer(tool.type, {"name": function.name} | ({"namespace": namespace} if namespace else {}))
                    if tool.type == "custom":
                        yield custom_tool(name, function.description, tool.format), offer
                    else:
                        yield function.tool(name), offer
                else:
                    omissions.tool(tool.type)


def _as_function(tool: _Tool, param: str) -> Function:
    try:
        return Function.model_validate(tool.model_dump())
    except ValidationError as invalid:
        error = invalid.errors()[0]
        param += f".{error['loc'][0]}"
        raise ApiError(400, f"{param} is not valid: {error['msg']}.", param) from None


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _add_item(messages: list[Json], item: _Item, param: str, omissions: Omissions | None) -> None:
    """The thinking, the text and the calls of one turn come as items of their own."""

    def turn(*, fresh: bool) -> Json:
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    answered = bool(messages and messages[-1]["content"] and not messages[-1].get("tool_calls"))
    if item.type == "reasoning":
        parts = item.content if isinstance(item.content, list) and item.content else item.summary or []
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        own = turn(fresh=answered)
        thoughts = own.get("reasoning_content"), text_of(texts, param, omissions)
        own["reasoning_content"] = "\n".join(filter(None, thoughts))
    elif item.type in _CALLS:
        turn(fresh=False)["tool_calls"].append(_replayed_call(item))
    elif item.type.removesuffix("_output") in _CALLS:
        # The results of shell and apply_patch are records, not parts.
        record = item.model_dump(include={"status", "output"}, exclude_none=True)
        is_record = item.type in ("shell_call_output", "apply_patch_call_output")
        output = json.dumps(record, ensure_ascii=False) if is_record else item.output
        content = content_of(output, "tool", param, omissions)
        messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
    elif item.type == "message" and item.role == "assistant":
        turn(fresh=answered)["content"] += text_of(item.content, param, omissions)
    elif item.type == "message":
        messages.append({"role": item.speaker, "content": content_of(item.content, item.speaker, param, omissions)})
    else:
        # As a tool result: the model would copy an assistant's note, and a user's would end the turn.
        messages.append({"role": "tool", "content": text_of([{"type": item.type}], param, omissions)})


def _replayed_call(item: _Item) -> Json:
    name, arguments = _flat_name(item.namespace, item.name), item.arguments
    if built_in := RESPONSES_TOOLS.get(kind := item.type.removesuffix("_call")):
        given = (item.model_extra or {}).get(built_in.field)
        pairs = given.items() if isinstance(given, dict) else ()
        name = kind
        arguments = {key: value for key, value in pairs if key in built_in.schema["properties"] and value is not None}
    elif item.type == "custom_tool_call":
        arguments = {"input": item.input}
    return {"id": item.call_id, "name": name, "arguments": arguments}
