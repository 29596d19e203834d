"""From what a user calls a model to a GGUF file on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.files.disk import read_error
from localspec.files.suggestions import suggest
from localspec.gguf.conversion_types import conversion_type
from localspec.gguf.split_names import parse_split_name
from localspec.hub.addresses import parse_address
from localspec.hub.catalogue import Entry, load_catalogue
from localspec.hub.fetch import Report, Stage, fetch_converted, fetch_gguf, gguf_on_disk
from localspec.hub.other_runners.search import Others, find_others, named
from localspec.hub.side_files import side_drafters
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo, is_address, is_repo_id, looks_like_path

Progress = Callable[[Stage, str, int, int], None]  # the model's name with any remark, bytes done, and their total


@dataclass(frozen=True, kw_only=True)
class ResolvedModel(Entry):
    """An entry whose file is on disk."""

    name: str
    path: Path


def resolve_model(name: str, progress: Progress = lambda *_: None) -> ResolvedModel:
    """Takes any name that docs/models.md lists. Downloads and converts what is missing."""
    name, entry = look_up(name)
    report = reporting(name, progress)
    try:
        match entry.source:
            case HubGguf():
                path = fetch_gguf(entry.source, report)
            case HubCheckpoint():
                path = fetch_converted(entry.source, report)
            case Path():
                path = _existing_file(entry.source)
    except (PermissionError, NotADirectoryError) as error:
        raise read_error(error.filename, error) from None
    return ResolvedModel(**vars(entry), name=name, path=path)


def reporting(name: str, progress: Progress) -> Report:
    return lambda stage, done, total, remark: progress(stage, f"{name} ({remark})" if remark else name, done, total)


def look_up(name: str, others: Others | None = None) -> tuple[str, Entry]:
    """The name to show for the model, and its entry. `others` spares a search of the other runners' folders."""
    if not looks_like_path(name) or name.partition(":")[0].lower() in load_catalogue().entries:
        others = find_others() if others is None else others
        if found := look_up_name(name, others):
            return found
    # Unlike Path's methods, these two never raise, whatever the user typed.
    expanded = os.path.expanduser(name)  # noqa: PTH111
    if looks_like_path(name) or os.path.exists(expanded):  # noqa: PTH110
        path = Path(expanded).absolute()
        split = parse_split_name(path.name)
        return split.stem if split else path.stem, Entry(path, side_drafters(path))
    if entry := load_catalogue().aliased(name, patterns=False):  # a pattern would take every mistyped name
        return look_up(entry, others)
    base = name.partition(":")[0]
    if is_repo_id(base):
        raise LocalspecError(
            f"There is no file {base}. For a repository, add a weight type, as in {base}:Q8_0, or write hf.co/{base}."
        )
    known = [*load_catalogue().entries, *(each.name for each in others or () if not each.refusal)]
    raise LocalspecError(
        f"There is no model called {name!r}. {suggest(name, known)}\n"
        "A path or hf.co/owner/repo:TYPE also names a model."
    )


def portable_name(name: str) -> str:
    """A name for the same model in any working folder: a path is made absolute."""
    source = look_up(name)[1].source
    return str(source) if source == Path(os.path.expanduser(name)).absolute() else name  # noqa: PTH111


def look_up_name(name: str, others: Others) -> tuple[str, Entry] | None:
    """Like `look_up`, but it never takes a path."""
    entries = load_catalogue().entries
    base, colon, wanted = name.partition(":")
    if name.lower() in entries:
        return name.lower(), entries[name.lower()]
    shown, source = parse_address(name) if is_address(name) else (name, None)
    if found := named(name, others) or named(shown, others):
        if found.refusal:
            raise LocalspecError(f"{found.owner}'s {found.name} {found.refusal}.")
        return found.name, found.read_entry() if found.read_entry else Entry(found.path, side_drafters(found.path))
    if colon and (entry := entries.get(base.lower())):
        return f"{base.lower()}:{wanted}", replace(_with_type(entry, base, wanted), size_bytes=None)
    if source is None:
        if not (is_repo_id(base) and wanted):
            return None
        source = HubGguf(Repo(base), wanted)
    with suppress(LocalspecError, OSError):  # ambiguous or unreadable: fetching it reports that
        if path := gguf_on_disk(source, others):
            return shown, Entry(source, side_drafters(path))
    return shown, Entry(source)


def _with_type(entry: Entry, name: str, wanted: str) -> Entry:
    if isinstance(entry.source, Path):
        raise LocalspecError(f"{name} is a local file, so it has only one weight type. Leave out :{wanted}.")
    if not wanted:
        raise LocalspecError(f"{name}: lacks a weight type. Add one after the colon, or leave the colon out.")
    if isinstance(entry.source, HubCheckpoint):
        return replace(entry, source=HubCheckpoint(entry.source.repo, conversion_type(wanted)))
    return replace(entry, source=HubGguf(entry.source.repo, wanted))


def _existing_file(path: Path) -> Path:
    if not os.path.exists(path):  # noqa: PTH110
        raise LocalspecError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise LocalspecError(f"{path} is a folder. Name a .gguf file, or run `localspec convert` on a checkpoint.")
    return path
