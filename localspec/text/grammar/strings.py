"""Writes the Lark terminal of the strings that a schema allows: bare, or as they stand between JSON's quotes."""

import json
from dataclasses import dataclass

from localspec.text.grammar.lark import NOTHING, UnenforceableError, either, literal, repeated
from localspec.text.grammar.regex_syntax import Anchor, Characters, Group, Node, Repeat, parse
from localspec.text.schema import Branch

_MOST_CHARACTERS = 1 << 18  # of a terminal. What follows a group with a look-ahead is written for each alternative
_ESCAPED = '"\\\n\r\t\b\f'
_HEX = "[0-9a-fA-F]"
_JSON_CHARACTER = (
    r'/[^"\\\x00-\x1f]|\\["\\\/bfnrt]'
    rf"|\\u([0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})/"
)

_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(?!0000)(\d{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEXTET = f"{_HEX}{{1,4}}"
_HEXTETS = ["", *(f"({_HEXTET}(:{_HEXTET}){{0,{most}}})?" for most in range(7))]  # up to 0, 1... 7 of them
_UUID = f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"
# Any other format is only an annotation, as in JSON Schema.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(?!$)(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(?!$)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?)",
    "email": rf"[\w!#$%&'*+/=?^`{{|}}~-]+(\.[\w!#$%&'*+/=?^`{{|}}~-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_HEXTET}(:{_HEXTET}){{7}}", *(f"{_HEXTETS[n]}::{_HEXTETS[7 - n]}" for n in range(8))]),
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})+",
    "uuid": _UUID,
    "uuid4": f"(?=.{{14}}4.{{4}}[89abAB]){_UUID}",
}


def looks_ahead(pattern: str) -> bool:
    return "(?=" in pattern or "(?!" in pattern


def patterns_of(branch: Branch, *, strict: bool) -> list[str]:
    """A schema's own pattern overrides its format. Formats and look-aheads are costly, so they need `strict`."""
    own = branch.every("pattern", str)
    if not strict:
        return [pattern for pattern in own if not looks_ahead(pattern)]
    return own or [f"^({_FORMATS[name]})$" for name in branch.every("format", str) if name in _FORMATS]


@dataclass(frozen=True)
class Strings:
    """Under a pattern a character has one JSON encoding, the shortest, so that one terminal can exclude another."""

    in_json: bool

    @property
    def anything(self) -> str:
        return f"{self._characters(Characters((), negated=True))}*"

    def exactly(self, text: str) -> str:
        return literal(json.dumps(text, ensure_ascii=False)[1:-1] if self.in_json else text)

    def of_length(self, low: int, high: int | None) -> str:
        return repeated(_JSON_CHARACTER if self.in_json else "/(?s:.)/", low, high)

    def matching(self, pattern: str) -> str:
        """A pattern may match anywhere in its string."""
        whole = parse(pattern)
        ways = [self._followed_by(whole, self.anything, at_start=True)]
        if (later := self._followed_by(whole, self.anything, at_start=False)) != NOTHING:
            ways.append(f"{self.anything} {self._characters(Characters((), negated=True))} {later}")
        return either(ways)

    def _followed_by(self, node: Node, rest: str, *, at_start: bool) -> str:
        """The node, and then `rest` up to the string's end. So a look-ahead is an intersection with what follows."""
        if len(rest) > _MOST_CHARACTERS:
            raise UnenforceableError("too many look-aheads and anchors in its pattern")
        if rest == NOTHING:
            return NOTHING
        if (plain := self._plain(node)) is not None:
            return f"{plain} {rest}"
        if isinstance(node, Anchor):
            return f'(({rest}) & "")' if node.side == "end" else rest if at_start else NOTHING
        if isinstance(node, Repeat):
            if node.high != 1:
                raise UnenforceableError("a look-ahead or an anchor inside a repetition in its pattern")
            return either([self._followed_by(node.body, rest, at_start=at_start), *[rest] * (not node.low)])
        assert isinstance(node, Group)
        ways = []
        for sequence in node.alternatives:
            way = self.anything if node.look_ahead else rest
            first = next((at for at, each in enumerate(sequence) if not _is_assertion(each)), len(sequence))
            for at, each in reversed(list(enumerate(sequence))):
                way = self._followed_by(each, way, at_start=at_start and at <= first)
            ways += [way] * (way != NOTHING)
        if node.look_ahead:
            return f"(({rest}) & {'~' * (node.look_ahead == '!')}{either(ways)})"
        return either(ways)

    def _plain(self, node: Node) -> str | None:
        """None if there is an assertion in it."""
        if isinstance(node, Characters):
            return self._characters(node)
        if isinstance(node, Repeat):
            body = self._plain(node.body)
            return body and repeated(body, node.low, node.high)
        if isinstance(node, Anchor) or node.look_ahead:
            return None
        ways = [[self._plain(each) for each in sequence] for sequence in node.alternatives]
        return either([" ".join(map(str, way)) or '""' for way in ways]) if all(map(all, ways)) else None

    def _characters(self, one: Characters) -> str:
        items = "".join(
            each if isinstance(each, str) else rf"\x{{{each[0]:x}}}-\x{{{each[1]:x}}}" for each in one.items
        )
        allowed = f"[{'^' * one.negated}{items or 'a&&b'}]"
        if self.in_json:
            escapes = (json.dumps(each)[1:-1] for each in _ESCAPED if one.has_ascii(each))
            allowed = "|".join([rf'[{allowed}&&[^"\\\x00-\x1f]]', *(each.replace("\\", "\\\\") for each in escapes)])
        return f"/{'(?i)' * one.any_case}{allowed}/"


IN_JSON, BARE = Strings(in_json=True), Strings(in_json=False)


def _is_assertion(node: Node) -> bool:
    return isinstance(node, Anchor) or (isinstance(node, Group) and bool(node.look_ahead))
