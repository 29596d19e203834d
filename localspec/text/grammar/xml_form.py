"""The Lark pieces of a call in the XML form. They end a value exactly where `tool_calls/xml_calls.py` does.

A value's closing tag runs on to the next tag's "<". So a "</parameter>" that anything else follows is text.
"""

import re

from localspec.text.grammar.containers import Punctuation
from localspec.text.grammar.lark import ANYTHING, Rules, is_negated, literal
from localspec.text.parts import CALL_CLOSE

KEY = r"[^<>\s]([^<>\n]*[^<>\s])?"
VALUE_END = "\n</parameter>\n<"
_CALL_END = literal(f"/function>\n{CALL_CLOSE}")
MARKS = Punctuation(opening="", comma="", closing=_CALL_END, empty=_CALL_END)
_CONTAINS_VALUE_END = r"/(?s:.*)(\n<\/parameter>\n<|<\/parameter>[ \t\r\n]*<(parameter=|\/function>))(?s:.*)/"
# The lexer never backtracks, so a string that may yet fail must not begin like the JSON value that could stand there.
_JSON_PREFIXES = {
    "number": r"/-?[0-9][0-9.eE+-]*\n(?s:.+)/",
    "array": r'/\[\s*["0-9{\[\]tfn-](?s:.*)/',
    "object": r'/\{\s*["}](?s:.*)/',
}


def can_write(name: str) -> bool:
    return bool(re.fullmatch(KEY, name))


def key(text: str) -> str:
    return rf'"parameter=" ({text}) ">\n"'


def declared_key(name: str) -> str:
    return key(literal(name))


def without_end(text: str) -> str:
    """Those strings of a terminal that can stand in a parameter."""
    return f"({text})" if is_negated(text) else f"({text}) & ~{_CONTAINS_VALUE_END}"


def bare_string(rules: Rules, text: str, beside: frozenset[str]) -> str:
    """`text` is the terminal of what a string may be, and `beside` are the parameter's other types."""
    kinds = sorted({"number" if kind == "integer" else kind for kind in beside} & _JSON_PREFIXES.keys())
    excluded = [_JSON_PREFIXES[kind] for kind in kinds if text != ANYTHING]
    value = rules.terminal(" & ~".join([without_end(text), *excluded]))
    # Some models leave out the line break. In XML that has such elements of its own, the tag is one of those.
    # With a pattern as well, this would be too much for the lexer.
    unbroken = rf" | {value} & ~/(?s:.*)(\n|<parameter(?s:.*))/" if text == ANYTHING else ""
    return rules.rule(f'({value} "\\n"{unbroken}) {literal(VALUE_END[1:])}', "[lazy]")
