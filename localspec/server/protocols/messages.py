"""/v1/messages, Anthropic's API."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field

from localspec.engine.events import Finished, Part, Round, Started
from localspec.engine.requests import Chat, Request, Tool
from localspec.server.body import Fields, finite
from localspec.server.errors import ApiError
from localspec.server.protocols.client_tools import MESSAGES_TOOLS
from localspec.server.protocols.common import Conversation, Format, ToolChoice, ToolName, first
from localspec.server.protocols.content import Content, Json, Omissions, content_of, newest, text_of
from localspec.server.protocols.writer import Writer, frame, new_id, outcome, timings
from localspec.server.tickets import Reply

# Claude Code opens its system prompt with this and a value that changes, which would defeat the cache.
_ATTRIBUTION = "x-anthropic-billing-header:"
# It searches in a request of its own, which opens with this. Whatever the model made up would pass for the results.
_SEARCH_REQUEST = "Perform a web search for the query:"
_SIGNATURE = "localspec"  # clients keep only thinking that has one
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


class _Block(Fields):
    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None


class _Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]

    @property
    def blocks(self) -> list[_Block]:
        return [_Block(text=self.content)] if isinstance(self.content, str) else self.content


class _Tool(Fields):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # it is left out until a tool's result refers to it


class _Choice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Fields):
    type: str
    budget_tokens: int | None = None


class _Output(Fields):
    effort: str | None = None
    format: Format | None = None


class Messages(Conversation):
    messages: list[_Message] = Field(min_length=1)
    system: Content = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    stop_sequences: list[str] | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: Format | None = None
    mcp_servers: list[Json] | None = None
    thread: Json | None = None

    def chat(self) -> Chat:
        if self.thread:
            # On this code Anthropic's SDK sends the whole conversation instead, for the rest of its loop.
            details = {"details": {"error_code": "thread_unsupported_request"}}
            cause = "thread is not supported. Send the whole conversation without it."
            raise ApiError(400, cause, "thread", "unsupported_parameter", details)
        system, omissions = self.system, Omissions()
        if isinstance(system, list):
            system = [block for block in system if not str(block.get("text")).startswith(_ATTRIBUTION)]
        messages: list[Json] = [{"role": "system", "content": text_of(system, "system", omissions)}] if system else []
        roles = [message.role for message in self.messages]
        continued = roles[-1] == "assistant" and all(each.type != "tool_use" for each in self.messages[-1].blocks)
        new = newest(roles[:-1] if continued else roles)
        for index, message in enumerate(self.messages):
            messages += _turns(message, f"messages.{index}.content", omissions, is_new=index == new)
        begun = messages.pop() if continued and messages[-1]["role"] == "assistant" else {}

        # As with Anthropic's own models, there is thinking only on request.
        effort = self.output_config.effort if self.output_config else None
        if self.thinking.type == "disabled" if self.thinking else effort is None:
            effort = "none"
        choice = self.tool_choice or _Choice()
        loaded = [choice.name, *_referred_tools(self.messages)]
        offered = [
            (at, each) for at, each in enumerate(self.tools or ()) if not each.defer_loading or each.name in loaded
        ]
        tools = [tool for at, each in offered if (tool := _tool(each, f"tools.{at}", omissions))]
        if offered and not tools and messages and str(messages[-1]["content"]).startswith(_SEARCH_REQUEST):
            raise ApiError(
                400, "Web search is not available: localspec cannot search.", "tools", "unsupported_parameter"
            )
        if self.mcp_servers:
            omissions.tool("mcp_servers")
        return Chat(
            omissions.conclude(messages),
            tools=tools,
            tool_choice=_CHOICES[choice.type],
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            effort=effort,
            thinking_budget=first(self.thinking.budget_tokens if self.thinking else None, self.budget),
            thinking_start=begun.get("reasoning_content") or "",
            answer_start=begun.get("content", ""),
            variables=({} if effort else {"enable_thinking": True}) | (self.chat_template_kwargs or {}),
        )

    def wanted_schema(self) -> Json | None:
        wanted = (self.output_config.format if self.output_config else None) or self.output_format
        return wanted.wanted() if wanted else None

    def translate(self) -> tuple[Request, Writer]:
        request = self.request(self.chat(), stop=self.stop_sequences or (), schema=self.wanted_schema())
        return request, _MessageWriter()


def _tool(tool: _Tool, param: str, omissions: Omissions) -> Tool | None:
    """None for a tool that only Anthropic's servers can run."""
    kind, known = tool.type or "custom", (tool.description or "", tool.input_schema or {"type": "object"})
    if kind != "custom" and not tool.input_schema:
        if not (start := next(filter(kind.startswith, MESSAGES_TOOLS), None)):
            omissions.tool(kind)
            return None
        known = MESSAGES_TOOLS[start]
    if tool.name is None:
        raise ApiError(400, f"{param}.name is missing. Name the tool.", f"{param}.name")
    return Tool(tool.name, *known, bool(tool.strict))


