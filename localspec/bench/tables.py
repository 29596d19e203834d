"""Plain text that every benchmark prints."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

_WIDTH = 80


def method_section(method: Sequence[str]) -> list[str]:
    return ["Method", *(textwrap.fill(f"- {line}", _WIDTH, subsequent_indent="  ") for line in method)]


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """Text goes left and numbers go right. Unlike a table fitted to the terminal, this never cuts a figure."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        padded = (row[index] + gap if index < text_columns else gap + row[index] for index, gap in enumerate(gaps))
        lines.append("  ".join(padded).rstrip())
    return lines
