"""Finds tool calls in an answer as it arrives. The result does not depend on how the text is chunked."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from localspec.text.checked_json import CheckedJson
from localspec.text.parts import Part, Tool
from localspec.text.stop_strings import find_first
from localspec.text.tool_calls.scanning import UNDECIDED, JsonScanner, match
from localspec.text.tool_calls.untagged_call import UntaggedCall

LONGEST_HEAD = 256  # characters that are held back before a call's arguments, beside its tool's name


class CallParser:
    """Reads a tag, a head with the tool's name, and arguments in JSON. A format overrides the states that differ.

    Each state consumes what it can of `_text`, and returns whether another step may get further.
    """

    tags: ClassVar[tuple[str, ...]] = ()  # that open a call
    closing: ClassVar[str] = ""  # the tag that ends one, if any
    head: ClassVar[re.Pattern[str]]  # from the tag up to the first brace, with the group `name`
    untagged: ClassVar[type[UntaggedCall] | None] = None

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.has_strict_tools = any(tool.strict for tool in tools)
        self.openings = (*self.tags, self.untagged.opening) if self.untagged else self.tags  # a call starts with one
        self._state: Callable[[], bool] = self._start
        self._text = ""
        self._pushed = 0  # characters
        self._parts: list[Part] = []
        self._space = ""  # held back, because white space around a call is dropped
        self.in_call = False
        self.whole_calls = 0
        self.violation: str | None = None  # a strict call's schema error. That call stays open, and is the last

        self._opening = ""  # the tag, unless the call lacks it
        self._undecided: UntaggedCall | None = None
        self._tool = Tool("", "", {})
        self._checked: CheckedJson | None = None  # the arguments of a strict call
        self._value = ""  # of a typed parameter, or the head of a JSON call
        self._scanner = JsonScanner()

    def open_call_in(self, begun: str) -> int | None:
        """Where the last call of this text starts, unless a closing tag follows."""
        start = max(map(begun.rfind, self.tags), default=-1)
        return start if start > (begun.rfind(self.closing) if self.closing else -1) else None

    def push(self, text: str) -> list[Part]:
        self._text += text
        self._pushed += len(text)
        self._advance()
        parts, self._parts = self._parts, []
        return parts

    def may_end_a_call(self, text: str) -> bool:
        """If it, or any start of it, is pushed. A call ends only as one of these characters is consumed."""
        return any(closer in text or closer in self._text for closer in "}]>")

    def finish(self, *, cut_off: bool) -> list[Part]:
        """Ends a part of the answer. Another may be pushed after it.

        A model that ends its own reply may leave out a call's last closing tags. Any other call stays open.
        """
        while self._undecided:
            self._decide_untagged(not cut_off and self._undecided.lacks_only_closing(self._text))
            self._advance()
        if not self.in_call:
            if self._state == self._content:
                self._emit_content(self._take(len(self._text)))
            elif self._state != self._after_call:
                self._emit_content(self._opening + self._value + self._take(len(self._text)))
            if self._space and not self.whole_calls:
                self._parts.append(Part("content", self._space, self._pushed - len(self._space)))
        elif not cut_off and not self.violation:
            self._supply_closing_tags()
        self._release(self._checked.held() if self._checked else [])
        if not self.in_call:
            self._state, self._text, self._space, self._opening, self._value = self._start, "", "", "", ""
        parts, self._parts = self._parts, []
        return parts

    def _advance(self) -> None:
        while self._text and not self.violation and self._state():
            pass

    def _supply_closing_tags(self) -> None:
        """Ends the open call if it lacks nothing else. In JSON it has ended with its arguments."""

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _emit_content(self, text: str) -> None:
        """`text` ends where `_text` begins."""
        if stripped := text.rstrip():
            start = self._pushed - len(self._text) - len(text) - len(self._space)
            self._parts.append(Part("content", self._space + stripped, start))
            self._space = ""
        self._space += text[len(stripped) :]

    def _start(self) -> bool:
        self._state = self._content
        return True

    def _content(self) -> bool:
        start, opening = find_first(self.openings, self._text)
        self._emit_content(self._take(start))
        self._value, self._opening = "", self._take(len(opening) if opening in self.tags else 0)
        if self._opening:
            self._state = self._call_start
        elif opening and self.untagged:
            self._undecided = self.untagged(self.tools)
            self._state = partial(self._untagged_call, self._undecided)
        return bool(opening)

    def _untagged_call(self, call: UntaggedCall) -> bool:
        is_call = call.is_call(self._text)
        return is_call is not None and self._decide_untagged(is_call)

    def _decide_untagged(self, is_call: bool) -> bool:
        self._state, self._undecided = self._call_start, None
        return is_call or self._not_a_call()

    def _call_start(self) -> bool:
        longest = LONGEST_HEAD + max(map(len, self.tools), default=0)
        brace = self._text.find("{", 0, longest)
        if brace < 0 and len(self._text) < longest:
            return False
        if brace < 0 or not (head := self.head.fullmatch(self._text, 0, brace)):
            return self._not_a_call()
        self._take(brace + 1)
        self._begin_call(head["name"])
        self._start_arguments()
        return True

    def _not_a_call(self) -> bool:
        self._emit_content(self._opening or self._take(1))
        self._state = self._content
        return True

    def _begin_call(self, name: str) -> None:
        self._tool = self.tools.get(name, Tool(name, "", {}))
        self._checked = CheckedJson(self._tool.parameters) if self._tool.strict else None
        self.in_call, self._space = True, ""
        self._parts.append(Part("call", name))
        self._arguments("{")

    def _arguments(self, text: str) -> None:
        if text := self._checked.push(text) if self._checked else text:
            self._parts.append(Part("arguments", text))

    def _release(self, held: list[tuple[int, str]]) -> None:
        self._parts += (Part("arguments", text) for _, text in held)

    def _end_call(self) -> None:
        """The last brace is written only now, so that an incomplete call's arguments are never valid JSON."""
        if self._checked:
            self._release(self._checked.conclude("}"))
            self.violation = self._checked.violation
            if self.violation:
                return
        self._parts += [Part("arguments", "}"), Part("call_end")]
        self.in_call = False
        self.whole_calls += 1
        self._state = self._after_call

    def _after_call(self) -> bool:
        ends = [match(self._text, 0, *extra, self.closing) for extra in ([], ["}"])] if self.closing else [0]
        if max(ends) == UNDECIDED:
            return False
        self._take(max(0, *ends))
        self._state = self._content
        return True

    def _start_arguments(self) -> None:
        """After their opening brace."""
        self._scanner, self._state = JsonScanner(depth=1), self._json_arguments

    def _json_arguments(self) -> bool:
        taken = []
        for character in self._text:
            taken.append(self._scanner.feed(character))
            if not self._scanner.depth:
                break
        self._take(len(taken))
        ended = not self._scanner.depth
        self._arguments("".join(taken[: len(taken) - ended]))
        if ended:
            self._end_call()
        return not self.in_call
