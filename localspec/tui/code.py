"""Highlights code a few lines at a time, so that a growing block costs no more than its end."""

import functools

from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.styles import get_style_by_name
from pygments.token import Comment, Error, String, _TokenType
from pygments.util import ClassNotFound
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
    text, unfinished = Text(), False
    for kind, value in _lexer(language).get_tokens(code + "\n"):
        text.append(value, _style(kind, palette.code_style))
        unfinished = (kind in String or kind in Comment.Multiline) if value else unfinished
    text.right_crop(1)
    return [filled(line, width, f"on {palette.surface}", _MARGIN) for line in wrap(text, width - 2)], unfinished


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language or "text", stripnl=False)
    except ClassNotFound:
        return TextLexer(stripnl=False)


@functools.cache
def _style(kind: _TokenType, name: str) -> Style | None:
    style = get_style_by_name(name)
    while kind.parent and not style.styles_token(kind):
        kind = kind.parent
    colour = None if kind in Error else style.style_for_token(kind)["color"]  # half-written code is full of errors
    return Style(color=f"#{colour}") if colour else None
