"""Writes, in llguidance's Lark dialect, the grammar of an answer that must be JSON or must call tools."""

import json
from collections.abc import Sequence
from typing import Literal

from localspec.text.grammar import xml_form
from localspec.text.grammar.json_schema import SchemaGrammar
from localspec.text.grammar.lark import ANYTHING, either, literal
from localspec.text.grammar.shared import SharedRules
from localspec.text.parts import CALL_CLOSE, CALL_OPEN, CallForm, Schema, Tool

_JSON_CALL_END = literal(f"}}\n{CALL_CLOSE}")


def answer_grammar(
    schema: Schema | None,
    form: CallForm,
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"],
    *,
    parallel: bool,
    after_text: bool,
) -> str:
    """`after_text`: thinking, or the start of an answer, comes before it."""
    shared = SharedRules()
    rules = shared.rules
    gap = r"/\n{1,2}/? " if after_text else ""
    answers = []
    if tools and choice != "none":
        calls = _Calls(shared, form)
        bodies = {tool.name: calls.body(tool, obeys_schema=choice == "required" or tool.strict) for tool in tools}
        call = rules.rule(either([f"{literal(calls.head(name))} {body}" for name, body in bodies.items()]))
        more = rf' ("\n" {literal(CALL_OPEN)} {call})*' if parallel else ""
        if choice == "auto" and schema is None:
            answers.append(f"{rules.rule(f'{ANYTHING} {literal(CALL_OPEN)}', '[lazy]')} {call}{more}")
            # A call that lacks its opening tag is bound too. In JSON it looks like any object until it has ended.
            for tool in tools if form == "xml" else ():
                if tool.strict:
                    opening = rules.rule(f"{ANYTHING} {literal(xml_form.head(tool.name))}", "[lazy]")
                    answers.append(f"{opening} {bodies[tool.name]}{more}")
        else:
            answers.append(f"{gap}{literal(CALL_OPEN)} {call}{more}")
    if choice != "required" or not tools:
        if schema is None:
            answers.append(rules.terminal(f"{ANYTHING} & ~/(?s:.*){CALL_OPEN}(?s:.*)/"))
        else:
            answers.append(f"{gap}{SchemaGrammar(shared, schema, 'the answer', strict=True).answer()}")
    return rules.grammar(" | ".join(answers))


class _Calls:
    def __init__(self, shared: SharedRules, form: CallForm) -> None:
        self._shared, self._xml = shared, form == "xml"
        self._any_arguments: str | None = None

    def head(self, name: str) -> str:
        if self._xml:
            return "\n" + xml_form.head(name)
        return f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '

    def body(self, tool: Tool, *, obeys_schema: bool) -> str:
        """All of a call after its head."""
        arguments = self._arguments(tool) if obeys_schema else None
        if arguments is None:
            arguments = self._any_arguments = self._any_arguments or self._arguments(Tool("", "", {}))
        return self._shared.rules.rule(f'"<" {arguments}' if self._xml else f"{arguments} {_JSON_CALL_END}")

    def _arguments(self, tool: Tool) -> str | None:
        subject = f"the tool {tool.name[:80]}"
        grammar = SchemaGrammar(self._shared, tool.parameters, subject, strict=tool.strict)
        return grammar.arguments(xml=self._xml)
