"""Edits of text that the formats share. Each leaves the bytes around it as they are."""

import json
import re

_LINE_END = re.compile(r"\r\n?|\n|\Z")
_COMMENT = re.compile(r"(?://|#)[^\r\n]*|/\*.*?\*/", re.DOTALL)
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def scalar(value: object) -> str:
    """It reads the same in JSON, TOML, YAML 1.1 and YAML 1.2."""
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def line_start(text: str, position: int) -> int:
    return max(text.rfind("\n", 0, position), text.rfind("\r", 0, position)) + 1


def line_end(text: str, position: int) -> int:
    return next(_LINE_END.finditer(text, position)).start()


def indent_at(text: str, position: int) -> str:
    line = text[line_start(text, position) : position]
    return line[: len(line) - len(line.lstrip(" \t"))]


def replace(text: str, start: int, end: int, new: str) -> str:
    """The lines of `new` end as the file's first line does."""
    newline = next(_LINE_END.finditer(text))[0] or "\n"
    return text[:start] + new.replace("\n", newline) + text[end:]


def insert_below(text: str, position: int, lines: str) -> str:
    """Below the line that holds `position`, so that a comment stays on its line."""
    end = line_end(text, position)
    return replace(text, end, end, "\n" + lines)


def append(text: str, lines: str) -> str:
    """A file that has no final newline gets none."""
    ends_in_newline = line_start(text, len(text)) == len(text)
    return replace(text, len(text), len(text), lines + "\n" if ends_in_newline else "\n" + lines)


def indented(lines: str, indent: str) -> str:
    return indent + lines.replace("\n", "\n" + indent)


def add_item(text: str, brackets: tuple[int, int], last: tuple[int, int] | None, item: str, step: str) -> str:
    """Adds to a list or table in brackets. `last` is the span of its last item, and `step` one level of indent."""
    opening, closing = brackets
    after = last[1] if last else opening + 1
    if not on_own_line(text, closing):
        return replace(text, after, after, f", {item}" if last else item)
    start = last[0] if last else opening
    indent = indent_at(text, start) + (step if line_start(text, start) <= opening else "")
    trailing_comma = "," in _COMMENT.sub("", text[after:closing])
    text = insert_below(text, len(text[:closing].rstrip()), indented(item, indent) + "," * trailing_comma)
    return replace(text, after, after, ",") if last and not trailing_comma else text


def on_own_line(text: str, position: int) -> bool:
    return not text[line_start(text, position) : position].strip()
