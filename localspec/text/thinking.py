"""Splits a reply into its thinking and its answer. The result does not depend on how the text is chunked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from localspec.text.parts import THINK_CLOSE, THINK_OPEN, Part
from localspec.text.stop_strings import find_first
from localspec.text.tool_calls.parser import CallParser


class Phase(Enum):
    UNDECIDED = auto()  # the model may open its thinking
    THINKING = auto()
    GAP = auto()  # the line breaks, or the header, after the thinking
    ANSWER = auto()


@dataclass(frozen=True)
class ThinkingTags:
    open: str
    close: str
    opening: str  # what is written for the model, with the white space that it knows
    closing: str
    recurs: bool = False  # the tags count in the answer too

    def are_in(self, template: str) -> bool:
        return self.open in template or self.close in template


THINK_TAGS = ThinkingTags(THINK_OPEN, THINK_CLOSE, opening=f"{THINK_OPEN}\n", closing=f"\n{THINK_CLOSE}\n\n")


class Span(NamedTuple):
    """A stretch of the reply as the model wrote it: answer, or else thinking or markup, which has these parts."""

    text: str
    parts: Sequence[Part] = ()
    is_answer: bool = False


class _PossibleCall:
    """Text from a call's opening inside the thinking. It counts only if the reply ends with nothing but calls."""

    def __init__(self, parser: CallParser) -> None:
        self._parser = parser
        self.earlier: list[str] = []  # its text, except the tail that the splitter still holds
        self._read = 0  # characters of that tail already parsed

    def survives(self, end: str) -> bool:
        parts = self._parser.push(end[self._read :])
        return not (self._parser.violation or any(part.kind == "content" for part in parts))

    def shortened(self, end: str, keep: int) -> str:
        """Keeps only a tail long enough to find the closing tag in, so a long call is not rescanned for each token."""
        self.earlier.append(end[:-keep])
        self._read = len(end := end[-keep:])
        return end


class ThinkingSplitter:
    """With `new_call_parser`, whole calls of its tools at the end of thinking that is never closed count as calls."""

    def __init__(
        self, phase: Phase, new_call_parser: Callable[[], CallParser] | None = None, tags: ThinkingTags = THINK_TAGS
    ) -> None:
        self.phase, self.tags = phase, tags
        self._new_call_parser = new_call_parser
        self._openings = new_call_parser().openings if new_call_parser else ()
        self._call: _PossibleCall | None = None
        self.held = ""  # text that may yet turn out to be a tag
        self._space = ""  # held back, as white space around the thinking is dropped
        self._at_start = True  # of a thought
        self._has_thought = False

    def continue_from(self, begun: str) -> None:
        """The prompt ends with this start of the thinking, so white space that comes next is part of it."""
        self._at_start = not begun.strip()

    def closing(self) -> str:
        """The text to force on a model that must stop thinking now."""
        return self.tags.closing

    def may_turn(self, text: str) -> bool:
        """Whether this text may open or close the thinking, or end a part of the answer."""
        tags = (self.tags.close,) if self.phase == Phase.THINKING else self._tags_in_answer
        return self.phase == Phase.UNDECIDED or any(tag in self.held + text for tag in tags)

    def final_calls(self) -> list[Part]:
        """The calls that the reply would end with, if it ended here."""
        if not (self._call and self._new_call_parser):
            return []
        parser = self._new_call_parser()
        parts = parser.push("".join(self._call.earlier) + self.held) + parser.finish(cut_off=False)
        strays = (part.kind == "content" or (part.kind == "call" and part.text not in parser.tools) for part in parts)
        return parts if parts and parts[-1].kind == "call_end" and not any(strays) else []

    def push(self, text: str, is_literal: Callable[[], bool] = lambda: False) -> Iterator[Span]:
        """`is_literal` tells whether a tag that follows the spans so far is only text, as inside a call's arguments."""
        self.held += text
        while self.held:
            match phase := self.phase:
                case Phase.UNDECIDED:
                    span = self._read_opening()
                case Phase.THINKING:
                    thought, tag = self._take_thinking()
                    span = Span(thought + tag, self._think(thought))
                case Phase.GAP:
                    span = self._read_gap()
                case Phase.ANSWER:
                    span = self._read_answer(is_literal)
            if span.text:
                yield span
            elif self.phase == phase:
                return

    def finish(self, *, cut_off: bool) -> Span:
        calls = [] if cut_off else self.final_calls()
        self._drop_call()
        rest = self._take(len(self.held))
        return Span(rest, calls or self._think(rest)) if self.phase == Phase.THINKING else Span(rest, is_answer=True)

    @property
    def _tags_in_answer(self) -> tuple[str, ...]:
        return (self.tags.open, self.tags.close) if self.tags.recurs else ()

    def _open(self) -> None:
        self.phase, self._at_start, self._space = Phase.THINKING, True, "\n\n" * self._has_thought

    def _read_opening(self) -> Span:
        opening = self.held.lstrip()
        if opening.startswith(self.tags.open):
            self._open()
            return Span(self._take(len(self.held) - len(opening) + len(self.tags.open)))
        if not self.tags.open.startswith(opening):
            self.phase = Phase.ANSWER
        return Span("")

    def _read_gap(self) -> Span:
        rest = self.held.lstrip("\n")
        self.phase = Phase.ANSWER if rest else Phase.GAP
        return Span(self._take(len(self.held) - len(rest)))

    def _read_answer(self, is_literal: Callable[[], bool]) -> Span:
        start, tag = find_first(self._tags_in_answer, self.held)
        if start or not tag or is_literal():
            return Span(self._take(start or len(tag)), is_answer=True)
        if tag == self.tags.open:
            self._open()
        else:
            self.phase = Phase.GAP
        return Span(self._take(len(tag)))

    def _take(self, count: int) -> str:
        taken, self.held = self.held[:count], self.held[count:]
        return taken

    def _drop_call(self) -> None:
        if self._call:
            self.held, self._call = "".join(self._call.earlier) + self.held, None

    def _take_thinking(self) -> tuple[str, str]:
        """The new thinking, and its closing tag if that has come."""
        close = self.tags.close
        if self._call and close not in self.held and self._call.survives(self.held):
            self.held = self._call.shortened(self.held, len(close))
            return "", ""
        self._drop_call()
        thought, closed, rest = self.held.partition(close)
        if closed:
            self.phase, self.held = Phase.GAP, rest
            return thought, closed
        thought = ""
        while True:
            start, opening = find_first((close, *self._openings), self.held)
            thought += self._take(start)
            if not (opening and self._new_call_parser):
                return thought, ""
            if (call := _PossibleCall(self._new_call_parser())).survives(self.held):
                self._call, self.held = call, call.shortened(self.held, len(close))
                return thought, ""
            thought += self._take(1)

    def _think(self, text: str) -> list[Part]:
        text = text.lstrip() if self._at_start else text
        if not (shown := text.rstrip()):
            self._space += text
            return []
        part, self._space = Part("thinking", self._space + shown), text[len(shown) :]
        self._at_start, self._has_thought = False, True
        return [part]
