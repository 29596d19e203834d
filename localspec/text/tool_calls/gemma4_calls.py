"""Reads Gemma 4's calls, and writes their arguments as JSON: keys are bare, and strings stand unescaped in quotes."""

import json
import re
from collections.abc import Sequence

from localspec.text.parts import GEMMA4_QUOTE, Tool
from localspec.text.stop_strings import find_first
from localspec.text.tool_calls.parser import CallParser
from localspec.text.tool_calls.scanning import UNDECIDED, match

_CLOSE = "<tool_call|>"
_QUOTE = re.escape(GEMMA4_QUOTE)
_KEY = re.compile(rf"(?s)(?>{_QUOTE}(?P<quoted>.*?){_QUOTE}|(?!{_QUOTE}))(?P<bare>[^:}}]*+)(?=[:}}])")
_SCALAR = re.compile(rf'(?s)(?:"(?:[^"\\]|\\.)*+"|(?!")).*?(?=[,}}\]]|{re.escape(_CLOSE)})')


class Gemma4CallParser(CallParser):
    """Whatever the model writes, the arguments of a whole call are valid JSON."""

    tags = ("<|tool_call>",)
    closing = _CLOSE
    head = re.compile(r"\s*call:(?P<name>\S+)\s*")

    def __init__(self, tools: Sequence[Tool]) -> None:
        super().__init__(tools)
        self._closers: list[str] = []  # of the open objects and arrays
        self._comma = ""  # before the next member

    def _start_arguments(self) -> None:
        self._closers, self._comma, self._state = ["}"], "", self._member

    def _member(self) -> bool:
        self._text = self._text.lstrip(", \t\r\n")
        if (closed := match(self._text, 0, _CLOSE)) == UNDECIDED:
            return False
        if closed >= 0 or self._text[0] in "}]":  # the call's closing tag stands for any brackets that are missing
            self._take(closed < 0)
            self._close_container()
        elif self._closers[-1] == "]":
            self._begin_member("")
        elif not (key := _KEY.match(self._text)):
            return False
        elif self._text[key.end()] == ":":
            self._take(key.end() + 1)
            name = key["bare"].strip().strip('"') if key["quoted"] is None else key["quoted"]
            self._begin_member(f"{json.dumps(name, ensure_ascii=False)}: ")
        else:
            self._take(key.end())  # stray text belongs to no member
        return True

    def _begin_member(self, key: str) -> None:
        self._arguments(self._comma + key)
        self._comma, self._state = ", ", self._member_value

    def _close_container(self) -> None:
        closer, self._comma = self._closers.pop(), ", "
        if self._closers:
            self._arguments(closer)
        else:
            self._end_call()

    def _member_value(self) -> bool:
        self._text = self._text.lstrip(" \t\r\n")
        if (quoted := match(self._text, 0, GEMMA4_QUOTE)) == UNDECIDED:
            return False
        if quoted >= 0:
            self._take(quoted)
            self._arguments('"')
            self._state = self._string
            return True
        if self._text[0] in "{[":
            self._arguments(opener := self._take(1))
            self._closers.append("}" if opener == "{" else "]")
            self._comma = ""
        elif scalar := _SCALAR.match(self._text):
            self._arguments(_as_json(self._take(scalar.end()).strip()))
        else:
            return False
        self._state = self._member
        return True

    def _string(self) -> bool:
        end, quote = find_first((GEMMA4_QUOTE,), self._text)
        self._arguments(json.dumps(self._take(end), ensure_ascii=False)[1:-1])
        if quote:
            self._take(len(quote))
            self._arguments('"')
            self._state = self._member
        return bool(quote)


def _as_json(scalar: str) -> str:
    """The template writes null as None, so models do too. Text that is not JSON is a string."""
    try:
        return json.dumps(None if scalar == "None" else json.loads(scalar, strict=False), allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(scalar, ensure_ascii=False)
