"""The parts of a conversation on screen. No text in them is read as markup or as terminal escapes."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from rich.text import Text

from localspec.conversations.records import Origins, Question, Reply
from localspec.tui.attaching import describe_files
from localspec.tui.rendering.code import LEXERS
from localspec.tui.rendering.lines import BLANK, filled, indented, wrap
from localspec.tui.rendering.look import Look
from localspec.tui.rendering.markdown import piece_lines
from localspec.tui.rendering.pieces import Piece, markdown_pieces, plain_pieces
from localspec.tui.wording import counted, printable

_REPLAY = "Lookup replayed an earlier reply, so these figures beat those of new text."


class Section:
    """A few lines, drawn only when they come into view, and again only when the look has changed."""

    def __init__(self, draw: Callable[[Look], list[Text]], text: str = "") -> None:
        self._draw, self._text = draw, text
        self._drawn: dict[bool, tuple[object, list[Text]]] = {}  # without and with the origins

    @cached_property
    def words(self) -> int:
        return len(self._text.split())

    def lines(self, look: Look) -> list[Text]:
        """Never empty."""
        state = look.palette, look.width, look.drafters, LEXERS.loaded
        if look.origins not in self._drawn or self._drawn[look.origins][0] != state:
            self._drawn[look.origins] = state, self._draw(look) or [BLANK]
        return self._drawn[look.origins][1]


_GAP = Section(lambda _: [])


class _Flow:
    """A text that may grow, as a section for each of its pieces."""

    def __init__(
        self, cut: Callable[[str, Piece], Iterator[Piece]], draw: Callable[[str, Piece, Look], list[Text]]
    ) -> None:
        self._cut, self._draw = cut, draw
        self._pieces: list[Piece] = []
        self._sections: list[Section] = []

    def of(self, text: str) -> list[Section]:
        """`text` must begin with all that was given before."""
        if len(text) > (self._pieces[-1].end if self._pieces else 0):
            settled = max(len(self._pieces) - 2, 0)
            known = dict(zip(self._pieces[settled:], self._sections[settled:], strict=True))
            self._pieces[settled:] = self._cut(text, next(iter(known), Piece()))
            self._sections[settled:] = [known.get(each) or self._section(text, each) for each in self._pieces[settled:]]
        return self._sections

    def _section(self, text: str, piece: Piece) -> Section:
        own = text[piece.start : piece.end]
        return Section(partial(self._draw, own, piece), own)


class Block(ABC):
    _made_for: object = None
    _sections: list[Section]

    def sections(self, look: Look) -> list[Section]:
        """Never empty."""
        if (state := (look.thinking, self._state())) != self._made_for:
            self._made_for, self._sections = state, [*self._make(look), _GAP]
        return self._sections

    def _state(self) -> object:
        return None

    @abstractmethod
    def _make(self, look: Look) -> list[Section]: ...


class Notice(Block):
    """A message from localspec, which the model never sees."""

    def __init__(self, text: str, *, error: bool = False) -> None:
        self.text, self.error = text, error

    def _make(self, look: Look) -> list[Section]:
        return _Flow(plain_pieces, self._draw).of(self.text)

    def _draw(self, text: str, _: Piece, look: Look) -> list[Text]:
        return _plain(text, look.palette.error if self.error else look.palette.muted, look.width)


class QuestionBlock(Block):
    def __init__(self, question: Question, number: int) -> None:
        self._question, self._number = question, number

    def _make(self, look: Look) -> list[Section]:
        files = describe_files(self._question.attachments)
        typed = _Flow(plain_pieces, self._draw).of(self._question.text or " ")
        return typed + _Flow(plain_pieces, partial(self._draw, files=True)).of(files)

    def _draw(self, text: str, piece: Piece, look: Look, *, files: bool = False) -> list[Text]:
        palette = look.palette
        marker = Text.assemble((f" {self._number} ", palette.muted), ("› ", f"bold {palette.accent}"))
        lines = _plain(text, palette.muted if files else "", look.width - marker.cell_len - 1)
        lines = indented(lines, Text(" " * marker.cell_len) if files or piece.start else marker)
        return [filled(line, look.width, f"on {palette.surface}") for line in lines]


class ReplyBlock(Block):
    """Its reply may grow. It is `version` of so many `versions`."""

    def __init__(self, reply: Reply, version: int = 1, versions: int = 1) -> None:
        self.reply = reply
        self._version = [f"version {version} of {versions}"] * (versions > 1)
        self._thinking = _Flow(plain_pieces, self._draw_thinking)
        self._answer = _Flow(markdown_pieces, self._draw_answer)

    def _state(self) -> object:
        return len(self.reply.thinking), len(self.reply.answer), self.reply.ending

    def _make(self, look: Look) -> list[Section]:
        reply, sections = self.reply, []
        if thought := self._thinking.of(reply.thinking):
            title = "▾ Thinking" if look.thinking else f"▸ Thinking, {counted(sum(s.words for s in thought), 'word')}"
            sections += [_remark(title), *thought * look.thinking, *[_GAP] * bool(reply.answer)]
        sections += self._answer.of(reply.answer)
        if reply.ending:
            sections += [_remark("╰ " + " · ".join([*reply.summary(), *self._version]))]
            sections += [_remark(_REPLAY)] * reply.totals.is_replay
        return sections or [_remark("…")]

    def _draw_thinking(self, text: str, piece: Piece, look: Look) -> list[Text]:
        margin = Text.assemble(("│ ", look.palette.faint))
        tinted = _tinted(text, piece.start, self.reply.thinking_origins if look.origins else [], look)
        tinted.style = f"italic {look.palette.muted}"
        return indented(wrap(tinted, look.width - margin.cell_len), margin, margin)

    def _draw_answer(self, text: str, piece: Piece, look: Look) -> list[Text]:
        if look.origins:
            return wrap(_tinted(text, piece.start, self.reply.answer_origins, look), look.width)
        return piece_lines(text, piece, look.width, look.palette)


def _plain(text: str, style: str, width: int) -> list[Text]:
    return wrap(Text(printable(text).removesuffix("\n"), style), width)


def _remark(text: str) -> Section:
    return Section(lambda look: _plain(text, look.palette.muted, look.width))


def _tinted(text: str, offset: int, origins: Origins, look: Look) -> Text:
    """`text` is at `offset` in what the origins describe."""
    tinted, text = Text(), text.removesuffix("\n")
    start, run = 0, bisect_right(origins, offset, key=lambda run: run[0])
    while start < len(text):
        end, drafter = origins[run] if run < len(origins) else (offset + len(text), None)
        end = max(end - offset, start)
        tint = f"{look.palette.text} on {look.colours(drafter)[1]}" if drafter else None
        tinted.append(printable(text[start:end]), tint)
        start, run = end, run + 1
    return tinted
