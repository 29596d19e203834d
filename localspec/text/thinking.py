"""Splits a reply into its thinking and its answer. The result does not depend on how the text is chunked."""

from collections.abc import Callable
from enum import Enum, auto

from localspec.text.parts import THINK_CLOSE, THINK_OPEN, Part
from localspec.text.stop_strings import find_first
from localspec.text.tool_calls.parser import CallParser


class Phase(Enum):
    UNDECIDED = auto()  # the model may open with <think>
    THINKING = auto()
    GAP = auto()  # the line breaks after </think>
    ANSWER = auto()


class _PossibleCall:
    """Text from a call's opening inside the thinking. It counts only if the reply ends with nothing but calls."""

    def __init__(self, parser: CallParser) -> None:
        self._parser = parser
        self.earlier: list[str] = []  # its text, except the tail that the splitter still holds
        self._read = 0  # characters of that tail already parsed

    def survives(self, end: str) -> bool:
        parts = self._parser.push(end[self._read :])
        return not (self._parser.violation or any(part.kind == "content" for part in parts))

    def shortened(self, end: str) -> str:
        """Keeps only a tail long enough to find </think> in, so a long call is not rescanned for each token."""
        self.earlier.append(end[: -len(THINK_CLOSE)])
        self._read = len(end := end[-len(THINK_CLOSE) :])
        return end


class ThinkingSplitter:
    """With `new_call_parser`, whole calls of its tools at the end of thinking that is never closed count as calls."""

    def __init__(self, phase: Phase, new_call_parser: Callable[[], CallParser] | None = None) -> None:
        self.phase = phase
        self._new_call_parser = new_call_parser
        self._openings = new_call_parser().openings if new_call_parser else ()
        self._call: _PossibleCall | None = None
        self.held = ""  # text that may yet turn out to be a tag
        self._space: str | None = None  # held back, as white space around the thinking is dropped; None at its start

    def continue_from(self, begun: str) -> None:
        """The prompt ends with this start of the thinking, so white space that comes next is part of it."""
        self._space = "" if begun.strip() else None

    def final_calls(self) -> list[Part]:
        """The calls that the reply would end with, if it ended here."""
        if not (self._call and self._new_call_parser):
            return []
        parser = self._new_call_parser()
        parts = parser.push("".join(self._call.earlier) + self.held) + parser.finish(cut_off=False)
        strays = (part.kind == "content" or (part.kind == "call" and part.text not in parser.tools) for part in parts)
        return parts if parts and parts[-1].kind == "call_end" and not any(strays) else []

    def push(self, text: str) -> tuple[list[Part], str]:
        """The new thinking, and the new text of the answer."""
        self.held += text
        if self.phase == Phase.UNDECIDED:
            opening = self.held.lstrip()
            if opening.startswith(THINK_OPEN):
                self.phase, self.held = Phase.THINKING, opening.removeprefix(THINK_OPEN)
            elif not THINK_OPEN.startswith(opening):
                self.phase = Phase.ANSWER
        parts = self._think(self._take_thinking()) if self.phase == Phase.THINKING else []
        if self.phase == Phase.GAP:
            self.held = self.held.lstrip("\n")
            self.phase = Phase.ANSWER if self.held else Phase.GAP
        return parts, self._take(len(self.held) if self.phase == Phase.ANSWER else 0)

    def finish(self, *, cut_off: bool) -> tuple[list[Part], str]:
        if not cut_off and (calls := self.final_calls()):
            return calls, ""
        self._drop_call()
        rest = self._take(len(self.held))
        return (self._think(rest), "") if self.phase == Phase.THINKING else ([], rest)

    def _take(self, count: int) -> str:
        taken, self.held = self.held[:count], self.held[count:]
        return taken

    def _drop_call(self) -> None:
        if self._call:
            self.held, self._call = "".join(self._call.earlier) + self.held, None

    def _take_thinking(self) -> str:
        if self._call and THINK_CLOSE not in self.held and self._call.survives(self.held):
            self.held = self._call.shortened(self.held)
            return ""
        self._drop_call()
        thought, closed, rest = self.held.partition(THINK_CLOSE)
        if closed:
            self.phase, self.held = Phase.GAP, rest
            return thought
        thought = ""
        while True:
            start, opening = find_first((THINK_CLOSE, *self._openings), self.held)
            thought += self._take(start)
            if not (opening and self._new_call_parser):
                return thought
            if (call := _PossibleCall(self._new_call_parser())).survives(self.held):
                self._call, self.held = call, call.shortened(self.held)
                return thought
            thought += self._take(1)

    def _think(self, text: str) -> list[Part]:
        text = text.lstrip() if self._space is None else self._space + text
        if text:
            self._space = text[len(text.rstrip()) :]
        return [Part("thinking", text.rstrip())] if text.strip() else []
