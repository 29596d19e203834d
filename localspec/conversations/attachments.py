"""Reads a text file that the user names."""

import codecs
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from localspec.conversations.records import Attachment
from localspec.errors import LocalspecError

_LARGEST_BYTES = 4_000_000  # about a million tokens
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def typed_path(text: str) -> Path:
    """A path as typed, or as a terminal pastes a dropped file: in quotes, with backslashes, or as a URL."""
    text = text.strip()
    if text.startswith("file:///"):
        return Path(unquote(text.removeprefix("file://")))
    if not os.path.lexists(text) and (text.startswith(("'", '"')) or "\\" in text):
        with suppress(ValueError):
            (text,) = shlex.split(text)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (unlike Path's method, it never raises)


def read_attachment(path: Path) -> Attachment:
    try:
        if path.exists() and not path.is_file():
            raise LocalspecError(f"{path} is not a plain file. Name a text file.")
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise LocalspecError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _LARGEST_BYTES:
        raise LocalspecError(f"{path} is over {_LARGEST_BYTES // 10**6} MB, more than a context holds. Attach a part.")
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise LocalspecError(f"{path} is not UTF-8 text. If it is text, save it as UTF-8.")
    if not text.strip():
        raise LocalspecError(f"{path} is empty.")
    return Attachment(os.fsencode(path.name).decode(errors="replace"), re.sub(r"\r\n?", "\n", text))
