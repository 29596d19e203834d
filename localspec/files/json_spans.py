"""The spans of the values in a JSON text, for editing it in place."""

import json
import re
from collections.abc import Iterator

_TOKEN_START = re.compile(r"[^\s,:]")
_DECODER = json.JSONDecoder()


def members(text: str, opening: int) -> Iterator[tuple[str | int, int, int, int]]:
    """Of the valid object or array at `opening`: each member's key or index, its start, and its value's span."""

    def next_token(position: int) -> int:
        return next(_TOKEN_START.finditer(text, position)).start()

    index, end = 0, opening + 1
    while text[start := next_token(end)] not in "]}":
        key, end = _DECODER.raw_decode(text, start) if text[opening] == "{" else (index, start)
        value_start = next_token(end)
        _, end = _DECODER.raw_decode(text, value_start)
        yield key, start, value_start, end
        index += 1
