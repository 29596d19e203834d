"""Reads a text file that the user names."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from localspec.conversations.records import Attachment
from localspec.errors import LocalspecError
from localspec.files.disk import read_error
from localspec.files.text import decode_text

_LARGEST_BYTES = 4_000_000  # about a million tokens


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
        raise read_error(path, error) from None
    if len(content) > _LARGEST_BYTES:
        raise LocalspecError(f"{path} is over {_LARGEST_BYTES // 10**6} MB, more than a context holds. Attach a part.")
    try:
        text = decode_text(content)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise LocalspecError(f"{path} is not UTF-8 text. If it is text, save it as UTF-8.")
    if not text.strip():
        raise LocalspecError(f"{path} is empty.")
    return Attachment(os.fsencode(path.name).decode(errors="replace"), text)
