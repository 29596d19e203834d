"""The conversation on screen. Only sections in view are drawn, so long texts cost no more per frame."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from rich.style import Style
from rich.text import Text
from textual import events
from textual.filter import ANSIToTruecolor
from textual.geometry import Region
from textual.message import Message
from textual.selection import Selection
from textual.strip import Strip
from textual.widget import Widget

from localspec.tui.rendering.code import LEXERS
from localspec.tui.rendering.lines import as_strip
from localspec.tui.rendering.look import Look
from localspec.tui.widgets.blocks import Block

Place = tuple[int, int, int]  # a block, a section of it, and a line of that

_BASE = 1 << 24  # packs a Place into the row number that Textual's selection uses
_LEXER_WAIT_SECONDS = 0.05
_WHEEL_LINES = 3


class Transcript(Widget):
    DEFAULT_CSS = "Transcript { height: 1fr; margin: 0 1; }"

    class Scrolled(Message):
        pass

    def __init__(self, look: Look) -> None:
        super().__init__()
        self.look = look
        self.blocks: list[Block] = []
        self._top: Place | None = None  # None follows the end
        self._window: list[tuple[Place, Text]] = []
        self._strips: dict[Place, tuple[Text, Strip]] = {}
        self._awaits_lexer = False

    @property
    def following(self) -> bool:
        return self._top is None

    def show(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.follow()

    def follow(self) -> None:
        self._top = None
        self.redraw()

    def restyle(self, **changes: Any) -> None:
        self.look = replace(self.look, **changes)
        self._strips = {}
        self.redraw()

    def scroll_lines(self, count: int) -> None:
        if self._window:
            top = self._moved(self._window[0][0], count)
            at_end = len(list(islice(self._lines_from(top), self.size.height + 1))) <= self.size.height
            self._top = None if at_end else top
            self.redraw()
            self.post_message(self.Scrolled())

    def redraw(self) -> None:
        height, window, lexers = self.size.height, [], LEXERS.loaded
        if self.blocks and height:
            top = self._nearest(self._top) if self._top else self._moved((len(self.blocks), 0, 0), -height)
            window = list(islice(self._lines_from(top), height))
        if lexers != LEXERS.asked and not self._awaits_lexer and self.is_running:
            self._awaits_lexer = True
            self.set_timer(_LEXER_WAIT_SECONDS, self._colour_code)
        same = len(window) == len(self._window) and all(
            new[0] == old[0] and _alike(new[1], old[1]) for new, old in zip(window, self._window, strict=True)
        )
        self._window = window
        if not (same and self._strips):
            self._strips = {place: self._strips[place] for place, _ in window if place in self._strips}
            self.refresh()

    def render_lines(self, crop: Region) -> list[Strip]:
        """Textual's own would double the cost of a frame, for borders and ANSI colours that are never here."""
        strips = [self._strip(y).crop(crop.x, crop.right) for y in range(crop.y, crop.bottom)]
        for line_filter in self.get_line_filters():
            if not isinstance(line_filter, ANSIToTruecolor):
                strips = [strip.apply_filter(line_filter, self.styles.background) for strip in strips]
        return strips

    def render_line(self, y: int) -> Strip:
        """Textual calls it to find what the mouse is on."""
        return self._strip(y).apply_offsets(0, _row(self._window[y][0])) if y < len(self._window) else self._strip(y)

    def _strip(self, y: int) -> Strip:
        palette = self.look.palette
        base = Style.parse(f"{palette.text} on {palette.background}")
        if y >= len(self._window):
            return Strip.blank(self.size.width, base)
        place, line = self._window[y]
        if place not in self._strips or not _alike(self._strips[place][0], line):
            shown = line
            if span := self.text_selection and self.text_selection.get_span(_row(place)):
                shown = line.copy()
                shown.stylize(f"{palette.background} on {palette.accent}", span[0], None if span[1] < 0 else span[1])
            self._strips[place] = (line, as_strip(shown, self.size.width, base))
        return self._strips[place][1]

    def get_selection(self, selection: Selection) -> tuple[str, str] | None:
        if not self._window:
            return None
        first = _place(selection.start.y) if selection.start else self._window[0][0]
        last = _place(selection.end.y) if selection.end else self._window[-1][0]
        texts = []
        for place, line in takewhile(lambda found: found[0] <= last, self._lines_from(first)):
            if span := selection.get_span(_row(place)):
                texts.append(line.plain[span[0] : None if span[1] < 0 else span[1]].rstrip())
        return "\n".join(texts), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self._strips = {}
        self.refresh()

    def on_resize(self) -> None:
        self.restyle(width=self.size.width)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.stop()
        self.scroll_lines(-_WHEEL_LINES)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.stop()
        self.scroll_lines(_WHEEL_LINES)

    def _colour_code(self) -> None:
        self._awaits_lexer = False
        self.redraw()

    def _nearest(self, place: Place) -> Place:
        """What was at a place may have shrunk since."""
        block = min(place[0], len(self.blocks) - 1)
        sections = self.blocks[block].sections(self.look)
        section = min(place[1], len(sections) - 1)
        return block, section, min(place[2], len(sections[section].lines(self.look)) - 1)

    def _moved(self, place: Place, count: int) -> Place:
        if count >= 0:
            return max((found for found, _ in islice(self._lines_from(place), count + 1)), default=place)
        block, section, line = place[0], place[1], place[2] + count
        while line < 0 and (block or section):
            if not section:
                block -= 1
                section = len(self.blocks[block].sections(self.look))
            block, section, _ = self._nearest((block, section - 1, 0))
            line += len(self.blocks[block].sections(self.look)[section].lines(self.look))
        return block, section, max(line, 0)

    def _lines_from(self, top: Place) -> Iterator[tuple[Place, Text]]:
        _, first_section, first_line = top
        for block in range(top[0], len(self.blocks)):
            sections = self.blocks[block].sections(self.look)
            for section in range(first_section, len(sections)):
                for number, line in enumerate(sections[section].lines(self.look)[first_line:], first_line):
                    yield (block, section, number), line
                first_line = 0
            first_section = first_line = 0


def _alike(one: Text, other: Text) -> bool:
    return one is other or (one == other and one.style == other.style)


def _row(place: Place) -> int:
    return (place[0] * _BASE + place[1]) * _BASE + place[2]


def _place(row: int) -> Place:
    return row // _BASE**2, row // _BASE % _BASE, row % _BASE
