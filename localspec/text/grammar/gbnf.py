"""Translates llama.cpp's GBNF to llguidance's Lark dialect, so that both allow the same strings.

GBNF has no lexer, and llguidance's is greedy: with "a" and "ab" as lexemes, `("a" | "ab") "bc"` could never give "abc".
Its own converter takes that risk. Here a grammar without recursion is one lexeme, and in any other each character is.
"""

import re
from collections import deque
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from localspec.errors import LocalspecError
from localspec.text.grammar.lark import NOTHING

MAX_CHARACTERS = 256 << 10
MAX_RULES = 2000  # groups count too. llguidance follows a chain of rules on its stack
MAX_NESTING = 64
MAX_REPEATS = 2000  # as in llama.cpp

_TOKEN = re.compile(
    r"""\s+ | \#.*
    | (?P<head> [\w-]+ ) \s* ::=
    | (?P<name> [\w-]+ )
    | (?P<literal> "(?: [^"\\] | \\. )*+" )
    | (?P<set> \[(?: [^\]\\] | \\. )*+\] )
    | (?P<repeat> [*+?] | \{ \s* \d+ \s* (?: , \s* \d* \s* )? \} )
    | (?P<mark> [^\s] )""",
    re.VERBOSE | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {each: each for each in '\\"[]-'}
_REPEATS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


def gbnf_grammar(text: str, lead: str = "") -> str:
    """`lead` is the Lark of what comes before the answer, and has no rules of its own."""
    if len(text) > MAX_CHARACTERS:
        raise LocalspecError(f"The grammar has more than {MAX_CHARACTERS:,} characters. Shorten it.")
    parser = _Parser(text)
    used, unread = {}, ["root"]
    while unread:
        if (name := unread.pop()) not in parser.bodies:
            raise LocalspecError(f"The grammar does not define the rule {name[:60]!r}. Add it.")
        if name not in used:
            used[name] = parser.references[name]
            unread += used[name]
    lines = [f"top: {lead} {parser.symbol('root')}"]
    lines += (f"{parser.symbol(name)}: {parser.bodies[name]}" for name in used)
    try:
        TopologicalSorter(used).prepare()
    except CycleError:
        return "\n".join(["start: top", *lines])
    # Capitals make rules into lexemes. Characters are all spelled as numbers, so these words are names.
    return "start: TOP\n" + re.sub(r"\b(top|rule_\d+)\b", lambda name: name[0].upper(), "\n".join(lines))


class _Parser:
    """Each group becomes a rule of its own, as llguidance limits nesting."""

    def __init__(self, text: str) -> None:
        self.bodies: dict[str, str] = {}  # in Lark, by the rule's name in GBNF
        self.references: dict[str, list[str]] = {}
        self._text, self._symbols = text, dict[str, str]()
        self._tokens = deque(token for token in _TOKEN.finditer(text) if token.lastgroup)
        while self._tokens:
            if (token := self._tokens.popleft()).lastgroup != "head":
                self._fail(token, "a rule must start like root ::=")
            self._define(token["head"], 0)

    def symbol(self, name: str) -> str:
        if len(self._symbols) > MAX_RULES:
            raise LocalspecError(f"The grammar has more than {MAX_RULES:,} rules and groups. Simplify it.")
        return self._symbols.setdefault(name, f"rule_{len(self._symbols)}")

    def _define(self, name: str, depth: int) -> None:
        self.symbol(name)
        references: list[str] = []
        alternatives: list[list[str]] = [[]]
        while self._tokens and self._tokens[0].lastgroup != "head" and not (depth and self._tokens[0][0] == ")"):
            token, items = self._tokens.popleft(), alternatives[-1]
            if token[0] == "|":
                alternatives.append([])
            elif token.lastgroup == "repeat":
                items[-1:] = [self._repeated(token, items)]
            elif token.lastgroup == "name" or token[0] == "(":
                references.append(token["name"] or self._group(token, depth + 1))
                items.append(self.symbol(references[-1]))
            else:
                items.append(self._characters(token))
        self.bodies[name] = " | ".join(" ".join(items) or '""' for items in alternatives)
        self.references[name] = references

    def _group(self, opening: re.Match[str], depth: int) -> str:
        if depth > MAX_NESTING:
            self._fail(opening, f"groups are nested more than {MAX_NESTING} deep")
        self._define(name := f"({opening.start()}", depth)
        if not self._tokens or self._tokens.popleft()[0] != ")":
            self._fail(opening, "this ( is not closed")
        return name

    def _repeated(self, token: re.Match[str], items: list[str]) -> str:
        low, comma, high = "".join(_REPEATS.get(token[0], token[0])[1:-1].split()).partition(",")
        high = high if comma else low
        if not items:
            self._fail(token, "there is nothing to repeat")
        if len(low + high) > 20 or not int(low) <= int(high or low) <= MAX_REPEATS:
            self._fail(token, f"counts must rise, and be at most {MAX_REPEATS}")
        return '""' if high and not int(high) else f"({items[-1]}){{{int(low)},{high and int(high)}}}"

    def _characters(self, token: re.Match[str]) -> str:
        inner = token[0][1:-1]
        if token.lastgroup == "literal":
            return " ".join(f"/{self._escaped(token, each)}/" for each in re.findall(_CHARACTER, inner)) or '""'
        if token[0] in (".", "[^]"):
            return "/(?s:.)/"
        if token.lastgroup == "set":
            ranges = _RANGE.findall(inner.removeprefix("^"))
            spelled = "".join("-".join(self._escaped(token, end) for end in ends if end) for ends in ranges)
            return f"/[{'^' * inner.startswith('^')}{spelled}]/" if spelled else NOTHING
        if token[0] in "<!":
            self._fail(token, "tokens such as <think> are not supported. Write the text in quotes")
        self._fail(token, f"this {token[0]} is not closed" if token[0] in '"[' else f"{token[0]} is not expected")

    def _escaped(self, token: re.Match[str], character: str) -> str:
        if len(character) == 2 and character[1] not in _ESCAPES:
            self._fail(token, f"{character} is not an escape")
        code = int(character[2:], 16) if character[2:] else ord(_ESCAPES[character[1]] if character[1:] else character)
        return f"\\x{{{code:X}}}"

    def _fail(self, token: re.Match[str], problem: str) -> NoReturn:
        line = self._text.count("\n", 0, token.start()) + 1
        raise LocalspecError(f"The grammar is not valid GBNF. In line {line}, {problem}.")
