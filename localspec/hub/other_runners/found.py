"""A model in another runner's folder, and the reading of folders that may be absent, closed or half written."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.gguf.split_names import all_parts
from localspec.hub.catalogue import Entry
from localspec.hub.repo_files import weight_type_of
from localspec.hub.sources import is_gguf_name

Warn = Callable[[str], None]

_NEVER_RUN = re.compile(r"^(dspark-|eagle3-|downloading_)|mmproj|imatrix\.gguf|^imatrix", re.IGNORECASE)
_LARGEST_SETTINGS = 1 << 22


@dataclass(frozen=True)
class Found:
    name: str
    owner: str
    path: Path
    aliases: tuple[str, ...] = ()
    repo: str = ""  # on the hub, if that is where it came from
    file: str = ""  # its name there
    read_entry: Callable[[], Entry] | None = None  # where the owner keeps settings for it
    refusal: str = ""  # why it cannot be run, after its name
    mmproj: Path | None = None  # where the owner says which vision tower is its


def children(folder: Path, warn: Warn) -> list[Path]:
    """Without hidden ones."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return []
    except OSError as error:
        warn(f"{folder} is left out: {error.strerror}.")
        return []


def descendants(folder: Path, depth: int, warn: Warn) -> list[Path]:
    """What lies exactly that many levels down."""
    paths = [folder]
    for _ in range(depth):
        paths = [child for path in paths for child in children(path, warn)]
    return paths


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's method raises for a closed folder)


def read_text(path: Path) -> str:
    """Empty for a file that is absent or unreadable."""
    try:
        small = is_file(path) and path.stat().st_size <= _LARGEST_SETTINGS
        return path.read_text(errors="replace") if small else ""
    except OSError:
        return ""


def read_object(path: Path) -> dict[str, Any]:
    """Empty for a file that holds no JSON object."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def named_folder(text: object) -> list[Path]:
    """The folder that a variable or a setting names, if it does."""
    if not (isinstance(text, str) and text.strip() and "\0" not in text):
        return []
    return [Path(os.path.expanduser(text.strip())).absolute()]  # noqa: PTH111 (Path's method may raise)


def is_whole_model(path: Path) -> bool:
    """True of a split model's first part only, and only once the others are there."""
    if not is_gguf_name(path.name) or _NEVER_RUN.search(path.name):
        return False
    parts = all_parts(path.name)
    return parts[0] == path.name and all(is_file(path.with_name(part)) for part in parts)


def models_under(folder: Path, warn: Warn) -> Iterator[tuple[str, Path]]:
    """Each with its name in the repository that `folder` mirrors."""
    for path in children(folder, warn):
        for each in filter(is_whole_model, [path, *children(path, warn)]):
            yield each.relative_to(folder).as_posix(), each


def from_repo(owner: str, repo: str, files: Iterable[tuple[str, Path]]) -> Iterator[Found]:
    """Each is named by its weight type, unless it shares that with another."""
    by_type: defaultdict[str | None, list[tuple[str, Path]]] = defaultdict(list)
    for file, path in files:
        by_type[weight_type_of(file)].append((file, path))
    for weight_type, alike in by_type.items():
        for file, path in alike:
            yield Found(
                f"{repo}:{weight_type if weight_type and len(alike) == 1 else file}", owner, path, (), repo, file
            )
