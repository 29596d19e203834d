"""Edits TOML 1.1, which Codex reads. Settings here are tables and scalars, and never lie in an array."""

import re
from dataclasses import dataclass, field
from typing import Any

import tomli

from localspec.harnesses import splice
from localspec.harnesses.changes import KeyPath

_LINE_STRING = r""""(?:[^"\\]|\\.)*+"|'[^']*'"""
_STRING = r'"""(?:[^\\]|\\.)*?"{3,5}' + r"|'''.*?'{3,5}|" + _LINE_STRING
_KEY = rf"(?:{_LINE_STRING}|[\w. \t-])++"
_HEADER = re.compile(rf"\[\[?({_KEY})\]\]?")
_ASSIGNMENT = re.compile(rf"({_KEY})=[ \t]*")
_SCALAR = re.compile(rf"{_STRING}|[\w.:+-]+(?: \d[\w.:+-]*)?", re.DOTALL)  # a date and its time may stand apart
_GAP = re.compile(r"(?:[\s,]|#[^\n]*)*+")


@dataclass(frozen=True)
class _Pair:
    path: KeyPath  # from the root
    start: int
    value_start: int
    end: int


@dataclass
class _Table:
    """The root, or a table with a header or braces. Dotted keys make no such table."""

    path: KeyPath
    start: int
    closing: int | None = None  # the brace of an inline table
    pairs: list[_Pair] = field(default_factory=list)


def put(text: str, path: KeyPath, value: object) -> str:
    tables, parent = _Scanner(text).tables, path[:-1]
    if pair := next((pair for table in tables for pair in table.pairs if pair.path == path), None):
        return splice.replace(text, pair.value_start, pair.end, _inline(value))
    # A table takes new keys only where it is defined: under its header, in its braces, or beside its dotted keys.
    for table in sorted((each for each in tables if _within(parent, each.path)), key=lambda each: -len(each.path)):
        siblings = [pair for pair in table.pairs if _within(pair.path, parent)]
        if table.path != parent and not siblings:
            continue
        key = path[len(table.path) :]
        if table.closing is not None:
            last = (table.pairs[-1].start, table.pairs[-1].end) if table.pairs else None
            return splice.add_item(text, (table.start, table.closing), last, f"{_key(key)} = {_inline(value)}", "  ")
        if table.path == parent and isinstance(value, dict):
            break
        lines = _assignments(key, value)
        if siblings:
            indent = splice.indent_at(text, siblings[-1].start)
            return splice.insert_below(text, siblings[-1].end, splice.indented(lines, indent))
        return splice.insert_below(text, table.start, lines) if parent else _first_root_key(text, tables, lines)
    return _append_table(text, parent, {path[-1]: value})


def _append_table(text: str, path: KeyPath, members: dict[Any, Any]) -> str:
    (key, first), *others = members.items()
    if isinstance(first, dict) and not others:
        return _append_table(text, (*path, key), first)
    return splice.append(text, "\n" * bool(text.strip()) + f"[{_key(path)}]\n{_assignments((), members)}")


def _first_root_key(text: str, tables: list[_Table], line: str) -> str:
    """Above the first header and the comments on it, but below a directive such as #:schema."""
    if len(tables) == 1:
        return splice.append(text, line)
    position = splice.line_start(text, tables[1].start)
    while position and re.match(r"\s*#(?!:)", text[(above := text.rfind("\n", 0, position - 1) + 1) : position]):
        position = above
    return splice.replace(text, position, position, line + "\n\n")


def _within(path: KeyPath, table: KeyPath) -> bool:
    return path[: len(table)] == table


def _key(path: KeyPath) -> str:
    return ".".join(str(each) if re.fullmatch(r"[\w-]+", str(each), re.ASCII) else splice.scalar(each) for each in path)


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key((key,))} = {_inline(each)}" for key, each in value.items()) + " }"
    return splice.scalar(value)


def _assignments(path: KeyPath, value: object) -> str:
    if isinstance(value, dict):
        return "\n".join(_assignments((*path, key), each) for key, each in value.items())
    return f"{_key(path)} = {splice.scalar(value)}"


class _Scanner:
    """Finds the tables and pairs of a text that is known to be valid."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self.tables = [table := _Table((), 0)]
        while self._next_character():
            if text[start := self._at] == "[":
                self.tables.append(table := _Table(self._key(_HEADER), start))
            else:
                self._pair(table)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self._text, self._at)
        if found is None:
            raise ValueError(f"line {self._text.count(chr(10), 0, self._at) + 1} is in a form that cannot be edited")
        self._at = found.end()
        return found

    def _next_character(self) -> str:
        self._take(_GAP)
        return self._text[self._at : self._at + 1]

    def _key(self, pattern: re.Pattern[str]) -> KeyPath:
        path: KeyPath = ()
        nested = tomli.loads(f"{self._take(pattern)[1]} = 0")
        while nested:
            [(key, nested)] = nested.items()
            path += (key,)
        return path

    def _pair(self, table: _Table) -> None:
        start, path = self._at, table.path + self._key(_ASSIGNMENT)
        value_start = self._at
        self._value(path)
        table.pairs.append(_Pair(path, start, value_start, self._at))

    def _value(self, path: KeyPath) -> None:
        opening = self._text[self._at]
        if opening not in "{[":
            self._take(_SCALAR)
            return
        self._at += 1
        if opening == "[":
            while self._next_character() != "]":
                self._value((*path, 0))
        else:
            self.tables.append(table := _Table(path, self._at - 1))
            while self._next_character() != "}":
                self._pair(table)
            table.closing = self._at
        self._at += 1
