"""Mistral since Small 3.2: [THINK]…[/THINK], and [TOOL_CALLS]name[ARGS]{…}."""

import hashlib
import re
from typing import Any

from localspec.text.formats.format import ReplyFormat
from localspec.text.formats.history import PLACEHOLDER_QUESTION, Message, with_exchanges
from localspec.text.grammar.lark import literal
from localspec.text.thinking import ThinkingTags
from localspec.text.tool_calls.parser import CallParser

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_THINKING = ThinkingTags("[THINK]", "[/THINK]", opening="[THINK]", closing="[/THINK]")
_ID = "[a-zA-Z0-9]{9}"
_PLACEHOLDER_ANSWER = "Understood."


class MistralCallParser(CallParser):
    tags = (_CALLS,)
    head = re.compile(r"\s*(?P<name>[^\s\[]\S*?)\s*(\[CALL_ID\]\s*[\w-]*\s*)?(\[ARGS\]\s*)?")


class Mistral(ReplyFormat):
    parser = MistralCallParser
    markup = (_CALL_ID, _ARGS)
    call_separator = _CALLS

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self.thinking = _THINKING if _THINKING.are_in(template) else self.thinking
        self._writes_ids = _CALL_ID in template
        self._has_efforts = "reasoning_effort" in template
        # A reasoning model's default instructions show it the tags around a sample thought.
        self.is_sure_to_think = self._has_efforts or bool(re.search(r"\[THINK\]\w", template))
        self._must_alternate = "must alternate" in template
        self._needs_thinking_blocks = self.thinking is not None and "reasoning_content" not in template

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """A template with efforts knows none, its default, and high."""
        if not self._has_efforts:
            return given
        thinks = given.get("enable_thinking", False)
        return given | {"enable_thinking": thinks, "reasoning_effort": "high" if thinks else "none"}

    def history(self, messages: list[Message]) -> list[Message]:
        """Templates count only questions and answers as turns, and refuse an empty answer."""
        shown: list[Message] = []
        is_asked = False
        for message, exchanges in with_exchanges(messages):
            if message["role"] == "assistant":
                if not (exchanges or message["content"]):
                    continue
                if not shown or (self._must_alternate and not (is_asked or exchanges)):
                    shown.append({"role": "user", "content": PLACEHOLDER_QUESTION})
                    is_asked = True
                is_asked &= bool(exchanges)
                message = self._with_thinking(message)
            elif message["role"] == "user":
                if self._must_alternate and is_asked and shown[-1]["role"] != "user":
                    shown.append({"role": "assistant", "content": _PLACEHOLDER_ANSWER})
                is_asked = True
            calls = [call | {"id": _short_id(call["id"] or str(at))} for at, (call, _) in enumerate(exchanges)]
            shown.append(message | {"tool_calls": calls} if calls else message)
            results = zip(calls, (each.result for each in exchanges), strict=True)
            shown += (result | {"tool_call_id": call["id"]} for call, result in results if result)
        return shown

    def call_head(self, name: str) -> str:
        call_id = f"({literal(_CALL_ID)} /{_ID}/)?" if self._writes_ids else ""
        return f"{literal(name)} {call_id} {literal(_ARGS)}"

    def _with_thinking(self, message: Message) -> Message:
        if not (self._needs_thinking_blocks and (thought := message.get("reasoning_content"))):
            return message
        blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
        return message | {"content": blocks}


def _short_id(given: str) -> str:
    """Templates demand nine letters or digits. An id always gives the same ones, so the prefix cache keeps hitting."""
    return given if re.fullmatch(_ID, given) else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
