"""Reshapes what clients send into a conversation that the model's own template accepts.

Templates are strict in different ways, so each is probed with small conversations for what it can render.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from localspec.errors import LocalspecError
from localspec.text.formats.choice import format_of
from localspec.text.formats.history import PLACEHOLDER_QUESTION, RESULT_CLOSE, RESULT_OPEN, Message, result_as_text
from localspec.text.parts import CALL_CLOSE, CALL_OPEN, EFFORTS, THINK_CLOSE, THINK_OPEN, Tool
from localspec.text.templates.sandbox import TemplateRefusalError
from localspec.text.templates.template import ChatTemplate

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_TOOLS_GUIDE = """\
You can call these tools, each described in JSON:
{tools}

To call one, write its name and its arguments like this, and wait for the result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class ChatDialect:
    """What one template can do. Safe to share between threads."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.format = format_of(template.source)
        self.thinks = self.format.thinking is not None
        self._renders = cache(self._probe)

    @property
    def caps(self) -> dict[str, bool]:
        """llama-server's chat_template_caps, of what a client may send. That is more than the template itself takes."""
        source = self._template.source
        reshaped = ("tools", "tool_calls", "parallel_tool_calls", "object_arguments", "system_role")
        caps = dict.fromkeys((*reshaped, "string_content", "typed_content"), bool(source))
        caps |= {"preserve_reasoning": "reasoning_content" in source, "reasoning_effort": "reasoning_effort" in source}
        return {f"supports_{name}": value for name, value in caps.items()}

    def variables(self, tools: Sequence[Tool], effort: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """The template's variables. Templates test whether one is defined, so none is None."""
        if reserved := [name for name in _RESERVED_VARIABLES if name in given]:
            raise LocalspecError(f"The template variable {reserved[0]} is set by localspec. Remove it.")
        variables = {name: value for name, value in given.items() if value is not None}
        if not isinstance(variables.get("enable_thinking", True), bool):
            raise LocalspecError("The template variable enable_thinking must be true or false, without quotes.")
        effort = variables.pop("reasoning_effort", effort)
        if effort not in (None, "none", *EFFORTS):
            raise LocalspecError(f"The reasoning effort must be one of none, {', '.join(EFFORTS)}.")
        if effort is not None:
            variables.setdefault("enable_thinking", effort != "none")
        if effort in EFFORTS and self._efforts:
            wanted = EFFORTS.index(effort)  # of two levels that are as near, the higher
            variables["reasoning_effort"] = min(self._efforts[::-1], key=lambda e: abs(EFFORTS.index(e) - wanted))
        if tools and self.format.knows_tools:
            variables["tools"] = [{"type": "function", "function": _described(tool)} for tool in tools]
        return self.format.variables(variables)

    def messages(self, given: Sequence[Mapping[str, Any]], tools: Sequence[Tool]) -> list[Message]:
        messages = [self._normal(message) for message in given]
        opening = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
        instructions = [message["content"] for message in messages[:opening]]
        messages = messages[opening:]
        if not self.format.knows_tools:
            messages = [_with_tools_as_text(message) for message in messages]
            if tools:
                listed = "\n".join(json.dumps(_described(tool), ensure_ascii=False) for tool in tools)
                instructions.append(_TOOLS_GUIDE.format(tools=listed))
        has_late_system = any(message["role"] == "system" for message in messages)
        if has_late_system and not self._renders("user", "assistant", "system", "user"):
            messages = [message | {"role": "user"} if message["role"] == "system" else message for message in messages]
        messages = self.format.history(messages)
        if not any(map(_is_question, messages)) and not self._renders("system", "assistant"):
            messages.insert(0, {"role": "user", "content": PLACEHOLDER_QUESTION})
        if instructions:
            role = "system" if self._renders("system", "user") else "user"
            messages.insert(0, {"role": role, "content": "\n\n".join(filter(None, instructions))})
        return self._alternating(messages)

    def _normal(self, given: Mapping[str, Any]) -> Message:
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        content = message.setdefault("content", "")
        if self.thinks and message["role"] == "assistant" and content.startswith(THINK_OPEN) and THINK_CLOSE in content:
            thought, _, answer = content.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
            message = {"reasoning_content": thought.strip()} | message | {"content": answer.lstrip("\n")}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [
                {
                    "id": call.get("id") or "",
                    "type": "function",
                    "function": {"name": call["name"], "arguments": _as_object(call.get("arguments"))},
                }
                for call in calls
            ]
        return message

    def _alternating(self, messages: list[Message]) -> list[Message]:
        merged: list[Message] = []
        for role, same_role in groupby(messages, key=lambda message: message["role"]):
            run = list(same_role)
            if role == "user" and len(run) > 1 and not self._renders("user", "user"):
                run = [run[0] | {"content": "\n\n".join(message["content"] for message in run)}]
            merged += run
        return merged

    @cached_property
    def _efforts(self) -> list[str]:
        source = self._template.source
        if "reasoning_effort" not in source:
            return []
        if not self._renders("user", reasoning_effort="unheard of"):
            return [effort for effort in EFFORTS if self._renders("user", reasoning_effort=effort)]
        named = [effort for effort in EFFORTS if re.search(f"[\"']{effort}[\"']", source)]
        return named if len(named) > 1 else ["low", "medium", "high"]

    def _probe(self, *roles: str, **variables: object) -> bool:
        """Whether the template takes these roles in this order, and shows every message in its place."""
        messages = [{"role": role, "content": f"trial-{index}"} for index, role in enumerate(roles)]
        try:
            _, text = self._template.render(messages, **variables)
        except TemplateRefusalError:
            return False
        return re.findall(r"trial-\d", text) == [message["content"] for message in messages]


def _described(tool: Tool) -> dict[str, object]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _is_question(message: Message) -> bool:
    if message["role"] != "user":
        return False
    content = message["content"].strip()
    return not (content.startswith(RESULT_OPEN) and content.endswith(RESULT_CLOSE))


def _as_object(arguments: object) -> Mapping[str, object]:
    """Clients replay a call that was cut off, too. What can be read of it is kept."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):
            with suppress(ValueError):
                arguments = from_json(arguments.encode(errors="replace"), allow_partial="trailing-strings")
    return arguments if isinstance(arguments, Mapping) else {}


def _with_tools_as_text(message: Message) -> Message:
    """For a template that has no tool calls of its own."""
    if message["role"] == "tool":
        return result_as_text(message)
    calls = [
        f"{CALL_OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_CLOSE}"
        for call in message.pop("tool_calls", ())
    ]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
