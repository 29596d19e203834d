"""/v1/responses, without stored state: each request brings its whole conversation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import ValidationError

from localspec.engine.events import Finished, Part, Round, Started
from localspec.engine.requests import Chat, Request, Tool
from localspec.server.body import Fields
from localspec.server.errors import ApiError, unsupported
from localspec.server.protocols.common import (
    Content,
    Conversation,
    Format,
    Function,
    Json,
    Reasoning,
    ToolChoice,
    Writer,
    answer_tokens,
    first,
    frame,
    logprob_entry,
    new_id,
    outcome,
    text_of,
    timings,
)

_HOSTED_SEARCH = "web_search"  # Codex offers it to every provider. There is none here, so the model is not told of it.
_TEXT_KINDS = {"thinking": "reasoning_text", "content": "output_text"}


class _Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: list[Json] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    output: Content = None


class _Tool(Fields):
    type: str
    name: str | None = None
    tools: list["_Tool"] | None = None


class _Named(Fields):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class _Text(Fields):
    format: Format | None = None


class Responses(Conversation):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Conversation.UNSUPPORTED,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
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
        for index, item in enumerate(items):
            _add_item(messages, item, f"input.{index}")
        if not messages:
            raise ApiError(400, "input is empty. Give at least one message.", "input")
        choice = self.tool_choice or "auto"
        return Chat(
            messages,
            tools=[tool for tool, _ in self._functions()],
            tool_choice="required" if isinstance(choice, _Named) else choice,
            only_tool=_flat_name(choice.namespace, choice.name) if isinstance(choice, _Named) else None,
            parallel_calls=self.parallel_tool_calls is not False and not isinstance(choice, _Named),
            effort=self.reasoning.effort if self.reasoning else None,
            thinking_budget=self.budget,
            variables=self.chat_template_kwargs or {},
        )

    def translate(self) -> tuple[Request, Writer]:
        logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        request = self.request(
            self.chat(),
            cap=self.max_output_tokens,
            schema=self.text.format.wanted() if self.text and self.text.format else None,
            top_logprobs=first(self.top_logprobs, 0) if logprobs else None,
        )
        echoed = self.model_dump(include={"tools", "tool_choice", "instructions"}, exclude_none=True)
        echoed = {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        } | echoed
        return request, _ResponseWriter({tool.name: naming for tool, naming in self._functions()}, echoed)

    def _functions(self) -> Iterator[tuple[Tool, Json]]:
        """Each tool under a flat name, with the fields that name it to the client."""
        for index, entry in enumerate(self.tools or ()):
            namespace = entry.name if entry.type == "namespace" else None
            for tool in entry.tools or () if namespace else [entry]:
                if tool.type.startswith(_HOSTED_SEARCH):
                    continue
                if tool.type != "function":
                    raise unsupported(f"tools.{index}, of type {tool.type[:40]},", "Only functions are.")
                try:
                    function = Function.model_validate(tool.model_dump())
                except ValidationError as invalid:
                    error = invalid.errors()[0]
                    param = f"tools.{index}.{error['loc'][0]}"
                    raise ApiError(400, f"{param} is not valid: {error['msg']}.", param) from None
                naming = {"name": function.name} | ({"namespace": namespace} if namespace else {})
                yield function.tool(_flat_name(namespace, function.name)), naming


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _add_item(messages: list[Json], item: _Item, param: str) -> None:
    """The thinking, the text and the calls of one turn come as items of their own."""

    def turn(*, fresh: bool) -> Json:
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    answered = bool(messages and messages[-1]["content"] and not messages[-1].get("tool_calls"))
    if item.type == "reasoning":
        parts = item.content if isinstance(item.content, list) and item.content else item.summary or []
        turn(fresh=answered)["reasoning_content"] = text_of([{"text": part.get("text")} for part in parts], param)
    elif item.type == "function_call":
        call = {"id": item.call_id, "name": _flat_name(item.namespace, item.name), "arguments": item.arguments}
        turn(fresh=False)["tool_calls"].append(call)
    elif item.type == "function_call_output":
        messages.append({"role": "tool", "content": text_of(item.output, param), "tool_call_id": item.call_id})
    elif item.type == "message" and item.role == "assistant":
        turn(fresh=answered)["content"] += text_of(item.content, param)
    elif item.type == "message":
        messages.append({"role": item.role or "user", "content": text_of(item.content, param)})
    elif not item.type.startswith(_HOSTED_SEARCH):
        raise unsupported(f"{param}, of type {item.type[:40]},")


class _ResponseWriter(Writer):
    """Builds the output's items as it streams them. A whole reply is the same with the frames thrown away."""

    def __init__(self, namings: Mapping[str, Json], echoed: Json) -> None:
        super().__init__()
        self._namings, self._echoed = namings, echoed
        self._id = new_id("resp_")
        self._sequence = -1
        self._items: list[Json] = []
        self._open: str | None = None  # the kind of part that the last item still takes
        self._texts: list[str] = []
        self._logprobs: list[Json] = []  # of the open item
        self._unsent_logprobs: list[Json] = []

    def opening(self, started: Started | None) -> Iterable[str]:
        return [self._event("response.created", response=self._response("in_progress")), self.keep_alive()]

    def keep_alive(self) -> str:
        """Codex takes no comment for a sign of life."""
        return self._event("response.in_progress", response=self._response("in_progress"))

    def round(self, done: Round) -> Iterator[str]:
        self._unsent_logprobs += map(logprob_entry, answer_tokens([done]))
        for part in done.parts:
            yield from self._part(part)

    def closing(self, reply: Finished) -> Iterator[str]:
        status = "incomplete" if outcome(reply) == "length" else "completed"
        yield from self._close_item(status)
        yield self._event(f"response.{status}", response=self._finished(reply))

    def failure(self, error: ApiError) -> Iterable[str]:
        failed = self._response("failed") | {"error": {"code": error.code or "server_error", "message": error.message}}
        return [self._event("response.failed", response=failed)]

    def whole(self, rounds: Sequence[Round], reply: Finished) -> Json:
        for frames in (*map(self.round, rounds), self.closing(reply)):
            list(frames)
        return self._finished(reply)

    def _event(self, kind: str, **fields: object) -> str:
        self._sequence += 1
        return frame({"type": kind, "sequence_number": self._sequence, **fields}, kind)

    def _item_event(self, kind: str, **fields: object) -> str:
        return self._event(
            f"response.{kind}", item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields
        )

    def _part(self, part: Part) -> Iterator[str]:
        if part.kind == "call_end":
            yield from self._close_item("completed")
            return
        if part.kind != self._open:
            yield from self._close_item("completed")
            yield from self._open_item(part)
        if part.kind == "call":
            return
        self._texts.append(part.text)
        if part.kind == "arguments":
            self._unsent_logprobs = []
            yield self._item_event("function_call_arguments.delta", delta=part.text)
        elif part.kind == "thinking":
            yield self._item_event("reasoning_text.delta", content_index=0, delta=part.text)
        else:
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
            self._logprobs += logprobs
            yield self._item_event("output_text.delta", content_index=0, delta=part.text, logprobs=logprobs)

    def _open_item(self, part: Part) -> Iterator[str]:
        self._open, self._texts, self._logprobs = "arguments" if part.kind == "call" else part.kind, [], []
        item: Json
        if part.kind == "call":
            naming = self._namings.get(part.text, {"name": part.text})
            item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), "arguments": "", **naming}
        elif part.kind == "thinking":
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        else:
            item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        self._items.append(item | {"status": "in_progress"})
        yield self._event("response.output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        if part.kind != "call":
            yield self._item_event("content_part.added", content_index=0, part=self._content(part.kind, ""))

    def _content(self, kind: str, text: str) -> Json:
        extras = {"annotations": [], "logprobs": self._logprobs} if kind == "content" else {}
        return {"type": _TEXT_KINDS[kind], "text": text, **extras}

    def _close_item(self, status: str) -> Iterator[str]:
        kind, self._open = self._open, None
        if kind is None:
            return
        item, text = self._items[-1], "".join(self._texts)
        item["status"] = status
        if kind == "arguments":
            item["arguments"] = text
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            item["content"] = [self._content(kind, text)]
            extras = {"logprobs": self._logprobs} if kind == "content" else {}
            yield self._item_event(f"{_TEXT_KINDS[kind]}.done", content_index=0, text=text, **extras)
            yield self._item_event("content_part.done", content_index=0, part=item["content"][0])
        yield self._event("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _response(self, status: str) -> Json:
        identity = {"id": self._id, "object": "response", "created_at": self.created, "model": self.model}
        return identity | self._echoed | {"status": status, "output": [], "error": None, "incomplete_details": None}

    def _finished(self, reply: Finished) -> Json:
        usage = {
            "input_tokens": len(reply.prompt_ids),
            "input_tokens_details": {"cached_tokens": reply.timings.cache_n},
            "output_tokens": len(reply.ids),
            "output_tokens_details": {"reasoning_tokens": reply.thinking_n},
            "total_tokens": len(reply.prompt_ids) + len(reply.ids),
        }
        response = self._response("completed") | {"output": self._items, "usage": usage, "timings": timings(reply)}
        if outcome(reply) == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response
