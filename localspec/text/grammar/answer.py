"""Writes, in llguidance's Lark dialect, the grammar of an answer that must be JSON or must call tools."""

from collections.abc import Sequence
from typing import Literal

from localspec.text.formats.format import After, ReplyFormat
from localspec.text.grammar.json_schema import SchemaGrammar
from localspec.text.grammar.lark import ANYTHING, either, literal
from localspec.text.grammar.shared import SharedRules
from localspec.text.parts import Schema, Tool


def answer_grammar(
    schema: Schema | None,
    form: ReplyFormat,
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"],
    *,
    parallel: bool,
    after: After,
) -> str:
    shared = SharedRules()
    rules = shared.rules
    answers = []
    if tools and choice != "none":
        calls = _Calls(shared, form)
        bodies = {tool.name: calls.body(tool, obeys_schema=choice == "required" or tool.strict) for tool in tools}
        call = rules.rule(either([f"{rules.terminal(form.call_head(name))} {body}" for name, body in bodies.items()]))
        more = f"({literal(form.call_separator)} {call})*" if parallel and form.call_separator else ""
        start, end = (literal(text) if text else "" for text in (form.calls_start, form.calls_end))
        if choice == "auto" and schema is None:
            answers.append(f"{form.text_to_call(rules, after)} {start} {call} {more} {end}")
            for tool in tools:  # a call that lacks its opening tag is bound too
                if tool.strict and (head := form.untagged_head(tool.name)):
                    answers.append(f"{rules.rule(f'{ANYTHING} {head}', '[lazy]')} {bodies[tool.name]} {more} {end}")
        else:
            answers.append(f"{form.lead_to_call(after)} {start} {call} {more} {end}")
    if choice != "required" or not tools:
        if schema is None:
            answers.append(form.text_without_call(rules, after))
        else:
            value = SchemaGrammar(shared, schema, "the answer", strict=True).answer()
            answers.append(f"{form.lead_to_answer(after)} {value}")
    return rules.grammar(" | ".join(answers))


class _Calls:
    def __init__(self, shared: SharedRules, form: ReplyFormat) -> None:
        self._shared, self._form = shared, form
        self._any_arguments: str | None = None

    def body(self, tool: Tool, *, obeys_schema: bool) -> str:
        """All of a call after its head."""
        arguments = self._arguments(tool) if obeys_schema else None
        if arguments is None:
            arguments = self._any_arguments = self._any_arguments or self._arguments(Tool("", "", {}))
        assert arguments  # an empty schema can always be followed
        return self._shared.rules.rule(self._form.call_body(arguments))

    def _arguments(self, tool: Tool) -> str | None:
        subject = f"the tool {tool.name[:80]}"
        grammar = SchemaGrammar(self._shared, tool.parameters, subject, self._form.notation, strict=tool.strict)
        return grammar.arguments()
