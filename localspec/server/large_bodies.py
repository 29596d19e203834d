"""What lets a body exceed the limit on text: its files are parsed apart, and all such bodies share a budget."""

import gc
import json
import re
import weakref
from collections import deque
from collections.abc import Iterator

from localspec.engine.requests import Image
from localspec.server.errors import ApiError
from localspec.server.settings import MAX_HELD_BYTES, MAX_TEXT_BYTES

# Text has its quotes escaped, so this is never inside a string.
_FILE = re.compile(rb'"(?:url|image_url|data|file_data|file_url)"\s{0,99}:\s{0,99}(?="[^"]{1024})')
_WIDE_ESCAPE = re.compile(rb"\\u(?!00[0-7])")

_shares: weakref.WeakSet["Share"] = weakref.WeakSet()


class Share:
    """A body's part of the budget. It lasts while the body is read, and then as long as any of its images."""

    size = 0

    def grow(self, size: int) -> None:
        if size <= max(MAX_TEXT_BYTES, self.size):
            return
        if not self._has_room(size):
            gc.collect()  # a request that has failed lingers in its error's frames
            if not self._has_room(size):
                message = f"Large requests may hold {MAX_HELD_BYTES >> 20} MiB in all. Try again later."
                raise ApiError(429, message, code="queue_full")
        self.size = size
        _shares.add(self)

    def pass_to(self, result: object) -> None:
        """`result` is all that is kept of the body. Only now is it known which of its files are images."""
        text_bytes = 0
        for leaf in _leaves(result, set()):
            if isinstance(leaf, Image):
                weakref.finalize(leaf, lambda _: None, self)
            else:
                text_bytes += len(text) if (text := str(leaf)).isascii() else len(text.encode())
        _require_little_text(text_bytes)

    def _has_room(self, size: int) -> bool:
        return size + sum(each.size for each in _shares if each is not self) <= MAX_HELD_BYTES


def lift_files(data: bytes | bytearray) -> tuple[bytearray, deque[str]]:
    """The JSON with NaN in place of each long ASCII string where a file may stand, and those strings.

    Parsed whole, a body would keep the GIL all the while, and one emoji would make each of its characters four bytes.
    """
    rest, files, start, searched = bytearray(), deque[str](), 0, 0
    while found := _FILE.search(data, searched, start + MAX_TEXT_BYTES - len(rest)):
        searched = data.find(b'"', found.end() + 1) + 1 or len(data)
        if (file := _ascii_string(data, found.end(), searched)) is not None:
            rest += data[start : found.end()] + b"NaN"
            files.append(file)
            start = searched
    _require_little_text(len(rest) + len(data) - start)
    return rest + data[start:], files


def _ascii_string(data: bytes | bytearray, start: int, end: int) -> str | None:
    has_escapes = data.find(b"\\", start, end) >= 0
    if has_escapes and _WIDE_ESCAPE.search(data, start, end):
        return None
    try:
        return str(json.loads(str(memoryview(data)[start:end], "ascii")))
    except ValueError:
        return None


def _leaves(value: object, seen: set[int]) -> Iterator[Image | str | int | float]:
    if isinstance(value, Image | str | int | float):
        yield value
    elif id(value) not in seen and not callable(value):
        seen.add(id(value))  # a request's choices share its prompt
        members = getattr(value, "__dict__", value)
        if isinstance(members, dict):
            members = [*members, *members.values()]
        for member in members if isinstance(members, list | tuple) else ():
            yield from _leaves(member, seen)


def _require_little_text(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise ApiError(413, f"Without its images, the request is larger than {MAX_TEXT_BYTES >> 20} MiB. Shorten it.")
