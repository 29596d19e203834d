"""The parts of a conversation on screen. No text in them is read as markup or as terminal escapes."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import replace

from rich.text import Text

from localspec.conversations.records import Origins, Question, Reply
from localspec.tui.lines import BLANK, filled, indented, wrap
from localspec.tui.look import Look
from localspec.tui.markdown import MarkdownLines
from localspec.tui.wording import counted, printable

_LONGEST_QUESTION = 20_000  # characters on screen; the model gets them all
_ENDINGS = {"cancelled": "stopped", "length": "cut off", "error": "broken off"}


class Block(ABC):
    """Drawn only when it comes into view, and again only when it or the look has changed."""

    _drawn_for: object = None
    _lines: list[Text]

    def lines(self, look: Look) -> list[Text]:
        """At least one."""
        if (state := (look, self._state())) != self._drawn_for:
            self._drawn_for, self._lines = state, [*self._draw(look), BLANK]
        return self._lines

    def _state(self) -> object:
        return None

    @abstractmethod
    def _draw(self, look: Look) -> list[Text]: ...


class Notice(Block):
    """A word from localspec, which the model never sees."""

    def __init__(self, text: str, *, error: bool = False) -> None:
        self.text, self.error = printable(text), error

    def _draw(self, look: Look) -> list[Text]:
        return wrap(Text(self.text, look.palette.error if self.error else look.palette.muted), look.width)


class QuestionBlock(Block):
    def __init__(self, question: Question, number: int) -> None:
        self._question, self._number = question, number

    def _draw(self, look: Look) -> list[Text]:
        palette, typed = look.palette, self._question.text
        text = Text(printable(typed[:_LONGEST_QUESTION]))
        if len(typed) > _LONGEST_QUESTION:
            text.append(f"\n… and {counted(len(typed) - _LONGEST_QUESTION, 'more character')}", palette.muted)
        for file in self._question.attachments:
            text.append(f"\n+ {printable(file.name)}, {counted(len(file.text.splitlines()), 'line')}", palette.muted)
        marker = Text.assemble((f" {self._number} ", palette.muted), ("› ", f"bold {palette.accent}"))
        lines = indented(wrap(text, look.width - marker.cell_len - 1), marker)
        return [filled(line, look.width, f"on {palette.surface}") for line in lines]


class ReplyBlock(Block):
    """Its reply may grow. While it does, both the plain and the tinted form are kept up, so a switch is immediate."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self._look: Look | None = None

    def _state(self) -> object:
        return len(self.reply.thinking), len(self.reply.answer), self.reply.ending

    def _draw(self, look: Look) -> list[Text]:
        reply, muted = self.reply, look.palette.muted
        if (tinted := replace(look, origins=True, thinking=True)) != self._look:
            self._look, margin = tinted, Text.assemble(("│ ", look.palette.faint))
            self._thinking = {
                origins: _SourceLines(replace(look, origins=origins), f"italic {muted}", margin)
                for origins in (False, True)
            }
            self._source = _SourceLines(tinted, "", BLANK)
            self._markdown = MarkdownLines(look.width, look.palette)
        if not reply.ending:
            self._thought(not look.origins)
            self._answer(not look.origins)
        lines = []
        if reply.thinking:
            title = "▾ Thinking" if look.thinking else f"▸ Thinking, {counted(len(reply.thinking.split()), 'word')}"
            thought = self._thought(look.origins) if look.thinking or not reply.ending else []
            lines += [Text(title, muted), *thought * look.thinking, *[BLANK] * bool(reply.answer)]
        lines += self._answer(look.origins)
        if reply.ending:
            lines += wrap(Text(_summary(reply), muted), look.width)
        return lines or [Text("…", muted)]

    def _thought(self, tinted: bool) -> list[Text]:
        return self._thinking[tinted].of(self.reply.thinking, self.reply.thinking_origins)

    def _answer(self, tinted: bool) -> list[Text]:
        reply = self.reply
        return self._source.of(reply.answer, reply.answer_origins) if tinted else self._markdown.of(reply.answer)


class _SourceLines:
    """Growing text as the model wrote it, tinted by origin if the look says so. Whole lines are wrapped once."""

    def __init__(self, look: Look, style: str, margin: Text) -> None:
        self._look, self._style, self._margin = look, style, margin
        self._settled: list[Text] = []
        self._settled_length = 0

    def of(self, text: str, origins: Origins) -> list[Text]:
        while (end := text.find("\n", self._settled_length)) >= 0:
            self._settled += self._line(text, origins, end)
            self._settled_length = end + 1
        return self._settled + (self._line(text, origins, len(text)) if self._settled_length < len(text) else [])

    def _line(self, text: str, origins: Origins, end: int) -> list[Text]:
        line, start = Text(style=self._style), self._settled_length
        run = bisect_right(origins, start, key=lambda run: run[0]) if self._look.origins else len(origins)
        while start < end:
            run_end, drafter = origins[run] if run < len(origins) else (end, None)
            tint = f"{self._look.palette.text} on {self._look.colours(drafter)[1]}" if drafter else None
            line.append(printable(text[start : min(run_end, end)]), tint)
            start, run = run_end, run + 1
        lines = wrap(line, self._look.width - self._margin.cell_len)
        return indented(lines, self._margin, self._margin) if self._margin else lines


def _summary(reply: Reply) -> str:
    totals = reply.totals
    parts = [counted(totals.tokens, "token")]
    parts += [f"{totals.tokens / totals.seconds:.1f} tok/s"] if totals.seconds else []
    parts += [f"{totals.accepted / totals.drafted:.0%} accepted"] if totals.drafted else []
    parts += [_ENDINGS[reply.ending]] if reply.ending in _ENDINGS else []
    return "╰ " + " · ".join(parts)
