"""How a value's strings, keys and constants are spelled in Lark: as JSON, or as in Gemma 4's calls."""

import json
import re

from localspec.text.grammar.lark import ANYTHING, Rules, is_negated, literal, without
from localspec.text.grammar.strings import BARE, IN_JSON
from localspec.text.parts import GEMMA4_QUOTE

_BARE_KEY = r'[^\s:,{}\[\]<"\x1c-\x1f]+'  # to Python, the last four are white space


class Notation:
    """JSON. A `text` is the terminal of what may stand between the quotes."""

    has_tagged_parameters = False  # a call's own members are in the XML form, and only their values in this notation
    strings = IN_JSON
    any_text = any_key = IN_JSON.of_length(0, None)
    plain_key = IN_JSON.anything  # any key, in the one spelling that other terminals can be intersected with

    def constant(self, value: object) -> str:
        return literal(json.dumps(value, ensure_ascii=False))

    def writable(self, text: str) -> str:
        return text

    def string(self, rules: Rules, text: str) -> str:
        return rules.terminal(self._quoted(text))

    def key(self, text: str) -> str:
        return f'{self._quoted(text)} ":" " "?'

    def declared_key(self, name: str) -> str:
        return self.key(self.strings.exactly(name))

    def _quoted(self, text: str) -> str:
        return rf'"\"" ({text}) "\""'


class _Xml(Notation):
    has_tagged_parameters = True


class _Gemma4(Notation):
    """It ends a string exactly where `tool_calls/gemma4_calls.py` does."""

    strings = BARE
    any_text = ANYTHING
    any_key = plain_key = f"/{_BARE_KEY}/"

    def constant(self, value: object) -> str:
        return literal(gemma4_text(value))

    def writable(self, text: str) -> str:
        return f"({text})" if is_negated(text) else without(text, GEMMA4_QUOTE)

    def string(self, rules: Rules, text: str) -> str:
        quote = literal(GEMMA4_QUOTE)
        return rules.rule(f"{quote} ({self.writable(text)}) {quote}", "[lazy]")

    def key(self, text: str) -> str:
        return f'({text}) ":" " "?'

    def declared_key(self, name: str) -> str:
        return self.key(literal(_gemma4_key(name)))


JSON, XML, GEMMA4 = Notation(), _Xml(), _Gemma4()


def gemma4_text(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_gemma4_key(key)}:{gemma4_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma4_text, value))}]"
    return f"{GEMMA4_QUOTE}{value}{GEMMA4_QUOTE}" if isinstance(value, str) else json.dumps(value)


def _gemma4_key(name: str) -> str:
    return name if re.fullmatch(_BARE_KEY, name) else gemma4_text(name)
