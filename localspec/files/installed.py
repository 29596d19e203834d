"""Which of the catalogue's models are on this disk. It uses no network, and converts nothing."""

import re
from collections.abc import Mapping
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.files.catalogue import Entry, load_catalogue
from localspec.files.fetch import converted_path
from localspec.files.hub_cache import cached_names, cached_snapshots
from localspec.files.repo_files import gguf_parts
from localspec.files.sources import HubCheckpoint, HubGguf, Repo, Source, is_repo_id, looks_like_path

_DRAFTER_FILE = re.compile(r"^mtp-|dflash", re.IGNORECASE)
_BUILT_IN_DRAFTERS = ("lookup", "mtp")


def installed_models(*, with_drafts: bool) -> list[str]:
    """Those that can run by themselves. `with_drafts`: the drafters that an entry names must be here too."""
    entries = load_catalogue().entries
    return [name for name, entry in entries.items() if _is_ready(entry, entries, with_drafts)]


def is_installed(name: str, *, with_drafts: bool) -> bool:
    entries = load_catalogue().entries
    return name in entries and _is_ready(entries[name], entries, with_drafts)


def file_on_disk(source: Source) -> Path | None:
    try:
        if isinstance(source, HubGguf):
            for snapshot in cached_snapshots(source.repo):
                names = cached_names(snapshot)
                if (parts := gguf_parts(source, names)) and names.issuperset(parts):
                    return snapshot / parts[0]
            source = HubCheckpoint(source.repo, source.wanted.upper())
        path = source if isinstance(source, Path) else converted_path(source)
        return path if path.is_file() else None
    except (LocalspecError, OSError):  # ambiguous or unreadable: loading it by name tells the user so
        return None


def _is_ready(entry: Entry, entries: Mapping[str, Entry], with_drafts: bool) -> bool:
    path = file_on_disk(entry.source)
    if path is None or _DRAFTER_FILE.search(path.name):
        return False
    drafts = [_draft_source(name, entries) for name in entry.drafts if with_drafts and name not in _BUILT_IN_DRAFTERS]
    return all(source and file_on_disk(source) for source in drafts)


def _draft_source(name: str, entries: Mapping[str, Entry]) -> Source | None:
    base, _, wanted = name.partition(":")
    if entry := entries.get(base.lower()):
        return HubGguf(entry.source.repo, wanted) if wanted and not isinstance(entry.source, Path) else entry.source
    if looks_like_path(name):
        return Path(name)
    return HubGguf(Repo(base), wanted) if is_repo_id(base) else None
