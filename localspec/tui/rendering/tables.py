"""Lays out a table. Rich's own takes a millisecond a row, and drops the columns that it has no room for."""

import re
from bisect import bisect_right
from itertools import zip_longest

from rich.text import Text

from localspec.tui.rendering.lines import BLANK, wrap
from localspec.tui.rendering.look import Palette

_GAP = 3
_WORD = re.compile(r"[^\s\u2e80-\U0010ffff]{1,24}")  # a longer one may be folded, and so may East Asian text


def table_lines(rows: list[list[Text]], width: int, palette: Palette, *, continued: bool) -> list[Text] | None:
    """None if the columns cannot hold their words. In a continued table, the head only sets the widths."""
    if not (widths := _widths(list(zip(*rows, strict=True)), width - _GAP * (len(rows[0]) - 1))):
        return None
    rule = Text("─" * (sum(widths) + _GAP * (len(widths) - 1)), palette.muted)
    lines = [] if continued else [*_row(rows[0], widths), rule]
    return lines + [line for row in rows[1:] for line in _row(row, widths)]


def _widths(columns: list[tuple[Text, ...]], room: int) -> list[int] | None:
    wanted = [max(2, *(cell.cell_len for cell in column)) for column in columns]
    if sum(wanted) <= room:
        return wanted
    least = [max([2, *(len(word) for cell in column for word in _WORD.findall(cell.plain))]) for column in columns]

    def capped(cap: int) -> list[int]:
        return [max(low, min(high, cap)) for low, high in zip(least, wanted, strict=True)]

    fitting = bisect_right(range(room + 1), room, key=lambda cap: sum(capped(cap)))
    return capped(fitting - 1) if fitting else None


def _row(row: list[Text], widths: list[int]) -> list[Text]:
    lines = []
    for parts in zip_longest(*map(wrap, row, widths), fillvalue=BLANK):
        line, padding = Text(), 0
        for part, width in zip(parts, widths, strict=True):
            line.append(" " * padding).append_text(part)
            padding = width - part.cell_len + _GAP
        lines.append(line)
    return lines
