"""Which files in the hub's cache localspec itself downloaded. Other tools share that cache."""

import json
from pathlib import Path

import platformdirs

from localspec.files.replace import replace_file
from localspec.hub.sources import Repo

_VERSION = 1


def write_receipt(blob: Path, content: Path, repo: Repo, name: str) -> None:
    """`content` is about to become `blob`."""
    receipt = {"version": _VERSION, "repo": repo.id, "file": name, "stamp": _stamp(content)}
    replace_file(receipt_path(blob), json.dumps(receipt).encode() + b"\n")


def receipt_path(blob: Path) -> Path:
    return _folder() / blob.parents[1].name / f"{blob.name}.json"


def was_fetched(blob: Path) -> bool:
    """A file that another tool has since fetched again has another stamp."""
    return blob.is_file() and _read(receipt_path(blob)).get("stamp") == _stamp(blob)


def fetched_files() -> list[tuple[Repo, str]]:
    """Some may be gone since."""
    receipts = filter(None, map(_read, sorted(_folder().glob("*/*.json"))))
    return [(Repo(str(receipt.get("repo"))), str(receipt.get("file"))) for receipt in receipts]


def _folder() -> Path:
    return platformdirs.user_data_path("localspec") / "fetched"


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _read(path: Path) -> dict[str, object]:
    try:
        receipt = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return receipt if receipt.get("version") == _VERSION else {}
