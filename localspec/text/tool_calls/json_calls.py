"""Reads calls that are a JSON object with a name and arguments."""

import json
import re
from collections.abc import Collection
from typing import ClassVar

from localspec.text.parts import CALL_CLOSE, CALL_OPEN
from localspec.text.tool_calls.parser import CallParser
from localspec.text.tool_calls.scanning import NO, UNDECIDED, JsonScanner, match
from localspec.text.tool_calls.untagged_call import UntaggedCall

_JSON_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


def object_head(name: str) -> str:
    """A call's object as templates write it, up to its arguments."""
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '


class _UntaggedJson(UntaggedCall):
    opening = "{"

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(names)
        self._scanner = JsonScanner()

    def lacks_only_closing(self, text: str) -> bool:
        """With neither tag, a JSON object is just an answer."""
        return False

    def _may_be_call(self, text: str) -> bool:
        openings = [match(text, 0, "{", '"arguments"'), match(text, 0, "{", '"name"', ":", '"')]
        if max(openings) < 0:
            return UNDECIDED in openings
        if (at := openings[1]) >= 0 and all(match(text, at, f'{name}"') == NO for name in self._names):
            return False
        for character in text[self._read :]:
            self._scanner.feed(character)
            self._read += 1
            if not self._scanner.depth:
                self._ended = True
                try:
                    return json.loads(text[: self._read], strict=False).get("name") in self._names
                except (ValueError, TypeError, RecursionError):
                    return False
        return True


class JsonCallParser(CallParser):
    tags: ClassVar[tuple[str, ...]] = (CALL_OPEN,)
    closing = CALL_CLOSE
    untagged: ClassVar[type[UntaggedCall] | None] = _UntaggedJson

    def _call_start(self) -> bool:
        return self._object_start()

    def _object_start(self) -> bool:
        end = match(self._text, 0, "{")
        if end < 0:
            return end == NO and self._not_a_call()
        self._value, self._scanner, self._state = self._take(end - 1), JsonScanner(), self._json_head
        return True

    def _json_head(self) -> bool:
        """Streams a call whose name comes first. Any other is read whole."""
        for index, character in enumerate(self._text):
            self._scanner.feed(character)
            opens_arguments = character == "{" and self._scanner.depth == 2
            if opens_arguments or not self._scanner.depth:
                self._value += self._take(index + 1)
                if not opens_arguments:
                    self._whole_json_call()
                elif head := _JSON_HEAD.fullmatch(self._value):
                    self._begin_call(head[1])
                    self._start_arguments()
                return True
        self._value += self._take(len(self._text))
        return False

    def _whole_json_call(self) -> None:
        try:
            call = json.loads(self._value, strict=False)
            name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, allow_nan=False)
        except (ValueError, KeyError, RecursionError):
            name = arguments = None
        if name and isinstance(name, str) and isinstance(arguments, dict):
            self._begin_call(name)
            self._arguments(written[1:-1])
            self._end_call()
        else:
            self._text = self._value + self._text
            self._not_a_call()
