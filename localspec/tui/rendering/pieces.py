"""Cuts text into pieces that are each drawn alone, in a few milliseconds. So a frame costs only what is in view.

Cutting runs no parser, so that it is quick on a long reply. Where it misjudges Markdown, only the styling suffers.
A cut depends on nothing beyond the line after it, so as a text grows only its last two pieces change.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LONGEST_LINE = 2000  # characters; a longer one is cut too
_PLAIN_LINES = re.compile(r"(?:.*\n){1,32}")
_MARKS = b"*_~`[]<>|&\\"
# Rendering cost, in units of one character of prose.
_LINE_WEIGHT, _MARK_WEIGHT, _FULL_WEIGHT = 50, 8, 3200
_WIDEST_CELL = 300

_OPENING_FENCE = re.compile(r"((?:[ \t>]|[-+*] |\d{1,9}[.)] )*)(`{3,}(?!.*`)|~{3,})[ \t]*(\S{0,40})")
_TABLE_RULE = re.compile(r"([ \t>]*)(?=[|:-])(?=.*\|)(?=.*-)[-|: \t]+\s*\Z")
_CELL_END = re.compile(r"(?<!\\)\|")
_QUOTES = re.compile(r"\"\"\"|'''|^\s*/\*|\*/")


class Fence(NamedTuple):
    margin: str
    marker: str
    language: str
    quote: str = ""  # what opened the string or comment that is under way

    @property
    def lead(self) -> str:
        return f"{self.marker} {self.language}\n{self.quote}\n"

    def ends_with(self, line: str) -> bool:
        if self.marker not in line:
            return False
        line = line.removeprefix(self.margin).expandtabs(4)
        return not line.startswith("    ") and not line.strip().strip(self.marker[0])

    def after(self, line: str) -> "Fence":
        if not ('"""' in line or "'''" in line or "*" in line):
            return self
        quote = self.quote
        for mark in map(str.lstrip, _QUOTES.findall(line)):
            if not quote and mark != "*/":
                quote = mark
            elif mark == quote.replace("/*", "*/"):
                quote = ""
        return self if quote == self.quote else self._replace(quote=quote)


class Table(NamedTuple):
    margin: str
    widest: tuple[str, ...]  # of each column's cells so far, so that the columns of later pieces line up

    @property
    def lead(self) -> str:
        return f"| {' | '.join(self.widest)} |\n{'|-' * len(self.widest)}|\n"

    def after(self, line: str) -> "Table":
        widest = list(self.widest)
        for column, cell in enumerate(cells(line)[: len(widest)]):
            if len(cell) > len(widest[column]):
                widest[column] = cell[:_WIDEST_CELL]
        return Table(self.margin, tuple(widest))


class Piece(NamedTuple):
    start: int = 0
    end: int = 0
    margin: str = ""  # the indentation and quote marks of the blocks that it lies in
    inside: Fence | Table | None = None  # the block that it continues
    gap: str | None = None  # the quote marks of the blank line before it, if there is one


def plain_pieces(text: str, first: Piece) -> Iterator[Piece]:
    """From where `first` starts."""
    start = first.start
    while start < len(text):
        lines = _PLAIN_LINES.match(text, start, start + _LONGEST_LINE)
        end = lines.end() if lines else _line_end(text, start)
        yield Piece(start, end)
        start = end


def markdown_pieces(text: str, first: Piece) -> Iterator[Piece]:
    """From where `first` starts. A piece is a block at the top level, or a part of a large one."""
    piece, at, inside, weight, previous = first, first.start, first.inside, 0, ""
    while at < len(text):
        line = text[at : _line_end(text, at)]
        whole = at == 0 or text[at - 1] == "\n"  # else it is the rest of a long line
        if inside and whole and not (within(line, inside.margin) and (isinstance(inside, Fence) or "|" in line)):
            inside = None
        closes = isinstance(inside, Fence) and whole and inside.ends_with(line)
        rule = _TABLE_RULE.match(line) if whole and not inside and "|" in line else None
        added = len(line) + _LINE_WEIGHT + _MARK_WEIGHT * count_marks(line)
        if at > piece.start:
            gap = None if inside or previous.strip("> \t\r\n") else previous.rstrip()
            belongs_above = closes or rule or line.isspace()
            if (
                not (whole and (piece.start == 0 or text[piece.start - 1] == "\n") and within(line, piece.margin))
                or (gap == "" and not line[0].isspace())
                or weight + added > _FULL_WEIGHT * (2 if belongs_above else 1)
            ):
                yield piece._replace(end=at)
                if whole:
                    margin = inside.margin if inside else line.removesuffix(line.lstrip(" \t>"))
                    piece = Piece(at, at, margin, inside, gap)
                else:
                    inside = inside if isinstance(inside, Fence) else None
                    piece = Piece(at, at, inside=inside)
                weight, previous = 0, ""
        if closes:
            inside = None
        elif inside:
            inside = inside.after(line) if whole else inside
        elif whole and (fence := _OPENING_FENCE.match(line)):
            inside = Fence(re.sub(r"[^\t>]", " ", fence[1]), fence[2], fence[3])
        elif rule and "|" in previous and len(cells(previous)) == len(cells(line)):
            inside = Table(rule[1], tuple(cells(previous)))
        at, weight, previous = at + len(line), weight + added, line
    if at > piece.start:
        yield piece._replace(end=at)


def count_marks(text: str) -> int:
    """Counts the characters that may start inline Markdown, which cost the parser time."""
    data = text.encode(errors="ignore")
    return len(data) - len(data.translate(None, _MARKS))


def within(line: str, margin: str) -> bool:
    return line.startswith(margin) or margin.startswith(line.rstrip())


def cells(row: str) -> list[str]:
    inner = row.lstrip(" \t>").rstrip().removeprefix("|").removesuffix("|")
    return [cell.strip() for cell in _CELL_END.split(inner)]


def _line_end(text: str, start: int) -> int:
    limit = start + _LONGEST_LINE
    if end := text.find("\n", start, limit) + 1:
        return end
    return len(text) if len(text) < limit else text.rfind(" ", limit - 100, limit) + 1 or limit
