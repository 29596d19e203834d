"""Screen lines. Once made they are never changed, so they can be shared and cached."""

import io
from collections.abc import Iterable

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

CONSOLE = Console(file=io.StringIO(), width=10_000, markup=False, emoji=False, highlight=False)
BLANK = Text()


def wrap(text: Text, width: int) -> list[Text]:
    if "\n" in text.plain:
        return [part for line in text.split(allow_blank=True) for part in wrap(line, width)]
    if "\t" not in text.plain and text.cell_len <= width:
        return [text]
    return list(text.wrap(CONSOLE, max(width, 2), tab_size=4))


def filled(line: Text, width: int, style: str, left: Text = BLANK) -> Text:
    """The line on a background that reaches the right edge."""
    return Text.assemble(left, line, " " * (width - left.cell_len - line.cell_len), style=style)


def indented(lines: Iterable[Text], first: Text, rest: Text | None = None) -> list[Text]:
    rest = Text(" " * first.cell_len) if rest is None else rest
    return [Text.assemble(rest if number else first, line) for number, line in enumerate(lines)]


def as_strip(line: Text, width: int, base: Style) -> Strip:
    # Rich leaves out the style of a text that has no spans.
    segments = line.render(CONSOLE) if line.spans else [Segment(line.plain, CONSOLE.get_style(line.style))]
    return Strip(Segment.apply_style(segments, base)).crop_extend(0, width, base)
