"""Turns a reply's bytes into text and parts as they arrive."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from localspec.text.checked_json import CheckedJson
from localspec.text.line_limits import LineLimits
from localspec.text.parts import Part, Schema
from localspec.text.stop_strings import StopStrings
from localspec.text.thinking import Phase, Span, ThinkingSplitter
from localspec.text.tool_calls.parser import CallParser


class ReplyReader:
    """Decodes UTF-8 and splits off the thinking. In the answer it then finds stop strings, and then tool calls.

    No grammar constrains a call inside the thinking, so `new_strict_parser` may validate those more strictly.
    `is_bound`: a schema or a grammar decides the answer's text, so no tag within it is markup.
    """

    def __init__(
        self,
        stop: Sequence[str] = (),
        phase: Phase = Phase.ANSWER,
        new_call_parser: Callable[[], CallParser] | None = None,
        *,
        new_strict_parser: Callable[[], CallParser] | None = None,
        new_splitter: Callable[[Phase, Callable[[], CallParser] | None], ThinkingSplitter] = ThinkingSplitter,
        one_call: bool = False,
        is_bound: bool = False,
        schema: Schema | None = None,
        lines: LineLimits | None = None,
    ) -> None:
        self.lines = lines or LineLimits()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.thinking = new_splitter(phase, new_strict_parser or new_call_parser)
        self._stops = StopStrings(stop)
        self._calls = new_call_parser() if new_call_parser else None
        self._one_call, self._is_bound, self._schema = one_call, is_bound, schema
        self._in_answer = phase == Phase.ANSWER  # which thinking or markup may interrupt
        self._skipped = 0  # the reply's characters so far that are not answer
        self._answer_length = 0
        self._prefix_length = 0  # characters of the prompt that the parser has read
        self._prefix_parts: list[Part] = []
        self._checked = None if schema is None else CheckedJson(schema)
        self._content_start: int | None = None
        self.violation: str | None = None  # the schema error of the answer or of a strict call

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def is_over(self) -> bool:
        """Whether the text so far ends the reply."""
        has_called = self._one_call and self._calls and self._calls.whole_calls
        return bool(self.stop_string or self.violation or has_called or self.lines.reached)

    @property
    def mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def may_turn(self, pieces: bytes) -> bool:
        """Whether these bytes may end the reply, or open or close its thinking. It errs only towards yes."""
        text = (self._decoder.getstate()[0] + pieces).decode(errors="replace")
        if self.is_over or self.lines.active or self.thinking.may_turn(text):
            return True
        if self.thinking.phase == Phase.THINKING:
            return False
        text = self._stops.held + self.thinking.held + text
        if self._calls and (self._one_call or self._calls.has_strict_tools) and self._calls.may_end_a_call(text):
            return True
        return any(stop in text for stop in self._stops.stops)

    def continue_from(self, begun: str, *, is_json: bool) -> None:
        """The prompt ends with this start of the answer. A call that it leaves open is part of the reply."""
        self._checked = None if self._schema is None else CheckedJson(self._schema, begun * is_json)
        if self._calls and (start := self._calls.open_call_in(begun)) is not None:
            self._prefix_length, self._prefix_parts = len(begun) - start, self._calls.push(begun[start:])

    def push(self, piece: bytes) -> tuple[str, list[Part]]:
        """The new text that is safe to show, with its tags as the model wrote them, and the same as parts."""
        return self._read(self.thinking.push(self._decoder.decode(piece), self._is_literal))

    def finish(self, *, cut_off: bool) -> tuple[str, list[Part]]:
        """What was held back. An unfinished character becomes U+FFFD. `cut_off`: the model did not end the reply."""
        text, parts = self.push(self._decoder.decode(b"", final=True).encode())
        last = self.thinking.finish(cut_off=cut_off)
        if self._one_call and Part("call_end") in last.parts:
            last = last._replace(parts=last.parts[: last.parts.index(Part("call_end")) + 1])
        for more_text, more_parts in (self._read([last]), self._end_answer(cut_off=cut_off)):
            text, parts = text + more_text, parts + more_parts
        if self._checked and self._content_start is not None:
            held = self._checked.held() if cut_off else self._checked.conclude()
            parts += (Part("content", piece, self._content_start + at) for at, piece in held)
            self.violation = self.violation or self._checked.violation
        return text, parts

    def _is_literal(self) -> bool:
        return bool((self._is_bound and self._answer_length) or (self._calls and self._calls.in_call))

    def _read(self, spans: Iterable[Span]) -> tuple[str, list[Part]]:
        text, parts = "", []
        for span in spans:
            if span.is_answer:
                self._in_answer = True
                text += (answer := self._stops.push(self.lines.push(span.text)))
                parts += self._relative_to_reply(self._answer(answer))
            elif not self.stop_string:
                held_text, held_parts = self._end_answer(cut_off=False)
                text += held_text + span.text
                parts += (*held_parts, *span.parts)
                self._skipped += len(span.text)
        return text, parts

    def _end_answer(self, *, cut_off: bool) -> tuple[str, list[Part]]:
        """Neither a stop string nor a call goes on across thinking or markup."""
        if not self._in_answer:
            return "", []
        self._in_answer, text = False, self._stops.finish()
        parts = self._answer(text) + (self._calls.finish(cut_off=cut_off) if self._calls else [])
        return text, self._relative_to_reply(parts)

    def _answer(self, text: str) -> list[Part]:
        self._answer_length += len(text)
        if self._calls:
            parts, self._prefix_parts = self._prefix_parts + self._calls.push(text), []
            return parts
        return [Part("content", text, self._answer_length - len(text))] if text else []

    def _relative_to_reply(self, parts: list[Part]) -> list[Part]:
        """Makes each content's `start` relative to the reply, and drops text that came from the prompt."""
        placed = []
        for part in parts:
            if part.kind != "content":
                placed.append(part)
            elif text := part.text[max(0, self._prefix_length - part.start) :]:
                start = self._skipped + max(0, part.start - self._prefix_length)
                self._content_start = start if self._content_start is None else self._content_start
                if text := self._checked.push(text) if self._checked else text:
                    placed.append(Part("content", text, start))
        self.violation = self._calls.violation if self._calls else None
        return placed


def joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """The same parts, with neighbours of one kind merged."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and runs[-1][0].kind == part.kind and part.kind in ("thinking", "content", "arguments"):
            runs[-1].append(part)
        else:
            runs.append([part])
    return tuple(
        replace(run[0], text="".join(each.text for each in run), tokens=tuple(t for each in run for t in each.tokens))
        for run in runs
    )
