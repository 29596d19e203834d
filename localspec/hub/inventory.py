"""The models on this disk, and those that the catalogue offers. It uses no network, and reads no model's file."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.gguf.split_names import all_parts
from localspec.hub.cache import cache_folder
from localspec.hub.catalogue import Entry, load_catalogue
from localspec.hub.fetch import converted_folder
from localspec.hub.installed import file_on_disk
from localspec.hub.installed_mmproj import sure_mmproj
from localspec.hub.mmproj_names import is_mmproj
from localspec.hub.other_runners.found import Warn
from localspec.hub.other_runners.llama_cpp import SHARED_CACHE
from localspec.hub.other_runners.search import Others, find_others, owner_of
from localspec.hub.receipts import fetched_files, was_fetched
from localspec.hub.resolve import look_up
from localspec.hub.side_files import is_drafter
from localspec.hub.sources import HubCheckpoint, Source, file_name, is_gguf_name


@dataclass(frozen=True)
class Listed:
    name: str  # as the commands take it
    path: Path | None  # None if it is not on this disk
    size_bytes: int | None
    drafter: bool
    origin: str
    entry: Entry
    mmproj: Path | None  # of a model that is on this disk
    mmproj_size_bytes: int | None


def list_models(warn: Warn = lambda _: None) -> list[Listed]:
    """The catalogue's entries, then whatever else localspec has fetched or converted, then other runners' models."""
    entries, others = load_catalogue().entries, find_others(warn)
    listed = [_listed(name, entry, others) for name, entry in entries.items() if not is_mmproj(file_name(entry.source))]
    for name in _own_names(entries):
        if (own := _named(name, others)) and own.path and all(own.path != each.path for each in listed):
            listed.append(own)
    for found in others:
        if found.refusal:
            warn(f"{found.owner}'s {found.name} is left out. It {found.refusal}.")
        elif found.owner != SHARED_CACHE or all(found.path != each.path for each in listed):
            # Where two runners have a model of one name, that name means only one of the files.
            rows = (_named(name, others) for name in (found.name, *found.aliases, str(found.path)))
            if (row := next((row for row in rows if row and row.path == found.path), None)) and row not in listed:
                listed.append(row)
    return listed


def origin_of(source: Source, path: Path | None, others: Others) -> str:
    """Who put the file on this disk, or else where it would come from."""
    if path is None:
        return "file" if isinstance(source, Path) else "hub"
    if path.is_relative_to(cache_folder()):
        return "localspec" if was_fetched(path.resolve()) else SHARED_CACHE
    return "localspec" if path.is_relative_to(converted_folder()) else owner_of(path, others) or "file"


def _own_names(entries: Mapping[str, Entry]) -> Iterator[str]:
    checkpoints = {
        each.source.repo.id: name for name, each in entries.items() if isinstance(each.source, HubCheckpoint)
    }
    yield from (f"{repo.id}:{name}" for repo, name in fetched_files() if is_gguf_name(name) and not is_mmproj(name))
    for path in sorted(converted_folder().glob("*/*.gguf")):
        if is_mmproj(path.name):
            continue
        name, _, weight_type = path.stem.rpartition("-")  # NAME[@REVISION]-TYPE
        repo_id = f"{path.parent.name}/{name.partition('@')[0]}"
        yield f"{checkpoints.get(repo_id, repo_id)}:{weight_type}"


def _named(name: str, others: Others) -> Listed | None:
    try:
        return _listed(name, look_up(name, others)[1], others)
    except LocalspecError:
        return None


def _listed(name: str, entry: Entry, others: Others) -> Listed:
    source = entry.source
    path, size = file_on_disk(source, others), None
    if path:
        size = 0
        for part in all_parts(path.name):
            with suppress(OSError):  # loading names the part that is missing
                size += path.with_name(part).stat().st_size
    drafter = is_drafter(path or source)
    tower = sure_mmproj(entry, path, others) if path and not drafter else None
    tower_size = tower.stat().st_size if tower else None
    return Listed(name, path, size, drafter, origin_of(source, path, others), entry, tower, tower_size)
