"""Tools that the client runs but that come without a schema. The model is offered each as a function."""

import json
from typing import NamedTuple

from localspec.engine.requests import Tool
from localspec.server.protocols.content import Json

_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_STRINGS = {"type": "array", "items": _STRING}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}


class BuiltIn(NamedTuple):
    """One of the Responses API's. A call of it is an item of type NAME_call, with the arguments in `field`."""

    description: str
    schema: Json
    field: str
    constants: Json


RESPONSES_TOOLS = {
    "local_shell": BuiltIn(
        "Runs a program on the user's machine. The command is a list of the program and its arguments.",
        _object("command", command=_STRINGS, working_directory=_STRING, timeout_ms=_INTEGER),
        "action",
        {"type": "exec", "env": {}},
    ),
    "shell": BuiltIn(
        "Runs shell commands on the user's machine, one after another.",
        _object("commands", commands=_STRINGS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
        "action",
        {},
    ),
    "apply_patch": BuiltIn(
        "Creates, updates or deletes a file. The diff's lines begin with +, - or a space, and @@ begins each hunk.",
        _object(
            "type", "path", type={"enum": ["create_file", "update_file", "delete_file"]}, path=_STRING, diff=_STRING
        ),
        "operation",
        {},
    ),
}

# By the start of Anthropic's type, which ends in a date.
MESSAGES_TOOLS = {
    "bash_": ("Runs a command in a shell that stays open.", _object(command=_STRING, restart={"type": "boolean"})),
    "text_editor_": (
        "Views, creates or edits a file. str_replace needs an old_str that occurs exactly once.",
        _object(
            "command",
            "path",
            command={"enum": ["view", "create", "str_replace", "insert"]},
            **dict.fromkeys(["path", "file_text", "old_str", "new_str", "insert_text"], _STRING),
            insert_line=_INTEGER,
            view_range={"type": "array", "items": _INTEGER},
        ),
    ),
}


def custom_tool(name: str, description: str | None, form: Json | None) -> Tool:
    """OpenAI's tool whose input is free text. A grammar for that text is shown to the model, and not enforced."""
    grammar = inner if isinstance(inner := (form or {}).get("grammar"), dict) else form or {}
    rules = f"The input must follow this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
    texts = [description, rules if grammar.get("definition") else None]
    return Tool(name, "\n\n".join(filter(None, texts)), _object("input", input=_STRING))


def custom_input(arguments: str) -> str:
    """If the model gave its one parameter another name, that is still the input. Else the tool gets all of it."""
    try:
        given = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    value = given.get("input", next(iter(given.values())) if len(given) == 1 else None)
    return value if isinstance(value, str) else arguments
