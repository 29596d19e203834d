"""Markdown as screen lines. Only the last blocks of a growing text are parsed again."""

import re
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node
from rich import box
from rich.table import Table
from rich.text import Text

from localspec.tui.code import code_lines
from localspec.tui.lines import BLANK, CONSOLE, indented, wrap
from localspec.tui.look import Palette
from localspec.tui.wording import printable

# With HTML or references on, parts of a reply would vanish.
_PARSER = MarkdownIt("gfm-like", {"html": False, "linkify": False}).disable("reference")
_OPEN_BLOCKS = 2  # an unfinished line may yet turn out to belong to the block before it
_FENCE = re.compile(r"(`{3,}|~{3,})([^`|\n]*)\n")  # with a bar, the line may be the head of a table
_SPAN_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline", "image": "underline"}


def code_blocks(text: str) -> list[str]:
    return [token.content for token in _PARSER.parse(text) if token.type in ("fence", "code_block")]


class MarkdownLines:
    def __init__(self, width: int, palette: Palette) -> None:
        self._width, self._palette = width, palette
        self._settled: list[Text] = []
        self._settled_length = 0
        self._source: list[str] = []  # the lines of the text that is being parsed
        self._open: dict[str, list[Text]] = {}

    def of(self, text: str) -> list[Text]:
        """`text` must begin with all that was given before."""
        rest = printable(text)[self._settled_length :]
        if (fence := _FENCE.match(rest)) and fence[1][:3] not in (code := rest[fence.end() :]):
            # A code block that is still open needs no parser, which is slow on a long one.
            return self._settled + code_lines(code, _language(fence[2]), self._width, self._palette)
        self._source = rest.split("\n")
        nodes = list(_blocks(Node(_PARSER.parse(rest)).children))
        known, self._open = self._open, {}
        lines: list[Text] = []
        ends_in_code = nodes and nodes[-1].type == "fence" and _start(nodes[-1]) + 1 < len(self._source)
        settled = len(nodes) - (1 if ends_in_code else _OPEN_BLOCKS)
        for number, node in enumerate(nodes):
            following = nodes[number + 1] if number + 1 < len(nodes) else None
            source = "\n".join(self._source[_start(node) if number else 0 : _start(following) if following else None])
            drawn = self._open[source] = known.get(source) or self._block(node, self._width)
            drawn = drawn + self._gap(following) if following else drawn
            if number < settled:
                self._settled += drawn
                self._settled_length += len(source) + 1
            else:
                lines += drawn
        return self._settled + lines

    def _gap(self, node: Node) -> list[Text]:
        return [] if self._source[_start(node) - 1].strip("> \t") else [BLANK]

    def _children(self, node: Node, width: int) -> list[Text]:
        lines: list[Text] = []
        for child in _blocks(node.children):
            lines += (self._gap(child) if lines else []) + self._block(child, width)
        return lines or [BLANK]

    def _block(self, node: Node, width: int) -> list[Text]:
        palette = self._palette
        match node.type:
            case "fence" | "code_block":
                return code_lines(node.content, _language(node.info), width, palette)
            case "list_item":
                marker = Text.assemble((f"{node.info}{node.markup} " if node.info else "• ", palette.accent))
                return indented(self._children(node, width - marker.cell_len), marker)
            case "blockquote":
                bar = Text.assemble(("│ ", palette.muted))
                return indented(self._children(node, width - 2), bar, bar)
            case "hr":
                return [Text("─" * width, palette.faint)]
            case "table":
                return self._table(node, width)
        return wrap(self._inline(node, f"bold {palette.accent}" if node.type == "heading" else ""), width)

    def _inline(self, node: Node, style: str = "") -> Text:
        text = Text(style=style)
        for child in node.children:
            if child.type in ("softbreak", "hardbreak"):
                text.append("\n")  # a model means its line breaks
            elif child.children or child.type in _SPAN_STYLES:
                text.append(inner := self._inline(child, _SPAN_STYLES.get(child.type, "")))
                if (address := child.attrs.get("href") or child.attrs.get("src")) and address != inner.plain:
                    text.append(f" ({printable(str(address))})", self._palette.muted)
            else:
                code = f"{self._palette.accent} on {self._palette.surface}" if child.type == "code_inline" else None
                text.append(printable(child.content), code)  # an entity may spell a control character
        return text

    def _table(self, node: Node, width: int) -> list[Text]:
        head, *rows = ([self._inline(cell) for cell in row.children] for part in node.children for row in part.children)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style=self._palette.muted)
        for title in head:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*row)
        lines = CONSOLE.render_lines(table, CONSOLE.options.update_width(max(width, 2)), pad=False)
        return [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]


def _blocks(nodes: Sequence[Node]) -> Iterator[Node]:
    """A list's items count one by one."""
    for node in nodes:
        yield from node.children if node.type.endswith("_list") else [node]


def _start(node: Node) -> int:
    assert node.map
    return node.map[0]


def _language(info: str) -> str:
    return [*info.split(), ""][0]
