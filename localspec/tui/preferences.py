"""What the chat remembers between runs, besides conversations."""

import os
from pathlib import Path
from typing import Any, Literal

import platformdirs
from pydantic_core import core_schema as cs

from localspec.errors import LocalspecError
from localspec.files.validation import table
from localspec.files.versioned import VersionError, read_versioned, write_versioned

Name = Literal["model", "theme"]

_VERSION = 1
_PREFERENCES = table(
    {"model": cs.str_schema(), "theme": cs.str_schema(), "paths": cs.list_schema(cs.str_schema())}, closed=False
)
_MOST_PATHS = 20


def recall(name: Name) -> str | None:
    return (_read() or {}).get(name)


def model_paths() -> list[str]:
    """The files that were loaded by their paths and are still there, the latest first."""
    return [path for path in (_read() or {}).get("paths", ()) if os.path.isfile(path)]  # noqa: PTH113 (it never raises)


def remember(name: Name, value: str) -> None:
    if (known := _read()) is None:
        return
    changed: dict[str, Any] = known | {name: value}
    if name == "model" and value.startswith("/"):
        changed["paths"] = list(dict.fromkeys([value, *known.get("paths", ())]))[:_MOST_PATHS]
    if changed != known:
        try:
            write_versioned(_path(), _VERSION, changed)
        except LocalspecError as error:
            raise LocalspecError(f"The next chat will not remember this {name}. {error}") from None


def starting_theme() -> str:
    if (theme := recall("theme")) in ("dark", "light"):
        return theme
    return "light" if os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15") else "dark"


def _path() -> Path:
    return platformdirs.user_data_path("localspec") / "chat.json"


def _read() -> dict[str, Any] | None:
    """None for a later version's file, which must be left as it is."""
    try:
        return dict(read_versioned(_path(), _VERSION, _PREFERENCES))
    except (OSError, ValueError) as error:
        return None if isinstance(error, VersionError) else {}
