"""The parts of a conversation on screen. No text in them is read as Textual markup or as terminal escapes."""

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from textual.widgets import Markdown, Static

from localspec.tui.wording import printable


class UserMessage(Static):
    def __init__(self, text: str) -> None:
        super().__init__(printable(text), markup=False)


class Notice(Static):
    """A word from localspec, which the model never sees."""

    def __init__(self, text: str, *, error: bool = False) -> None:
        super().__init__(printable(text), markup=False, classes="error" if error else "")


class ModelMessage(Markdown):
    def __init__(self) -> None:
        parser = _chat_parser()
        super().__init__(parser_factory=lambda: parser, open_links=False)
        self._shown = 0

    async def extend_to(self, text: str) -> None:
        """Shows `text`, which must begin with all that was given before."""
        fresh, self._shown = text[self._shown :], len(text)
        if fresh:
            await self.append(printable(fresh))


def _chat_parser() -> MarkdownIt:
    # With HTML on, the widget would drop tags and all that they enclose.
    parser = MarkdownIt("gfm-like", {"html": False, "linkify": False})
    parser.core.ruler.push("adapt_to_chat", _adapt_to_chat)
    parser.core.ruler.push("split_lists", _split_lists)
    return parser


def _adapt_to_chat(state: StateCore) -> None:
    for block in state.tokens:
        if block.type in ("fence", "code_block") and not block.info:
            block.info = "text"  # guessing the language at every update costs more than all the rest
        for span in block.children or ():
            if span.type == "softbreak":
                span.type = "hardbreak"  # a model means its line breaks


def _split_lists(state: StateCore) -> None:
    """Makes each outer list item a list of its own: the widget rebuilds its whole last block at every update."""
    tokens: list[Token] = []
    outer_list = None
    for token in state.tokens:
        if token.level == 0 and token.type.endswith("_list_open"):
            outer_list = token
        elif token.level == 0 and token.type.endswith("_list_close"):
            outer_list = None
        elif outer_list and token.level == 1 and token.type == "list_item_open":
            tokens += [outer_list.copy(map=token.map), token]
        elif outer_list and token.level == 1:
            tokens += [token, outer_list.copy(type=outer_list.type.replace("_open", "_close"), nesting=-1, map=None)]
        else:
            tokens.append(token)
    state.tokens = tokens
