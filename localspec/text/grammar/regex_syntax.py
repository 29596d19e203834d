"""Parses the regular expressions of JSON Schema: ECMAScript's, with the few spellings that Python and Rust add."""

import re
from dataclasses import dataclass
from typing import Literal

from localspec.text.grammar.lark import UnenforceableError

MOST_REPEATS = 1 << 20
_MOST_CHARACTERS, _MOST_NESTING, _MOST_NESTED_REPEATS = 8192, 32, 10_000
_MALFORMED = "a pattern that is no regular expression"
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(?:(,)([0-9]{0,9}))?\})\??")
_GROUP = re.compile(r"\((?:\?(?:([=!])|:|P?<\w+>))?")
_ESCAPE = re.compile(r"\\(?:[pP](?:\{[\w= -]+\}|\w)|[xu]\{[0-9a-fA-F]{1,6}\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)", re.S)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "s": r"\s", "S": r"\S"}


@dataclass(frozen=True)
class Characters:
    """One character. Each item is a range of code points, or a class in Rust's syntax."""

    items: tuple[tuple[int, int] | str, ...]
    negated: bool = False
    any_case: bool = False

    def has_ascii(self, character: str) -> bool:
        """For the characters that JSON escapes, which have no case and are in none of the usual Unicode properties."""

        def within(item: tuple[int, int] | str) -> bool:
            if isinstance(item, tuple):
                return item[0] <= ord(character) <= item[1]
            return item[1] == "P" if item[:2] in (r"\p", r"\P") else bool(re.match(item, character))

        return any(map(within, self.items)) != self.negated


@dataclass(frozen=True)
class Anchor:
    side: Literal["start", "end"]


@dataclass(frozen=True)
class Group:
    alternatives: tuple[tuple["Node", ...], ...]
    look_ahead: str | None = None  # "=" or "!"


@dataclass(frozen=True)
class Repeat:
    body: "Node"
    low: int
    high: int | None


Node = Characters | Anchor | Group | Repeat


def parse(pattern: str) -> Group:
    if len(pattern) > _MOST_CHARACTERS:
        raise UnenforceableError(f"a pattern of more than {_MOST_CHARACTERS:,} characters")
    parser = _Parser(pattern)
    whole = parser.group(0)
    if parser.at < len(pattern):
        raise UnenforceableError(_MALFORMED)
    if _nested_repeats(whole)[1] > _MOST_NESTED_REPEATS:
        raise UnenforceableError("large counts within one another in its pattern")
    return whole


def _nested_repeats(node: Node) -> tuple[int, int]:
    """The largest product of counts around one character; and the largest that has more than one factor."""
    if isinstance(node, Group):
        inner = [_nested_repeats(each) for sequence in node.alternatives for each in sequence]
        return max((each[0] for each in inner), default=1), max((each[1] for each in inner), default=1)
    if isinstance(node, Repeat):
        (product, nested), count = _nested_repeats(node.body), max(1, node.high or node.low)
        return product * count, product * count if product > 1 and count > 1 else nested
    return 1, 1


class _Parser:
    def __init__(self, pattern: str) -> None:
        flags = re.match(r"\(\?([isu]+)\)", pattern)
        self._flags, self.at = (flags[1], flags.end()) if flags else ("", 0)
        self._pattern = pattern

    def group(self, depth: int, look_ahead: str | None = None) -> Group:
        if depth > _MOST_NESTING:
            raise UnenforceableError(f"a pattern nested more than {_MOST_NESTING} deep")
        alternatives: list[list[Node]] = [[]]
        while self._next not in ("", ")"):
            if self._skip("|"):
                alternatives.append([])
            else:
                alternatives[-1].append(self._quantified(self._atom(depth)))
        return Group(tuple(map(tuple, alternatives)), look_ahead)

    @property
    def _next(self) -> str:
        return self._pattern[self.at : self.at + 1]

    def _skip(self, *spellings: str) -> bool:
        found = next((each for each in spellings if self._pattern.startswith(each, self.at)), "")
        self.at += len(found)
        return bool(found)

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._pattern, self.at):
            self.at = found.end()
        return found

    def _quantified(self, atom: Node) -> Node:
        if not (found := self._take(_QUANTIFIER)):
            return atom
        sign, low, comma, high = found.groups()
        if sign:
            return Repeat(atom, int(sign == "+"), 1 if sign == "?" else None)
        if int(low) > int(high or MOST_REPEATS):
            raise UnenforceableError(_MALFORMED)
        return Repeat(atom, int(low), int(high) if high else None if comma else int(low))

    def _atom(self, depth: int) -> Node:
        if self._skip("^", r"\A"):
            return Anchor("start")
        if self._skip("$", r"\z", r"\Z"):
            return Anchor("end")
        if self._skip("(?<=", "(?<!", r"\b", r"\B"):
            raise UnenforceableError("a look-behind or a word boundary in its pattern")
        if opening := self._take(_GROUP):
            group = self.group(depth + 1, opening[1])
            if not self._skip(")"):
                raise UnenforceableError(_MALFORMED)
            return group
        if self._skip("."):
            return Characters(() if "s" in self._flags else tuple((ord(c), ord(c)) for c in "\n\r\u2028\u2029"), True)
        if self._next in "*+?":
            raise UnenforceableError(_MALFORMED)
        if not self._skip("["):
            return Characters((self._item(),), any_case="i" in self._flags)
        negated = self._skip("^")
        items: list[tuple[int, int] | str] = []
        while not self._skip("]"):
            item = self._item()
            if isinstance(item, tuple) and not self._pattern.startswith("-]", self.at) and self._skip("-"):
                last = self._item()
                items += [(item[0], last[0])] if isinstance(last, tuple) else [item, (ord("-"), ord("-")), last]
            else:
                items.append(item)
        return Characters(tuple(items), negated, "i" in self._flags)

    def _item(self) -> tuple[int, int] | str:
        if not (escape := self._take(_ESCAPE)):
            if self._next in ("", "\\"):
                raise UnenforceableError(_MALFORMED)
            self.at += 1
            return (ord(self._pattern[self.at - 1]),) * 2
        letter, rest = escape[0][1], escape[0][2:]
        if letter in _CLASSES or (letter in "pP" and rest):
            return _CLASSES.get(letter, escape[0])
        if rest:
            return (int(rest.strip("{}"), 16),) * 2
        if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
            raise UnenforceableError(f"the back-reference or unknown escape \\{letter} in its pattern")
        return (ord(_CONTROLS.get(letter, letter)),) * 2
