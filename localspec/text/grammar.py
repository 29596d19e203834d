"""Writes, in llguidance's Lark dialect, the grammar of an answer that must be JSON or must call tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from localspec.text.enforceable import enforceable
from localspec.text.parts import CALL_CLOSE, CALL_OPEN, CallForm, Schema, Tool
from localspec.text.schema import branches, declared_parameters, definitions_for, resolved, types_of, value_types

# Unbounded white space lets a model that is at a loss write blanks until the context is full.
_JSON_SPACE = r"[ \t\n]{1,40}"
_ANYTHING = "/(?s:.*)/"
_VALUE_END = "\n</parameter>\n"
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # look-around, back-references and word boundaries


def answer_grammar(
    schema: Schema | None,
    form: CallForm,
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"],
    *,
    parallel: bool,
    after_thinking: bool,
) -> str | None:
    """None where any text will do."""
    if schema is None and not (tools and (choice != "auto" or any(tool.strict for tool in tools))):
        return None
    rules = _Rules()
    gap = r"/\n{1,2}/? " if after_thinking else ""
    answers = []
    if tools and choice != "none":
        body = rules.add(" | ".join(rules.call(form, tool, choice == "required" or tool.strict) for tool in tools))
        more = rf' ("\n" {_literal(CALL_OPEN)} {body})*' if parallel else ""
        if choice == "auto" and schema is None:
            answers.append(f"{rules.add(f'{_ANYTHING} {_literal(CALL_OPEN)}', lazy=True)} {body}{more}")
        else:
            answers.append(f"{gap}{_literal(CALL_OPEN)} {body}{more}")
    if choice != "required" or not tools:
        if schema is None:
            answers.append(rules.terminal(f"{_ANYTHING} & ~/(?s:.*){CALL_OPEN}(?s:.*)/"))
        else:
            answers.append(gap + rules.json(schema, strict=True))
    return "\n".join([f"start: {' | '.join(answers)}", *rules.lines])


def _literal(text: str) -> str:
    return json.dumps(text)


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, body: str, *, lazy: bool = False) -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def terminal(self, body: str) -> str:
        name = f"TEXT_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def json(self, schema: Schema, *, strict: bool) -> str:
        """Unless it is strict, keywords that llguidance lacks are passed over."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": not strict, "coerce_one_of": not strict}
        return self.add(f"%json {json.dumps({**enforceable(schema, strict=strict), 'x-guidance': options})}")

    def call(self, form: CallForm, tool: Tool, obeys_schema: bool) -> str:
        """All of a call but its opening tag."""
        if form == "json":
            head, tail = f'\n{{"name": {json.dumps(tool.name)}, "arguments": ', f"}}\n{CALL_CLOSE}"
            body = self.json({"type": "object", **(tool.parameters if obeys_schema else {})}, strict=tool.strict)
        else:
            head, tail = f"\n<function={tool.name}>\n", f"</function>\n{CALL_CLOSE}"
            body = self._parameters(tool) if obeys_schema else self._any_parameters()
        return self.add(f"{_literal(head)} {body} {_literal(tail)}")

    def _any_parameters(self) -> str:
        value = self.add(f"{_ANYTHING} {_literal(_VALUE_END)}", lazy=True)
        return rf'("<parameter=" /[^<>\n]+/ ">\n" {value})*'

    def _parameters(self, tool: Tool) -> str:
        root = tool.parameters
        required = resolved(root, root).get("required")
        required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        declared = declared_parameters(root)
        declared |= {key: {"type": "string"} for key in required if key not in declared}
        if not declared and "properties" not in root and root.get("additionalProperties") is not False:
            return self._any_parameters()
        members = []
        for key, schema in declared.items():
            if isinstance(schema, Mapping) and "string" not in value_types(schema, root):
                values = [self._json_value(schema, tool)]
            else:
                values = [value for branch in branches(schema, root) for value in self._values(branch, tool)]
            optional = "" if key in required else "?"
            tag = _literal(f"<parameter={key}>\n")
            members.append(f"({tag} ({' | '.join(values)})){optional}")
        return " ".join(members)

    def _values(self, branch: Schema, tool: Tool) -> list[str]:
        """Strings are written bare, and other values as JSON."""
        listed = [branch["const"]] if "const" in branch else branch.get("enum")
        if isinstance(listed, list):
            return [_literal((each if isinstance(each, str) else json.dumps(each)) + _VALUE_END) for each in listed]
        types = types_of(branch)
        values = []
        if "string" in types:
            values.append(
                self.add(f"{self.terminal(_bare_string(branch, tool.strict))} {_literal(_VALUE_END)}", lazy=True)
            )
        if others := sorted(types - {"string"}):
            values.append(self._json_value({**branch, "type": others}, tool))
        return values

    def _json_value(self, schema: Schema, tool: Tool) -> str:
        shared = definitions_for(schema, tool.parameters)
        return f"{self.json({**shared, **schema}, strict=tool.strict)} {_literal(_VALUE_END)}"


def _bare_string(schema: Schema, strict: bool) -> str:
    shortest, longest, pattern = schema.get("minLength"), schema.get("maxLength"), schema.get("pattern")
    bounds = f"{shortest if isinstance(shortest, int) else 0},{longest if isinstance(longest, int) else ''}"
    text = f"/(?s:.{{{bounds}}})/"
    if isinstance(pattern, str) and (strict or not _BEYOND_REGULAR.search(pattern)):
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        inner = pattern.removeprefix("^").removesuffix("$").replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n")
        text += f" & /{before}(?:{inner}){after}/"
    return text
