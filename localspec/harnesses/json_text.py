"""Reads and edits JSON, with the comments and trailing commas that opencode and Pi allow."""

import json
import re
from typing import Any

from localspec.files import json_spans
from localspec.harnesses import splice
from localspec.harnesses.changes import KeyPath

# A string or comment that never ends is passed over whole, which keeps the search linear.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENTS = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*(?s:.*?)\*/)|/\*(?s:.*)")
_TRAILING_COMMAS = re.compile(rf"{_STRING}|[\[{{]\s*,|(,)(?=\s*[\]}}])")


def read(text: str) -> Any:
    plain = _plain(text)
    return json.loads(plain) if plain.strip() else None


def put(text: str, path: KeyPath, value: object) -> str:
    plain = _plain(text)
    if not plain.strip():
        return splice.append(text, _render(value, "  "))
    first_indent = re.search(r'[\r\n]([ \t]+)"', plain)
    step = first_indent[1] if first_indent else "  "
    start, end = len(plain) - len(plain.lstrip()), len(plain.rstrip())
    spread = plain[start:end] == "{}" or splice.line_end(plain, start) < end
    for key in path:
        members = list(json_spans.members(plain, start))
        # Of duplicate keys the last one counts.
        if spans := [(value_start, value_end) for name, _, value_start, value_end in members if name == key]:
            start, end = spans[-1]
            continue
        if spread and not text[start + 1 : end - 1].strip(" "):
            gap = "\n" + splice.indent_at(text, start)
            return put(splice.replace(text, start + 1, end - 1, gap), path, value)
        item = _render(value, step if splice.on_own_line(text, end - 1) else None)
        last = (members[-1][1], members[-1][3]) if members else None
        return splice.add_item(
            text, (start, end - 1), last, item if isinstance(key, int) else f"{splice.scalar(key)}: {item}", step
        )
    lines = splice.indented(_render(value, step if spread else None), splice.indent_at(text, start))
    return splice.replace(text, start, end, lines.lstrip())


def _plain(text: str) -> str:
    """Comments and trailing commas become spaces, so every position stays."""
    for pattern in (_COMMENTS, _TRAILING_COMMAS):
        text = pattern.sub(lambda found: re.sub(r"[^\r\n]", " ", found[1]) if found[1] else found[0], text)
    return text


def _render(value: object, step: str | None) -> str:
    return json.dumps(value, indent=step, ensure_ascii=False)
