"""Highlights code a few lines at a time, so that a growing block costs no more than its end."""

import functools

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.styles import get_style_by_name
from pygments.token import Comment, Error, String, _TokenType
from pygments.util import ClassNotFound
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from localspec.tui.lines import filled, wrap
from localspec.tui.look import Palette

_STEP = 12
_LONGEST_PIECE = 20 * _STEP
_MARGIN = Text(" ")


def code_lines(code: str, language: str, width: int, palette: Palette) -> list[Text]:
    source = code.removesuffix("\n").expandtabs(4).split("\n")
    lines: list[Text] = []
    start = end = 0
    while start < len(source):
        end += _STEP
        piece, unfinished = _piece("\n".join(source[start:end]), language.lower(), width, palette)
        if not unfinished or end >= len(source) or end - start >= _LONGEST_PIECE:
            lines += piece
            start = end
    return lines


@functools.lru_cache(maxsize=512)
def _piece(code: str, language: str, width: int, palette: Palette) -> tuple[list[Text], bool]:
    """The lines, and whether they end inside a string or a comment."""
    lines: list[list[tuple[str, Style]]] = [[]]  # runs of one style: the fewer, the quicker they are drawn
    unfinished = False
    for kind, value in _lexer(language).get_tokens(code + "\n"):
        style = _style(kind, palette.code_style)
        for number, text in enumerate(value.split("\n")):
            lines += [[]] if number else []
            runs = lines[-1]
            if runs and (runs[-1][1] == style or not text.strip()):
                runs[-1] = (runs[-1][0] + text, runs[-1][1])
            else:
                runs.append((text, style))
        if value:
            unfinished = _is_a(kind, String) or _is_a(kind, Comment.Multiline)
    return [line for runs in lines[:-1] for line in _boxed(runs, width, f"on {palette.surface}")], unfinished


def _boxed(runs: list[tuple[str, Style]], width: int, background: str) -> list[Text]:
    spare = width - 1 - cell_len("".join(text for text, _ in runs))
    if spare > 0:
        return [Text.assemble(" ", *runs, " " * spare, style=background)]
    return [filled(line, width, background, _MARGIN) for line in wrap(Text.assemble(*runs), width - 2)]


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language or "text", stripnl=False)
    except ClassNotFound:
        return _lexer("text")


@functools.cache
def _style(kind: _TokenType, name: str) -> Style:
    style = get_style_by_name(name)
    while kind.parent and not style.styles_token(kind):
        kind = kind.parent
    colour = None if _is_a(kind, Error) else style.style_for_token(kind)["color"]  # half-written code is full of errors
    return Style(color=f"#{colour}") if colour else Style.null()


def _is_a(kind: _TokenType, family: _TokenType) -> bool:
    return kind[: len(family)] == family
