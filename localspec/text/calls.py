"""Finds tool calls in an answer as it arrives. The result does not depend on how the text was cut."""

import json
import re
from collections.abc import Callable, Sequence

from localspec.text.parts import CALL_CLOSE, CALL_OPEN, CallForm, Part, Schema, Tool
from localspec.text.schema import is_text, parameter_types, typed_json
from localspec.text.stream import start_of_unfinished

_PARAMETER, _PARAMETER_END, _FUNCTION, _FUNCTION_END = "<parameter=", "</parameter>", "<function=", "</function>"
_NAME = re.compile(r"([^<>\n]*)(>?)")
_SPACE = re.compile(r"\s*")
_JSON_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_UNDECIDED, _NO = -1, -2


def _match(text: str, at: int, *literals: str) -> int:
    """Where the literals end, each after optional white space; or _UNDECIDED if the text ends first; or _NO."""
    for literal in literals:
        at = _skip_space(text, at)
        if not text.startswith(literal, at):
            return _UNDECIDED if len(text) - at < len(literal) and literal.startswith(text[at:]) else _NO
        at += len(literal)
    return at


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space
    return space.end()


class _JsonScanner:
    """Follows the nesting of JSON text, a character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def take(self, character: str) -> str:
        """The character, escaped if it is one that models leave bare in a string."""
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
            return json.dumps(character)[1:-1] if character < " " else character
        else:
            self.depth += (character in "{[") - (character in "}]")
        return character


class CallParser:
    """Each state consumes what it can of `_text`, and tells whether another step may get further."""

    def __init__(self, form: CallForm, tools: Sequence[Tool]) -> None:
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._call_state = self._xml_head if form == "xml" else self._json_start
        self._state: Callable[[], bool] = self._content
        self._text = ""
        self._parts: list[Part] = []
        self._space = ""  # held back, because white space around a call is framing
        self._in_call = False
        self.whole_calls = 0

        self._schema: Schema = {}
        self._members = 0
        self._key = ""
        self._types: frozenset[str] = frozenset()
        self._value = ""  # of a typed parameter, or the head of a JSON call
        self._scanner = _JsonScanner()

    def push(self, text: str) -> list[Part]:
        self._text += text
        while self._text and self._state():
            pass
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, cut_off: bool) -> list[Part]:
        """A model that ends its own reply may leave out a call's last closing tags. Any other call stays open."""
        if not self._in_call:
            if self._state != self._content and self._state != self._closing_tag:
                self._say(CALL_OPEN + self._value + self._text)
            elif self._state == self._content:
                self._say(self._text)
            if self._space and not self.whole_calls:
                self._parts.append(Part("content", self._space))
        elif not cut_off and self._lacks_only_tags:
            if self._state == self._xml_value:
                self._end_value()
            self._end_xml_call()
        return self._parts

    @property
    def may_end(self) -> bool:
        """Whether a reply that ended here would end with a whole call."""
        if self._in_call:
            return self._lacks_only_tags
        return self._state == self._closing_tag or (self._state == self._content and not self._text)

    @property
    def _lacks_only_tags(self) -> bool:
        if self._state == self._xml_value:
            rest = "".join(self._text.split())
            return rest in (_PARAMETER_END, _PARAMETER_END + _FUNCTION_END)
        return self._state == self._xml_body and self._text.strip() == _FUNCTION_END

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _say(self, text: str) -> None:
        if solid := text.rstrip():
            self._parts.append(Part("content", self._space + solid))
            self._space = ""
        self._space += text[len(solid) :]

    def _content(self) -> bool:
        start = self._text.find(CALL_OPEN)
        self._say(self._take(start if start >= 0 else start_of_unfinished(CALL_OPEN, self._text)))
        if start >= 0:
            self._take(len(CALL_OPEN))
            self._state, self._value = self._call_state, ""
        return start >= 0

    def _not_a_call(self) -> bool:
        self._say(CALL_OPEN)
        self._state = self._content
        return True

    def _begin_call(self, name: str) -> None:
        self._parts += [Part("call", name), Part("arguments", "{")]
        self._in_call, self._space = True, ""

    def _arguments(self, text: str) -> None:
        if text:
            self._parts.append(Part("arguments", text))

    def _end_call(self) -> None:
        self._parts.append(Part("call_end"))
        self._in_call = False
        self.whole_calls += 1
        self._state = self._closing_tag

    def _closing_tag(self) -> bool:
        ends = [_match(self._text, 0, *closers) for closers in ([CALL_CLOSE], ["}", CALL_CLOSE])]
        if max(ends) == _UNDECIDED:
            return False
        self._take(max(0, *ends))
        self._state = self._content
        return True

    def _tag(self, opening: str) -> tuple[int, str]:
        """Reads `opening`, a name and ">". The end is as _match gives it."""
        start = _match(self._text, 0, opening)
        if start < 0:
            return start, ""
        tag = _NAME.match(self._text, start)
        assert tag
        if tag[2] and tag[1].strip():
            return tag.end(), tag[1].strip()
        return _UNDECIDED if not tag[2] and tag.end() == len(self._text) else _NO, ""

    def _xml_head(self) -> bool:
        end, name = self._tag(_FUNCTION)
        if end < 0:
            return end == _NO and self._not_a_call()
        self._take(end)
        self._begin_call(name)
        self._schema, self._members, self._state = self._schemas.get(name, {}), 0, self._xml_body
        return True

    def _xml_body(self) -> bool:
        end, self._key = self._tag(_PARAMETER)
        if end >= 0:
            self._take(end)
            self._types, self._value = parameter_types(self._schema, self._key), ""
            if is_text(self._types):
                self._member('"')
            self._state = self._xml_value_start
            return True
        closed = max(_match(self._text, 0, _FUNCTION_END, CALL_CLOSE), _match(self._text, 0, CALL_CLOSE))
        if closed >= 0:
            self._take(closed - len(CALL_CLOSE))
            self._end_xml_call()
        elif _UNDECIDED in (end, closed):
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
        text, start, end = self._text, -1, _NO
        while end == _NO and (start := text.find(_PARAMETER_END, start + 1)) >= 0:
            after = start + len(_PARAMETER_END)
            end = max(_match(text, after, _PARAMETER), _match(text, after, _FUNCTION_END, CALL_CLOSE))
        if start < 0:
            start = start_of_unfinished(_PARAMETER_END, text)
        piece = self._take(start - text.endswith("\n", 0, start))
        if is_text(self._types):
            self._arguments(json.dumps(piece, ensure_ascii=False)[1:-1])
        else:
            self._value += piece
        if end >= 0:
            self._take(self._text.index(_PARAMETER_END) + len(_PARAMETER_END))
            self._end_value()
        return end >= 0

    def _end_value(self) -> None:
        if is_text(self._types):
            self._arguments('"')
        elif (value := typed_json(self._value, self._types)) is not None:
            self._member(value)
        self._state = self._xml_body

    def _end_xml_call(self) -> None:
        self._arguments("}")
        self._end_call()

    def _json_start(self) -> bool:
        end = _match(self._text, 0, "{")
        if end < 0:
            return end == _NO and self._not_a_call()
        self._value, self._scanner, self._state = self._take(end - 1), _JsonScanner(), self._json_head
        return True

    def _json_head(self) -> bool:
        """Streams a call whose name comes first. Any other is read whole."""
        for index, character in enumerate(self._text):
            self._scanner.take(character)
            opens_arguments = character == "{" and self._scanner.depth == 2
            if opens_arguments or not self._scanner.depth:
                self._value += self._take(index + 1)
                if not opens_arguments:
                    self._whole_json_call()
                elif head := _JSON_HEAD.fullmatch(self._value):
                    self._begin_call(head[1])
                    self._state = self._json_arguments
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
            self._arguments(written[1:])
            self._end_call()
        else:
            self._text = self._value + self._text
            self._not_a_call()

    def _json_arguments(self) -> bool:
        taken = []
        for character in self._text:
            taken.append(self._scanner.take(character))
            if self._scanner.depth == 1:
                break
        self._take(len(taken))
        self._arguments("".join(taken))
        if self._scanner.depth == 1:
            self._end_call()
        return not self._in_call
