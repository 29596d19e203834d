"""Markdown as screen lines. A block whose drawing would hide any of its text is shown as it was written."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode as Node
from rich.cells import cell_len
from rich.text import Text

from localspec.tui.rendering.code import code_lines
from localspec.tui.rendering.lines import BLANK, indented, wrap
from localspec.tui.rendering.look import Palette
from localspec.tui.rendering.pieces import Piece, cells, count_marks, within
from localspec.tui.rendering.tables import table_lines
from localspec.tui.rendering.unfenced import code_among, prose_lines
from localspec.tui.wording import printable


class _Parser(MarkdownIt):
    """URLs are only shown, so they stay as they were written."""

    def __init__(self, depth: int) -> None:
        super().__init__("gfm-like", {"html": False, "linkify": False, "maxNesting": depth})
        self.disable("reference")

    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


_BLOCKS, _SPANS = _Parser(64).disable("inline"), _Parser(6)  # each level of brackets costs a pass
_SPAN_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}
_NARROWEST = 12  # columns beside the indentation
_MOST_MARKS = 500  # the parser is slow on more, and they are hardly meant as Markdown
_SYNTAX = set("*_~`>|-+=[]()<!\\:\"'")
# An entity is drawn as its character, and a link whose text is its URL is drawn once.
_RESPELLED = re.compile(r"&#?\w+;|\[([^\[\]]+)\](?=\(\1\))")


class _UnfitError(Exception):
    pass


def code_blocks(text: str) -> list[str]:
    return [token.content for token in _BLOCKS.parse(text) if token.type in ("fence", "code_block")]


def piece_lines(text: str, piece: Piece, width: int, palette: Palette) -> list[Text]:
    """`text` is that of the piece alone."""
    source = printable(text).removesuffix("\n").split("\n")
    margin = _margin(piece.margin, palette)
    gap = [] if piece.gap is None else [_margin(piece.gap, palette)]
    if count_marks(text) > _MOST_MARKS or width - len(margin) < _NARROWEST:
        return gap + _as_written(source, width)
    inner = "".join(f"{line[len(piece.margin) :] if within(line, piece.margin) else line}\n" for line in source)
    lead = printable(piece.inside.lead) if piece.inside else ""
    lines = _Renderer(inner, lead, palette).lines(width - len(margin))
    return gap + (indented(lines, margin, margin) if margin else lines)


class _Renderer:
    def __init__(self, text: str, lead: str, palette: Palette) -> None:
        """`lead` opens the table or the code block that `text` continues, and is not drawn."""
        self._text, self._lead_lines, self._palette = lead + text, lead.count("\n"), palette
        self._source = self._text.removesuffix("\n").split("\n")

    def lines(self, width: int) -> list[Text]:
        try:
            nodes = list(_blocks(Node(_BLOCKS.parse(self._text)).children))
        except IndexError:  # the parser reads past the end of some texts
            nodes = []
        if not nodes:
            return _as_written(self._source[self._lead_lines :], width)
        # Each line belongs to a block, whatever the parser made of it.
        starts = [0, *map(_start, nodes[1:])]
        lines: list[Text] = []
        for node, start, end, is_code in zip(
            nodes, starts, [*starts[1:], None], code_among(nodes, self._source), strict=True
        ):
            source = self._source[max(start, self._lead_lines) : end]
            try:
                drawn = [] if is_code else self._block(node, width)
            except _UnfitError:
                drawn = []
            if not (drawn and _shows_all(drawn, source, width)):
                drawn = _as_written(source, width)
            lines += (self._gap(node) if lines else []) + drawn
        return lines

    def _gap(self, node: Node) -> list[Text]:
        return [] if self._source[_start(node) - 1].strip("> \t") else [BLANK]

    def _children(self, node: Node, width: int) -> list[Text]:
        if width < _NARROWEST:
            raise _UnfitError
        lines: list[Text] = []
        for child in _blocks(node.children):
            lines += (self._gap(child) if lines else []) + self._block(child, width)
        return lines or [BLANK]

    def _block(self, node: Node, width: int) -> list[Text]:
        palette, continued = self._palette, _start(node) < self._lead_lines
        match node.type:
            case "fence" | "code_block":
                return code_lines(node.content, node.info.strip(), width, palette, continued=continued)
            case "list_item":
                marker = Text.assemble((f"{node.info}{node.markup} " if node.info else "• ", palette.accent))
                return indented(self._children(node, width - marker.cell_len), marker)
            case "blockquote":
                bar = Text.assemble(("│ ", palette.muted))
                return indented(self._children(node, width - 2), bar, bar)
            case "hr":
                return [Text("─" * width, palette.faint)]
            case "table":
                return self._table(node, width, continued=continued)
        content = node.children[0].content
        if node.type == "heading":  # its marks stay, as it may be a comment in code
            marks = f"{node.markup} " * node.markup.startswith("#")
            return wrap(_spans(marks + content, f"bold {palette.accent}", palette), width)
        lines = content.split("\n")
        prose, code = "\n".join(lines[: (count := prose_lines(lines))]), lines[count:]
        return (wrap(_spans(prose, "", palette), width) if prose else []) + (_as_written(code, width) if code else [])

    def _table(self, node: Node, width: int, *, continued: bool) -> list[Text]:
        head, *body = (row for part in node.children for row in part.children)
        if any(any(cells(self._source[_start(row)])[len(head.children) :]) for row in body):
            raise _UnfitError  # the parser drops the cells that have no heading
        rows = [
            [_spans(cell.children[0].content, "bold" if row is head else "", self._palette) for cell in row.children]
            for row in (head, *body)
        ]
        if (lines := table_lines(rows, width, self._palette, continued=continued)) is None:
            raise _UnfitError
        return lines


def _margin(source: str, palette: Palette) -> Text:
    return Text.assemble((source.expandtabs(4).replace(">", "│"), palette.muted))


def _shows_all(lines: list[Text], source: list[str], width: int) -> bool:
    """Whether the lines fit, and hold the source's characters as often as it does, Markdown's own aside."""
    plain = [line.plain for line in lines]
    missing = Counter(_RESPELLED.sub("", "\n".join(source))) - Counter("".join(plain))
    return max(map(cell_len, plain)) <= width and all(each in _SYNTAX or each.isspace() for each in missing)


def _as_written(source: list[str], width: int) -> list[Text]:
    """Indentation takes half the width at most."""
    lines = []
    for line in "\n".join(source).strip("\n").expandtabs(4).split("\n"):
        text = line.lstrip(" ")
        margin = Text(" " * min(len(line) - len(text), width // 2))
        lines += indented(wrap(Text(text), width - len(margin)), margin)
    return lines


@functools.lru_cache(maxsize=512)
def _spans(source: str, style: str, palette: Palette) -> Text:
    if not count_marks(source) and "\n" not in source:
        return Text(source, style)
    text = Text(style=style)
    opened: list[tuple[Token, int]] = []
    for token in _SPANS.parseInline(source)[0].children or ():
        if token.nesting > 0:
            opened.append((token, len(text)))
        elif token.nesting < 0:
            opening, start = opened.pop()
            text.stylize(_SPAN_STYLES[opening.tag], start)
            text.append(_target(opening, text.plain[start:]) if opening.attrs else "", palette.muted)
        elif token.type == "image":
            text.append(printable(token.content), "underline").append(_target(token, token.content), palette.muted)
        elif token.type in ("softbreak", "hardbreak"):
            text.append("\n")  # a model's line breaks are deliberate
        else:
            code = f"{palette.accent} on {palette.surface}" if token.type == "code_inline" else None
            text.append(printable(token.content), code)  # an entity may spell a control character
    return text


def _target(link: Token, shown: str) -> str:
    address, title = str(link.attrs.get("href") or link.attrs.get("src") or ""), link.attrs.get("title")
    details = [address] * (address not in ("", shown, f"mailto:{shown}")) + [f'"{title}"'] * bool(title)
    return printable(f" ({' '.join(details)})") if details else ""


def _blocks(nodes: Sequence[Node]) -> Iterator[Node]:
    """A list's items count one by one."""
    for node in nodes:
        yield from node.children if node.type.endswith("_list") else [node]


def _start(node: Node) -> int:
    assert node.map
    return node.map[0]
