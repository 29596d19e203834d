"""The interface between the engine and a way of writing thinking and tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from localspec.text.formats.history import Message
from localspec.text.grammar.lark import ANYTHING, Rules, either, literal, without
from localspec.text.grammar.notation import JSON, Notation
from localspec.text.thinking import THINK_TAGS, Phase, ThinkingSplitter, ThinkingTags
from localspec.text.tool_calls.parser import CallParser

After = Literal["prompt", "thinking", "answer"]  # what comes just before a grammar; an answer is one that was begun

_LINE_BREAKS = r"(/\n/ /\n/?)?"  # a lexeme each, as a GBNF grammar may start with one too


class ReplyFormat(ABC):
    """A format shapes the template's input, reads a reply, and gives the pieces of a reply's grammar in Lark."""

    parser: ClassVar[type[CallParser]]
    splitter: ClassVar[type[ThinkingSplitter]] = ThinkingSplitter
    notation: ClassVar[Notation] = JSON  # of a call's arguments
    markup: ClassVar[tuple[str, ...]] = ()  # control tokens that its readers need, beside the thinking's and the call's
    answer_open: ClassVar[str] = ""  # a header that every answer has
    calls_start: ClassVar[str] = ""  # after the first opening tag
    call_separator: ClassVar[str | None] = None  # up to the next call's head. None: a reply has one call
    calls_end: ClassVar[str] = ""

    def __init__(self, template: str) -> None:
        self.thinking: ThinkingTags | None = THINK_TAGS if THINK_TAGS.are_in(template) else None
        self.is_sure_to_think = "enable_thinking" in template  # unless told not to. Some templates only name the tags
        self.knows_tools = True  # else the template is given them as text

    @property
    def tags(self) -> set[str]:
        """The control tokens that a reply's text keeps."""
        thinking = self.thinking or THINK_TAGS
        return {thinking.open, thinking.close, *self.parser.tags, self.parser.closing, *self.markup} - {""}

    def history(self, messages: list[Message]) -> list[Message]:
        """The messages after the leading instructions, as the template wants them."""
        return messages

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """Likewise its variables. Of those returned, `enable_thinking` is true unless it is given as false."""
        return given

    def has_closed_thinking(self, prompt_end: str) -> bool:
        return self.thinking is not None and prompt_end.endswith(self.thinking.close)

    def new_splitter(self, phase: Phase, new_call_parser: Callable[[], CallParser] | None) -> ThinkingSplitter:
        return self.splitter(phase, new_call_parser, self.thinking or THINK_TAGS)

    def lead_to_answer(self, after: After) -> str:
        return "" if after == "prompt" else _LINE_BREAKS

    def lead_to_call(self, after: After) -> str:
        """Up to the first call's head, with no text before it."""
        return f"{self.lead_to_answer(after)} {literal(self.parser.tags[0])}"

    def text_to_call(self, rules: Rules, after: After) -> str:
        """Likewise, with any text."""
        return rules.rule(f"{ANYTHING} {either([*map(literal, self.parser.tags)])}", "[lazy]")

    def text_without_call(self, rules: Rules, after: After) -> str:
        return rules.terminal(without(ANYTHING, *self.parser.tags))

    @abstractmethod
    def call_head(self, name: str) -> str:
        """A terminal: from the call's opening tag up to its body."""

    def untagged_head(self, name: str) -> str | None:
        """The same for a call that lacks its opening tag, if its start tells it from an answer."""
        return None

    def call_body(self, arguments: str) -> str:
        """The rest of a call, around the rule of its arguments."""
        return arguments
