"""The conversation on screen. Only blocks in view are drawn, so its cost does not grow with the conversation."""

from dataclasses import replace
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

from localspec.tui.blocks import Block
from localspec.tui.lines import as_strip
from localspec.tui.look import Look

Place = tuple[int, int]  # a block, and a line in it

_ROWS_A_BLOCK = 1 << 24  # a selection names a place by one number
_WHEEL_LINES = 3


class Transcript(Widget):
    class Scrolled(Message):
        pass

    def __init__(self, look: Look) -> None:
        super().__init__()
        self.look = look
        self.blocks: list[Block] = []
        self._top: Place | None = None  # None follows the end
        self._window: list[tuple[Place, Text]] = []
        self._strips: dict[Place, tuple[Text, Strip]] = {}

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
            at_end = len(self._lines_from(top, self.size.height + 1)) <= self.size.height
            self._top = None if at_end else top
            self.redraw()
            self.post_message(self.Scrolled())

    def redraw(self) -> None:
        height, window = self.size.height, []
        if self.blocks and height:
            last = len(self.blocks) - 1
            block, line = self._top or self._moved((last, len(self._lines(last))), -height)
            block = min(block, last)
            window = self._lines_from((block, min(line, len(self._lines(block)) - 1)), height)
        same = len(window) == len(self._window) and all(
            new[0] == old[0] and new[1] is old[1] for new, old in zip(window, self._window, strict=True)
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
        if place not in self._strips or self._strips[place][0] is not line:
            shown = line
            if span := self.text_selection and self.text_selection.get_span(_row(place)):
                shown = line.copy()
                shown.stylize(f"{palette.background} on {palette.accent}", span[0], None if span[1] < 0 else span[1])
            self._strips[place] = (line, as_strip(shown, self.size.width, base))
        return self._strips[place][1]

    def get_selection(self, selection: Selection) -> tuple[str, str] | None:
        if not self._window:
            return None
        first = divmod(selection.start.y, _ROWS_A_BLOCK) if selection.start else self._window[0][0]
        last = divmod(selection.end.y, _ROWS_A_BLOCK) if selection.end else self._window[-1][0]
        texts = []
        for block in range(first[0], min(last[0] + 1, len(self.blocks))):
            for number, line in enumerate(self._lines(block)):
                if first <= (block, number) <= last and (span := selection.get_span(_row((block, number)))):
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

    def _lines(self, block: int) -> list[Text]:
        return self.blocks[block].lines(self.look)

    def _moved(self, place: Place, count: int) -> Place:
        block, line = place[0], place[1] + count
        while line < 0 and block > 0:
            block -= 1
            line += len(self._lines(block))
        while block + 1 < len(self.blocks) and line >= len(self._lines(block)):
            line -= len(self._lines(block))
            block += 1
        return block, max(line, 0)

    def _lines_from(self, top: Place, count: int) -> list[tuple[Place, Text]]:
        found: list[tuple[Place, Text]] = []
        block, first = top
        while len(found) < count and block < len(self.blocks):
            lines = self._lines(block)[first : first + count - len(found)]
            found += [((block, number), line) for number, line in enumerate(lines, first)]
            block, first = block + 1, 0
        return found


def _row(place: Place) -> int:
    return place[0] * _ROWS_A_BLOCK + place[1]
