"""Harmony, gpt-oss's format. A reply is a series of messages, each with a header that names its channel."""

import json
import re
from collections.abc import Mapping
from typing import Any

from localspec.text.formats.format import After, ReplyFormat
from localspec.text.formats.history import Message, with_exchanges
from localspec.text.grammar.lark import ANYTHING, Rules, either, literal, without
from localspec.text.thinking import Phase, Span, ThinkingSplitter, ThinkingTags
from localspec.text.tool_calls.parser import LONGEST_HEAD, CallParser
from localspec.text.tool_calls.scanning import NO, UNDECIDED, match

_CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_NEXT = f"{_END}<|start|>assistant"  # so each message starts as the first does, whose role the prompt has written
_ANALYSIS, _PREAMBLE, _FINAL = (f"{_CHANNEL}{name}{_MESSAGE}" for name in ("analysis", "commentary", "final"))
_THINKING = ThinkingTags(_ANALYSIS, _NEXT, opening=_ANALYSIS, closing=_NEXT)
_RECIPIENT = r"to=(?!assistant\b)(functions\.)?(?P<name>[^\s<]+)"


def _starts_header(text: str) -> int:
    return max(match(text, 0, start) for start in (_CHANNEL, _MESSAGE, "to="))


class HarmonySplitter(ThinkingSplitter):
    """Analysis is thinking, and any other channel is answer. The header of a call is left to the call's parser."""

    _times_closed = 0

    def closing(self) -> str:
        """A model that goes back to its analysis is sent to the final channel."""
        self._times_closed += 1
        return _NEXT.removeprefix(self.held if self.held.startswith(_END) else "") + _FINAL * (self._times_closed > 1)

    def may_turn(self, text: str) -> bool:
        return self.phase == Phase.GAP or super().may_turn(text)

    def finish(self, *, cut_off: bool) -> Span:
        in_header = self.phase in (Phase.UNDECIDED, Phase.GAP)
        if self.held.startswith(_END) or (cut_off and in_header):
            return Span(self._take(len(self.held)))
        return super().finish(cut_off=cut_off)

    @property
    def _tags_in_answer(self) -> tuple[str, ...]:
        return (_NEXT,)

    def _read_opening(self) -> Span:
        end = self.held.find(_MESSAGE, 0, LONGEST_HEAD) if (start := _starts_header(self.held)) >= 0 else -1
        if start != NO and end < 0 and len(self.held) < LONGEST_HEAD:
            return Span("")
        self.phase = Phase.ANSWER
        if end < 0 or re.search(_RECIPIENT, self.held[:end]):
            return Span("")
        if self.held[:end].rpartition(_CHANNEL)[2].startswith("analysis"):
            self._open()
        return Span(self._take(end + len(_MESSAGE)))

    _read_gap = _read_opening


class HarmonyCallParser(CallParser):
    """A call is a whole message, so it can only start where a part of the answer does."""

    head = re.compile(rf"(?s).*?{_RECIPIENT}.*{re.escape(_MESSAGE)}\s*")

    def _start(self) -> bool:
        if (end := _starts_header(self._text)) == UNDECIDED:
            return False
        self._state = self._content if end == NO else self._call_start
        return True


class Harmony(ReplyFormat):
    parser = HarmonyCallParser
    splitter = HarmonySplitter
    markup = ("<|start|>", _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    answer_open = _FINAL

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self.thinking, self.is_sure_to_think = _THINKING, True

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        variables = given | ({} if given.get("enable_thinking", True) else {"reasoning_effort": "low"})
        return variables | ({"tools": [*map(_with_text_defaults, given["tools"])]} if "tools" in given else {})

    def history(self, messages: list[Message]) -> list[Message]:
        """The template shows one call of a message, names a result after the last call, and takes one text with it."""
        shown = []
        for message, exchanges in with_exchanges(messages):
            thought = message.get("reasoning_content", "")
            if not exchanges:
                shown.append(message | {"thinking": thought} if thought else message)
            thought = "\n\n".join(filter(None, [thought, message["content"]]))
            for call, result in exchanges:
                shown.append({"role": "assistant", "content": "", "thinking": thought, "tool_calls": [call]})
                shown += [result] if result else []
                thought = ""
        return shown

    def has_closed_thinking(self, prompt_end: str) -> bool:
        return False

    def lead_to_answer(self, after: After) -> str:
        return "" if after == "answer" else literal(_FINAL)

    def lead_to_call(self, after: After) -> str:
        return literal(_NEXT) if after == "answer" else ""

    def text_to_call(self, rules: Rules, after: After) -> str:
        message = rules.rule(f"{ANYTHING} {literal(_NEXT)}", "[lazy]")
        return message if after == "answer" else f"({literal(_PREAMBLE)} {message})?"

    def text_without_call(self, rules: Rules, after: After) -> str:
        preamble = "" if after == "answer" else self.text_to_call(rules, after)
        return f"{preamble} {self.lead_to_answer(after)} {rules.terminal(without(ANYTHING, _END))}"

    def call_head(self, name: str) -> str:
        recipient, channel = f" to=functions.{name}", f"{_CHANNEL}commentary"
        kind = either([literal(each) for each in (f" {_CONSTRAIN}json", f"{_CONSTRAIN}json", " json")])
        return f"{either([literal(channel + recipient), literal(recipient + channel)])} {kind}? {literal(_MESSAGE)}"


def _with_text_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    """The template joins the default of an enum or a oneOf to a string, and fails if it is of another type."""
    function = tool["function"]
    if not isinstance(properties := function["parameters"].get("properties"), Mapping):
        return tool
    changed = {
        key: {**schema, "default": json.dumps(schema["default"])}
        for key, schema in properties.items()
        if isinstance(schema, Mapping)
        and (schema.get("enum") or schema.get("oneOf"))
        and not isinstance(schema.get("default", ""), str)
    }
    parameters = {**function["parameters"], "properties": {**properties, **changed}}
    return tool | {"function": function | {"parameters": parameters}}
