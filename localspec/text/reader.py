"""Turns a reply's bytes into text and parts as they arrive."""

import codecs
from collections.abc import Callable, Iterable, Sequence

from localspec.text.calls import CallParser
from localspec.text.parts import Part
from localspec.text.stream import StopStrings
from localspec.text.thinking import Phase, ThinkingSplitter


class ReplyReader:
    """Bytes, then characters, then thinking or answer; and in the answer alone, stop strings and then tool calls."""

    def __init__(
        self,
        stop: Sequence[str] = (),
        phase: Phase = Phase.ANSWER,
        new_call_parser: Callable[[], CallParser] | None = None,
        *,
        calls_in_thinking: bool = True,
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.thinking = ThinkingSplitter(phase, new_call_parser if calls_in_thinking else None)
        self._stops = StopStrings(stop)
        self._calls = new_call_parser() if new_call_parser else None
        self._undecided = ""

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def has_called(self) -> bool:
        return bool(self._calls and self._calls.whole_calls)

    @property
    def mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, piece: bytes) -> tuple[str, list[Part]]:
        """The new text that is safe to show, with its tags as the model wrote them, and the same taken apart."""
        text = self._decoder.decode(piece)
        parts, answer = self.thinking.push(text)
        self._undecided += text
        if self.thinking.phase == Phase.UNDECIDED:
            return "", []
        before_answer, self._undecided = self._undecided.removesuffix(answer), ""
        answer = self._stops.push(answer)
        return before_answer + answer, parts + self._answer(answer)

    def finish(self, *, cut_off: bool) -> tuple[str, list[Part]]:
        """What was held back. An unfinished character becomes U+FFFD. `cut_off`: the model did not end the reply."""
        unfinished = self._decoder.decode(b"", final=True)
        text, parts = self.push(unfinished.encode())
        last_parts, answer = self.thinking.finish(cut_off=cut_off)
        answer = self._stops.push(answer) + self._stops.finish()
        parts += last_parts + self._answer(answer)
        return text + answer, parts + (self._calls.finish(cut_off=cut_off) if self._calls else [])

    def _answer(self, text: str) -> list[Part]:
        if self._calls:
            return self._calls.push(text)
        return [Part("content", text)] if text else []


def joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """The same parts, with each run of text of one kind made one."""
    runs: list[tuple[Part, list[str]]] = []
    for part in parts:
        if runs and runs[-1][0].kind == part.kind and part.kind in ("thinking", "content", "arguments"):
            runs[-1][1].append(part.text)
        else:
            runs.append((part, [part.text]))
    return tuple(Part(first.kind, "".join(texts)) for first, texts in runs)
