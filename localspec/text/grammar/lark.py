"""Collects the rules and terminals of a grammar in llguidance's Lark dialect."""

import json

ANYTHING = "/(?s:.*)/"
NOTHING = "/[a&&b]/"


class UnenforceableError(Exception):
    """Its text names what a grammar cannot express, such as "a back-reference in its pattern"."""


def literal(text: str) -> str:
    return json.dumps(text)


def either(alternatives: list[str]) -> str:
    return f"({' | '.join(alternatives)})" if alternatives else NOTHING


def without(terminal: str, *texts: str) -> str:
    """Those of its strings that contain none of the texts."""
    return f"({terminal}) & ~({ANYTHING} {either([*map(literal, texts)])} {ANYTHING})"


def is_negated(terminal: str) -> bool:
    """A second negation, after a look-ahead's, can exhaust the lexer in mid-reply. So that is left to validation."""
    return " & ~" in terminal


def repeated(body: str, low: int, high: int | None) -> str:
    return '""' if high == 0 else f"({body}){{{low},{'' if high is None else high}}}"


class Rules:
    """Equal bodies share a name, as the lexer's work grows with the number of terminals."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def new_name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        return self._shared("rule", options, body)

    def terminal(self, body: str) -> str:
        return self._shared("TEXT", "", body)

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _shared(self, stem: str, options: str, body: str) -> str:
        if (key := (stem, options, body)) not in self._names:
            self._names[key] = name = self.new_name(stem)
            self.define(name + options, body)
        return self._names[key]