def _referred_tools(messages: Sequence[_Message]) -> Iterator[object]:
    blocks = (block for message in messages if isinstance(message.content, list) for block in message.content)
    parts = (part for block in blocks if isinstance(block.content, list) for part in block.content)
    return (part.get("tool_name") for part in parts if _is_reference(part))


def _is_reference(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_reference"


def _reference_as_text(part: Json) -> Json:
    if not _is_reference(part):
        return part
    return {"type": "text", "text": f"{part.get('tool_name')} is now among your tools."}


def _turns(message: _Message, param: str, omissions: Omissions, *, is_new: bool) -> list[Json]:
    """Tool results come inside a user's message, and become messages of their own before it."""
    results, thoughts, calls, texts = [], [], [], []
    for block in message.blocks:
        if block.type == "tool_result":
            content = [*map(_reference_as_text, block.content)] if isinstance(block.content, list) else block.content
            result = content_of(content, "tool", param, omissions)
            results.append({"role": "tool", "content": result, "tool_call_id": block.tool_use_id})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        elif block.type != "redacted_thinking":
            texts.append(
                {"type": block.type, "text": block.text, "content": block.content, **(block.model_extra or {})}
            )
    own = {
        "role": message.role,
        "content": content_of(texts, message.role, param, None if is_new and not results else omissions),
        "reasoning_content": "\n".join(thoughts) or None,
        "tool_calls": calls,
    }
    return [*results, own] if texts or not results else [*results]


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": new_id("toolu_"), "name": part.text, "input": {}}
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


class _MessageWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self._id = new_id("msg_")
        self._index = -1
        self._open: str | None = None  # the kind of part that extends the last block

    def opening(self, started: Started | None) -> Iterable[str]:
        usage = _usage(started.prompt_n, started.cache_n, 0) if started else _usage(0, 0, 0)
        return [_event("message_start", message=self._message() | {"usage": usage})]

    def keep_alive(self) -> str:
        return _event("ping")

    def round(self, index: int, done: Round) -> Iterator[str]:
        for part in done.parts:
            if part.kind != self._open:
                yield from self._close_block()
                if part.kind != "call_end":
                    self._index += 1
                    self._open = "arguments" if part.kind == "call" else part.kind
                    yield _event("content_block_start", index=self._index, content_block=_empty_block(part))
            if part.kind in _DELTAS:
                yield self._delta(*_DELTAS[part.kind], part.text)

    def closing(self, reply: Reply) -> Iterator[str]:
        yield from self._close_block()
        yield _event("message_delta", delta=_ending(reply.finished), **_totals(reply.finished))
        yield _event("message_stop")

    def failure(self, error: ApiError) -> Iterable[str]:
        return [frame(error.body(), "error")]

    def whole(self, replies: Sequence[Reply]) -> Json:
        """A call's input must be an object, so one that was cut off, or is not valid JSON, is left out."""
        blocks, call, arguments = [], {}, ""
        reply = replies[0].finished
        ending = _ending(reply)
        for part in reply.parts:
            if part.kind == "call":
                call = _empty_block(part)
            elif part.kind == "arguments":
                arguments = part.text
            elif part.kind == "call_end":
                with suppress(ValueError, RecursionError):
                    blocks.append(call | {"input": json.loads(arguments, parse_constant=finite, parse_float=finite)})
            elif part.kind == "thinking":
                blocks.append({"type": "thinking", "thinking": part.text, "signature": _SIGNATURE})
            else:
                blocks.append({"type": "text", "text": part.text})
        if ending["stop_reason"] == "tool_use" and all(block["type"] != "tool_use" for block in blocks):
            ending["stop_reason"] = _STOP_REASONS["length"]
        return self._message() | {"content": blocks} | ending | _totals(reply)

    def _message(self) -> Json:
        identity = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return identity | {"content": [], "stop_reason": None, "stop_sequence": None}

    def _delta(self, kind: str, field: str, text: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, field: text})

    def _close_block(self) -> Iterator[str]:
        kind, self._open = self._open, None
        if kind == "thinking":
            yield self._delta("signature_delta", "signature", _SIGNATURE)
        if kind:
            yield _event("content_block_stop", index=self._index)


def _event(kind: str, **fields: object) -> str:
    return frame({"type": kind, **fields}, kind)


def _ending(reply: Finished) -> Json:
    if outcome(reply) == "stop" and reply.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": _STOP_REASONS[outcome(reply)], "stop_sequence": None}


def _usage(prompt: int, cached: int, output: int) -> Json:
    """Here input_tokens leaves out the cached ones."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _totals(reply: Finished) -> Json:
    return {"usage": _usage(len(reply.prompt_ids), reply.timings.cache_n, len(reply.ids)), "timings": timings(reply)}
