"""What the chat remembers between runs, besides conversations."""

import json
import os
from pathlib import Path
from typing import Literal

import platformdirs

from localspec.errors import LocalspecError
from localspec.files.replace import replace_file

Name = Literal["model", "theme"]

_VERSION = 1


def recall(name: Name) -> str | None:
    value = _read().get(name)
    return value if isinstance(value, str) else None


def remember(name: Name, value: str) -> None:
    """A later version's file is left as it is."""
    if (known := _read()).get(name) != value and known.get("version", _VERSION) == _VERSION:
        try:
            replace_file(_path(), json.dumps(known | {"version": _VERSION, name: value}).encode() + b"\n")
        except LocalspecError as error:
            raise LocalspecError(f"The next chat will not remember this {name}. {error}") from None


def starting_theme() -> str:
    if (theme := recall("theme")) in ("dark", "light"):
        return theme
    return "light" if os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15") else "dark"


def _path() -> Path:
    return platformdirs.user_data_path("localspec") / "chat.json"


def _read() -> dict[str, object]:
    try:
        return dict(json.loads(_path().read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
