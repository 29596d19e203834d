"""Splits a reply into its thinking and its answer. The result does not depend on how the text was cut."""

from collections.abc import Callable
from enum import Enum, auto

from localspec.text.calls import CallParser
from localspec.text.parts import CALL_OPEN, THINK_CLOSE, THINK_OPEN, Part
from localspec.text.stream import start_of_unfinished


class Phase(Enum):
    UNDECIDED = auto()  # the model may open with <think>
    THINKING = auto()
    GAP = auto()  # the line breaks after </think>
    ANSWER = auto()


class _Trial:
    """Text from a <tool_call> inside the thinking. It is a real call only if the reply ends with nothing but calls."""

    def __init__(self, parser: CallParser) -> None:
        self.parser = parser
        self.parts: list[Part] = []
        self.earlier: list[str] = []  # its text, but for the end that the splitter still holds
        self._read = 0  # of that end

    def survives(self, end: str) -> bool:
        self.parts += (parts := self.parser.push(end[self._read :]))
        return not any(part.kind == "content" for part in parts)

    def shortened(self, end: str) -> str:
        """Enough to find </think> in, so that a long call is not searched again for each token."""
        self.earlier.append(end[: -len(THINK_CLOSE)])
        self._read = len(end := end[-len(THINK_CLOSE) :])
        return end


class ThinkingSplitter:
    """With `new_call_parser`, whole calls at the end of thinking that is never closed count as calls."""

    def __init__(self, phase: Phase, new_call_parser: Callable[[], CallParser] | None = None) -> None:
        self.phase = phase
        self._new_call_parser = new_call_parser
        self._trial: _Trial | None = None
        self._text = ""
        self._space: str | None = None  # held back, as white space around the thinking is framing; None at its start

    @property
    def ends_with_calls(self) -> bool:
        return bool(self._trial and self._trial.parser.may_end)

    @property
    def held(self) -> str:
        """Text that may yet turn out to be a tag."""
        return self._text

    def push(self, text: str) -> tuple[list[Part], str]:
        """The new thinking, and the new text of the answer."""
        self._text += text
        if self.phase == Phase.UNDECIDED:
            opening = self._text.lstrip()
            if opening.startswith(THINK_OPEN):
                self.phase, self._text = Phase.THINKING, opening.removeprefix(THINK_OPEN)
            elif not THINK_OPEN.startswith(opening):
                self.phase = Phase.ANSWER
        parts = self._think(self._take_thinking()) if self.phase == Phase.THINKING else []
        if self.phase == Phase.GAP:
            self._text = self._text.lstrip("\n")
            self.phase = Phase.ANSWER if self._text else Phase.GAP
        return parts, self._take(len(self._text) if self.phase == Phase.ANSWER else 0)

    def finish(self, *, cut_off: bool) -> tuple[list[Part], str]:
        if self._trial and self.ends_with_calls and not cut_off:
            return self._trial.parts + self._trial.parser.finish(cut_off=False), ""
        self._end_trial()
        rest = self._take(len(self._text))
        return (self._think(rest), "") if self.phase == Phase.THINKING else ([], rest)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _end_trial(self) -> None:
        if self._trial:
            self._text, self._trial = "".join(self._trial.earlier) + self._text, None

    def _take_thinking(self) -> str:
        if self._trial and THINK_CLOSE not in self._text and self._trial.survives(self._text):
            self._text = self._trial.shortened(self._text)
            return ""
        self._end_trial()
        thought, closed, rest = self._text.partition(THINK_CLOSE)
        if closed:
            self.phase, self._text = Phase.GAP, rest
            return thought
        thought = ""
        while self._new_call_parser and (start := self._text.find(CALL_OPEN)) >= 0:
            thought += self._take(start)
            if (trial := _Trial(self._new_call_parser())).survives(self._text):
                self._trial, self._text = trial, trial.shortened(self._text)
                return thought
            thought += self._take(len(CALL_OPEN))
        return thought + self._take(min(start_of_unfinished(tag, self._text) for tag in (THINK_CLOSE, CALL_OPEN)))

    def _think(self, text: str) -> list[Part]:
        text = text.lstrip() if self._space is None else self._space + text
        if text:
            self._space = text[len(text.rstrip()) :]
        return [Part("thinking", text.rstrip())] if text.strip() else []
