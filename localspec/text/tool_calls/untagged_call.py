"""Decides whether text is a whole call that lacks only its opening <tool_call>. Until then it may be prose."""

import json
import re
from collections.abc import Collection

from localspec.text.parts import CALL_CLOSE, CALL_OPEN, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, CallForm
from localspec.text.tool_calls.scanning import NO, UNDECIDED, JsonScanner, match, read_tag

_DECIDING_TAG = re.compile(f"{FUNCTION_END}|{CALL_OPEN}")


class UntaggedCall:
    """`is_call` takes the whole text so far each time, and scans only what is new."""

    def __init__(self, form: CallForm, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._read = 0
        self._ended = False  # `_read` is where </tool_call> should be
        self._scanner = JsonScanner()

    def is_call(self, text: str) -> bool | None:
        """None while it depends on what follows."""
        if not self._ended and not (self._read_xml(text) if self._form == "xml" else self._read_json(text)):
            return False
        if not self._ended or (end := match(text, self._read, CALL_CLOSE)) == UNDECIDED:
            return None
        return end >= 0

    def lacks_only_closing(self, text: str) -> bool:
        """With neither tag, a JSON object is just an answer."""
        return self._form == "xml" and self._ended and not text[self._read :].strip()

    def _read_xml(self, text: str) -> bool:
        """Whether it may be a call."""
        head, name = read_tag(text, FUNCTION)
        if head < 0:
            return head == UNDECIDED
        if name not in self._names or max(match(text, head, PARAMETER), match(text, head, FUNCTION_END)) == NO:
            return False
        for tag in _DECIDING_TAG.finditer(text, self._read):
            if tag[0] == CALL_OPEN:
                return False
            before = text[head : tag.start()].rstrip()
            if not before or before.endswith(PARAMETER_END):
                self._read, self._ended = tag.end(), True
                return True
        self._read = max(0, len(text) - len(FUNCTION_END))
        return True

    def _read_json(self, text: str) -> bool:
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
