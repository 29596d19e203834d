"""Writes a reply as the items and events of /v1/responses."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from localspec.engine.events import Finished, Part, Round, Started
from localspec.server.errors import ApiError
from localspec.server.protocols.client_tools import RESPONSES_TOOLS, custom_input
from localspec.server.protocols.content import Json
from localspec.server.protocols.writer import Writer, frame, logprob_entries, new_id, outcome, timings
from localspec.server.tickets import Reply

_TEXT_KINDS = {"thinking": "reasoning_text", "content": "output_text"}


class Offer(NamedTuple):
    """A tool's type and name fields, as the client declared them."""

    type: str
    naming: Json


class ResponseWriter(Writer):
    """Builds the output's items as it streams them. A whole reply is the same with the frames thrown away."""

    def __init__(self, offers: Mapping[str, Offer], echoed: Json) -> None:
        super().__init__()
        self._offers, self._echoed = offers, echoed
        self._id = new_id("resp_")
        self._sequence = -1
        self._items: list[Json] = []
        self._open: str | None = None  # the kind of part that extends the last item
        self._texts: list[str] = []
        self._logprobs: list[Json] = []  # of the open item
        self._held_call: list[str] = []  # the name and arguments of a call that is not of a function

    def opening(self, started: Started | None) -> Iterable[str]:
        return [self._event("response.created", response=self._response("in_progress")), self.keep_alive()]

    def keep_alive(self) -> str:
        """Codex does not count an SSE comment as a keep-alive."""
        return self._event("response.in_progress", response=self._response("in_progress"))

    def round(self, index: int, done: Round) -> Iterator[str]:
        for part in done.parts:
            yield from self._part(part)

    def closing(self, reply: Reply) -> Iterator[str]:
        status = "incomplete" if outcome(reply.finished) == "length" else "completed"
        yield from self._close_item(status)
        yield self._event(f"response.{status}", response=self._finished(reply.finished))

    def failure(self, error: ApiError) -> Iterable[str]:
        failed = self._response("failed") | {"error": {"code": error.code or "server_error", "message": error.message}}
        return [self._event("response.failed", response=failed)]

    def whole(self, replies: Sequence[Reply]) -> Json:
        [reply] = replies
        for frames in (*(self.round(0, done) for done in reply.rounds), self.closing(reply)):
            list(frames)
        return self._finished(reply.finished)

    def _event(self, kind: str, **fields: object) -> str:
        self._sequence += 1
        return frame({"type": kind, "sequence_number": self._sequence, **fields}, kind)

    def _item_event(self, kind: str, **fields: object) -> str:
        return self._event(
            f"response.{kind}", item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields
        )

    def _part(self, part: Part) -> Iterator[str]:
        if self._held_call or (part.kind == "call" and self._offer(part.text).type != "function"):
            yield from self._close_item("completed")
            self._held_call.append(part.text)
            yield from self._whole_call() if part.kind == "call_end" else ()
            return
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
            yield self._item_event("function_call_arguments.delta", delta=part.text)
        elif part.kind == "thinking":
            yield self._item_event("reasoning_text.delta", content_index=0, delta=part.text)
        else:
            logprobs = logprob_entries([part])
            self._logprobs += logprobs
            yield self._item_event("output_text.delta", content_index=0, delta=part.text, logprobs=logprobs)

    def _offer(self, name: str) -> Offer:
        return self._offers.get(name, Offer("function", {"name": name}))

    def _whole_call(self) -> Iterator[str]:
        """Half of such a call would look whole, so one that is cut off is never sent."""
        (name, *pieces), self._held_call = self._held_call, []
        offer, arguments = self._offer(name), "".join(pieces)
        item: Json = {"id": new_id("tc_"), "call_id": new_id("call_"), "status": "completed"}
        if built_in := RESPONSES_TOOLS.get(offer.type):  # it is strict, so its arguments are valid
            item |= {"type": f"{offer.type}_call", built_in.field: built_in.constants | json.loads(arguments)}
        else:
            item |= {"type": "custom_tool_call", "input": custom_input(arguments), **offer.naming}
        self._items.append(item)
        opened = item | {"status": "in_progress"} | ({} if built_in else {"input": ""})
        yield self._event("response.output_item.added", output_index=len(self._items) - 1, item=opened)
        if not built_in:
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        yield self._event("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _open_item(self, part: Part) -> Iterator[str]:
        self._open, self._texts, self._logprobs = "arguments" if part.kind == "call" else part.kind, [], []
        item: Json
        if part.kind == "call":
            naming = self._offer(part.text).naming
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
