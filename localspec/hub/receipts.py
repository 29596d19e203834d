"""Which files in the hub's cache localspec itself downloaded. Other tools share that cache."""

from pathlib import Path
from typing import Any

import platformdirs
from pydantic_core import core_schema as cs

from localspec.files.validation import table
from localspec.files.versioned import read_versioned, write_versioned
from localspec.hub.sources import Repo

_VERSION = 1
_RECEIPT = table({"repo": cs.str_schema(), "file": cs.str_schema(), "stamp": cs.list_schema()}, required=True)


def write_receipt(blob: Path, content: Path, repo: Repo, name: str) -> None:
    """`content` is about to become `blob`."""
    write_versioned(receipt_path(blob), _VERSION, {"repo": repo.id, "file": name, "stamp": _stamp(content)})


def receipt_path(blob: Path) -> Path:
    return _folder() / blob.parents[1].name / f"{blob.name}.json"


def was_fetched(blob: Path) -> bool:
    """A file that another tool has since fetched again has another stamp."""
    return blob.is_file() and _read(receipt_path(blob)).get("stamp") == _stamp(blob)


def fetched_files() -> list[tuple[Repo, str]]:
    """Some may have been deleted since."""
    receipts = filter(None, map(_read, sorted(_folder().glob("*/*.json"))))
    return [(Repo(receipt["repo"]), receipt["file"]) for receipt in receipts]


def _folder() -> Path:
    return platformdirs.user_data_path("localspec") / "fetched"


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _read(path: Path) -> Any:
    try:
        return read_versioned(path, _VERSION, _RECEIPT)
    except (OSError, ValueError):  # without a valid receipt, the blob is never deleted
        return {}
