"""Highlights code."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.styles import get_style_by_name
from pygments.token import Error, Token, _TokenType
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from localspec.tui.rendering.lines import filled, wrap
from localspec.tui.rendering.look import Palette

_LONGEST_COLOURED_LINE = 300  # some lexers take quadratic time
_MARGIN = Text(" ")


class Lexers:
    """Loading a lexer can take a tenth of a second, so a thread does it. Until then its code has no colours."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._lexers: dict[str, Future[Lexer]] = {}
        self.asked = self.loaded = 0

    def get(self, language: str) -> Lexer | None:
        if language not in self._lexers:
            self.asked += 1
            self._lexers[language] = self._thread.submit(get_lexer_by_name, language, stripnl=False)
            self._lexers[language].add_done_callback(self._count)
        lexer = self._lexers[language]
        return lexer.result() if lexer.done() and not lexer.exception() else None

    def _count(self, _: object) -> None:
        self.loaded += 1


LEXERS = Lexers()


def code_lines(code: str, info: str, width: int, palette: Palette, *, continued: bool = False) -> list[Text]:
    """`info` is what follows the fence. In a continued block, it and the first line are only for the lexer."""
    lines: list[list[tuple[str, Style]]] = [[]]  # runs of one style: the fewer, the quicker they are drawn
    for kind, value in _tokens(code.expandtabs(4), info.split()[0].lower() if info else ""):
        style = _style(kind, palette.code_style)
        for number, text in enumerate(value.split("\n")):
            lines += [[]] if number else []
            runs = lines[-1]
            if runs and (runs[-1][1] is style or not text.strip()):
                runs[-1] = (runs[-1][0] + text, runs[-1][1])
            else:
                runs.append((text, style))
    label = [[(info.expandtabs(4), Style.parse(f"italic {palette.muted}"))]] if info else []
    shown = (lines[1:-1] if continued else label + lines[:-1]) or [[]]
    return [line for runs in shown for line in _boxed(tuple(runs), width, f"on {palette.surface}")]


def _tokens(code: str, language: str) -> list[tuple[_TokenType, str]]:
    lexer = LEXERS.get(language) if language else None
    if lexer and max(map(len, code.split("\n"))) <= _LONGEST_COLOURED_LINE:
        tokens = list(lexer.get_tokens(code))
        if "".join(value for _, value in tokens) == code:  # a few lexers rewrite their input
            return tokens
    return [(Token.Text, code)]


@functools.lru_cache(maxsize=256)
def _boxed(runs: tuple[tuple[str, Style], ...], width: int, background: str) -> list[Text]:
    spare = width - 1 - cell_len("".join(text for text, _ in runs))
    if spare > 0:
        return [Text.assemble(" ", *runs, " " * spare, style=background)]
    return [filled(line, width, background, _MARGIN) for line in wrap(Text.assemble(*runs), width - 2)]


@functools.cache
def _style(kind: _TokenType, name: str) -> Style:
    style = get_style_by_name(name)
    while kind.parent and not style.styles_token(kind):
        kind = kind.parent
    is_error = kind[: len(Error)] == Error  # half-written code is full of them
    colour = None if is_error else style.style_for_token(kind)["color"]
    return Style.parse(f"#{colour}") if colour else Style.null()
