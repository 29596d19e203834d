"""Small JSON files that carry their format's version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import core_schema as cs

from localspec.files.replace import replace_file
from localspec.files.validation import table, validate


class VersionError(ValueError):
    """Another version of localspec wrote the file."""


def read_versioned(path: Path, version: int, schema: cs.CoreSchema, *, oldest: int | None = None) -> Any:
    """The file's other keys, validated. Raises OSError, or ValueError for a file that is damaged.

    The schema also fits the versions from `oldest` on.
    """
    try:
        content = validate(
            table({"version": cs.int_schema()}, required=True, closed=False), json.loads(path.read_bytes())
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not (oldest or version) <= (found := content.pop("version")) <= version:
        raise VersionError(f"it has version {found}, and this localspec reads {version}")
    return validate(schema, content)


def write_versioned(path: Path, version: int, content: Mapping[str, object]) -> None:
    replace_file(path, json.dumps({"version": version, **content}, indent=2).encode() + b"\n")
