"""Reads calls in the XML form, and writes their arguments as JSON."""

import json
import re
from collections.abc import Sequence

from localspec.text.parts import CALL_CLOSE, CALL_OPEN, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, Tool
from localspec.text.schema import SchemaReader
from localspec.text.stop_strings import partial_match_start
from localspec.text.tool_calls.parameters import Parameter
from localspec.text.tool_calls.parser import CallParser
from localspec.text.tool_calls.scanning import NO, UNDECIDED, match, read_tag
from localspec.text.tool_calls.untagged_call import UntaggedCall

_DECIDING_TAG = re.compile(f"{FUNCTION_END}|{CALL_OPEN}")
_INSIDE_A_JSON_STRING = re.compile(r'\s*[\[{](?:[^"]++|"(?:[^"\\]|\\.)*+")*+"[^\n]*+')


class _UntaggedXml(UntaggedCall):
    opening = FUNCTION

    def lacks_only_closing(self, text: str) -> bool:
        return self._ended and not text[self._read :].strip()

    def _may_be_call(self, text: str) -> bool:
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


class XmlCallParser(CallParser):
    tags = (CALL_OPEN,)
    closing = CALL_CLOSE
    untagged = _UntaggedXml

    def __init__(self, tools: Sequence[Tool]) -> None:
        super().__init__(tools)
        self._schema = SchemaReader({})
        self._members = 0
        self._key = ""
        self._parameter = Parameter(self._schema, "")

    def _supply_closing_tags(self) -> None:
        rest = "".join(self._text.split())
        if self._state == self._xml_value and rest in (PARAMETER_END, PARAMETER_END + FUNCTION_END):
            self._end_value()
            self._end_call()
        elif self._state == self._xml_body and self._text.strip() == FUNCTION_END:
            self._end_call()

    def _call_start(self) -> bool:
        end, name = read_tag(self._text, FUNCTION)
        if end < 0:
            return end == NO and self._not_a_call()
        self._take(end)
        self._begin_call(name)
        self._schema, self._members, self._state = SchemaReader(self._tool.parameters), 0, self._xml_body
        return True

    def _xml_body(self) -> bool:
        end, self._key = read_tag(self._text, PARAMETER)
        if end >= 0:
            self._take(end)
            self._parameter, self._value = Parameter(self._schema, self._key), ""
            if self._parameter.is_text:
                self._member('"')
            self._state = self._xml_value_start
            return True
        closed = max(match(self._text, 0, FUNCTION_END, CALL_CLOSE), match(self._text, 0, CALL_CLOSE))
        if closed >= 0:
            self._take(closed - len(CALL_CLOSE))
            self._end_call()
        elif UNDECIDED in (end, closed):
            return False
        else:
            self._take(1)  # stray text between parameters belongs to none of them
        return True

    def _member(self, value: str) -> None:
        self._arguments(f"{', ' if self._members else ''}{json.dumps(self._key, ensure_ascii=False)}: {value}")
        self._members += 1

    def _xml_value_start(self) -> bool:
        self._take(self._text.startswith("\n"))
        self._state = self._xml_value
        return True

    def _xml_value(self) -> bool:
        """</parameter> ends a value only where another parameter or the end of the call follows it."""
        text, start, end = self._text, -1, NO
        while end == NO and (start := text.find(PARAMETER_END, start + 1)) >= 0:
            after = start + len(PARAMETER_END)
            end = max(match(text, after, PARAMETER), match(text, after, FUNCTION_END, CALL_CLOSE))
            if end >= 0 and not self._parameter.is_text and "\n" not in text[start:end]:
                end = NO if _INSIDE_A_JSON_STRING.fullmatch(self._value + text[:start]) else end
        if start < 0:
            start = partial_match_start(PARAMETER_END, text)
        piece = self._take(start - text.endswith("\n", 0, start))
        if self._parameter.is_text:
            self._arguments(json.dumps(piece, ensure_ascii=False)[1:-1])
        else:
            self._value += piece
        if end >= 0:
            self._take(self._text.index(PARAMETER_END) + len(PARAMETER_END))
            self._end_value()
        return end >= 0

    def _end_value(self) -> None:
        if self._parameter.is_text:
            self._arguments('"')
        elif (value := self._parameter.as_json(self._value, strict=self._tool.strict)) is not None:
            self._member(value)
        self._state = self._xml_body
