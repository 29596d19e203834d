"""Granite 3: <|tool_call|> and a JSON list of calls."""

import json

from localspec.text.formats.format import ReplyFormat
from localspec.text.formats.history import Message, with_exchanges
from localspec.text.grammar.lark import literal
from localspec.text.parts import CALL_OPEN
from localspec.text.templates.control_mask import AroundToken
from localspec.text.tool_calls.json_calls import JsonCallParser, object_head
from localspec.text.tool_calls.scanning import NO, UNDECIDED, match

_CALLS = "<|tool_call|>"


class GraniteCallParser(JsonCallParser):
    tags = (_CALLS, CALL_OPEN)  # Granite 3.1 writes either
    closing = ""
    untagged = None

    def _call_start(self) -> bool:
        if (end := match(self._text, 0, "[")) == UNDECIDED:
            return False
        self._opening += self._take(max(0, end))
        self._state = self._object_start
        return True

    def _after_call(self) -> bool:
        if (end := max(match(self._text, 0, mark) for mark in "},]")) == UNDECIDED:
            return False
        mark = "" if end == NO else self._take(end)[-1]
        if mark != "}":
            self._opening = self._value = ""
            self._state = self._object_start if mark == "," else self._content
        return True


class Granite(ReplyFormat):
    parser = GraniteCallParser
    calls_start, call_separator, calls_end = "[", ",", "]"

    def history(self, messages: list[Message]) -> list[Message]:
        """The template shows only a message's role and content."""
        shown: list[Message] = []
        for message, exchanges in with_exchanges(messages):
            if calls := [call["function"] for call, _ in exchanges]:
                content = AroundToken(message["content"], _CALLS, json.dumps(calls, ensure_ascii=False))
                message = message | {"content": content}
            shown += [message, *(result | {"role": "tool_response"} for _, result in exchanges if result)]
        return shown

    def call_head(self, name: str) -> str:
        return f'" "? {literal(object_head(name))}'

    def call_body(self, arguments: str) -> str:
        return f'{arguments} "}}"'
