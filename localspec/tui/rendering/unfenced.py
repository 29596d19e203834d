"""Finds code outside a fence, whose indentation, comments and asterisks Markdown would take for its own.

A wrong guess costs only styling: what is taken for code is shown as it was written.
"""

import re
from collections.abc import Sequence

from markdown_it.tree import SyntaxTreeNode as Node

_CODE_LINE = re.compile(
    r"""
    (?:\ {2}|\ ?\t)                                            # indented
    | (?!.*`) (?:
        (?:def|class|import|function|const|return)\ | from\ \S+\ import\ | \#(?:include|define|!) | /[/*]
        | (?:if|elif|else|for|while|with|try|except)\b.*:$
        | [\w.\[\]]+\ [-+*/]?=\ | [\w.]+\(.*\)$                # an assignment, or a call
        | .*(?:\);|[{}])$
    )""",
    re.VERBOSE,
)


def prose_lines(lines: Sequence[str]) -> int:
    """How many lines of a paragraph come before any code."""
    return next((number for number, line in enumerate(lines) if _CODE_LINE.match(line)), len(lines))


def code_among(nodes: Sequence[Node], source: Sequence[str]) -> list[bool]:
    """Which of these top-level blocks are code from their first line on."""
    starts = [node.map[0] if node.map else 0 for node in nodes]
    found, in_code = [], False
    for node, start in zip(nodes, starts, strict=True):
        is_indented = source[start][:1].isspace()
        if node.type == "paragraph":
            lines = node.children[0].content.split("\n")
            found.append(is_indented or not prose_lines(lines))
            in_code = is_indented or prose_lines(lines) < len(lines)
        else:
            goes_on = in_code and node.type != "fence" and (is_indented or _is_comment(node, source[start - 1]))
            in_code = goes_on or node.type == "code_block" or (node.type == "heading" and is_indented)
            found.append(in_code)
    for index in reversed(range(1, len(nodes))):
        found[index - 1] |= found[index] and _is_comment(nodes[index - 1], source[starts[index] - 1])
    return found


def _is_comment(node: Node, line_between: str) -> bool:
    """Of a block that is next to code."""
    return node.markup == "#" and bool(line_between.strip())
