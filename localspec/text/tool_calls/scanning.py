"""Matches tags and JSON nesting in text that is still streaming in."""

import json
import re

_NAME = re.compile(r"([^<>\n]*)(>?)")
_END_OF_SPACE = re.compile(r"[^ \t\r\n]|\Z")
UNDECIDED, NO = -1, -2


def match(text: str, at: int, *literals: str) -> int:
    """Where the literals end, each after optional white space; or UNDECIDED if the text ends first; or NO."""
    for literal in literals:
        at = next(_END_OF_SPACE.finditer(text, at)).start()
        if not text.startswith(literal, at):
            return UNDECIDED if len(text) - at < len(literal) and literal.startswith(text[at:]) else NO
        at += len(literal)
    return at


def read_tag(text: str, opening: str) -> tuple[int, str]:
    """Reads `opening`, a name and ">". The end is as `match` gives it."""
    start = match(text, 0, opening)
    if start < 0:
        return start, ""
    tag = _NAME.match(text, start)
    assert tag
    if tag[2] and tag[1].strip():
        return tag.end(), tag[1].strip()
    return UNDECIDED if not tag[2] and tag.end() == len(text) else NO, ""


class JsonScanner:
    """Follows the nesting of JSON text, a character at a time."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self._in_string = self._escaped = False

    def feed(self, character: str) -> str:
        """The character, escaped if it is a control character in a string: models often leave those raw."""
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
            return json.dumps(character)[1:-1] if character < " " else character
        else:
            self.depth += (character in "{[") - (character in "}]")
        return character
