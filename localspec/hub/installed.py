"""Whether a model is on this disk. It uses no network, and converts nothing."""

from pathlib import Path

from localspec.errors import LocalspecError
from localspec.hub.cache import cached_gguf
from localspec.hub.catalogue import load_catalogue
from localspec.hub.fetch import converted_path
from localspec.hub.resolve import look_up
from localspec.hub.side_files import is_drafter
from localspec.hub.sources import HubCheckpoint, HubGguf, Source

BUILT_IN_DRAFTERS = ("lookup", "mtp")


def installed_models() -> list[str]:
    """The catalogue's models that are on disk, without drafters."""
    return [name for name, entry in load_catalogue().entries.items() if _is_ready(entry.source)]


def is_installed(name: str) -> bool:
    """Takes a catalogue name, with or without its :TYPE."""
    source = source_of(name) if name.partition(":")[0] in load_catalogue().entries else None
    return source is not None and _is_ready(source)


def file_on_disk(source: Source) -> Path | None:
    try:
        if isinstance(source, HubGguf):
            if cached := cached_gguf(source):
                return cached
            source = HubCheckpoint(source.repo, source.wanted.upper())
        path = source if isinstance(source, Path) else converted_path(source)
        return path if path.is_file() else None
    except (LocalspecError, OSError):  # ambiguous or unreadable: loading it by name reports that
        return None


def source_of(name: str) -> Source | None:
    """None if `name` names no model."""
    try:
        return look_up(name)[1].source
    except LocalspecError:
        return None


def is_on_disk(name: str) -> bool:
    source = source_of(name)
    return bool(source and file_on_disk(source))


def _is_ready(source: Source) -> bool:
    path = file_on_disk(source)
    return path is not None and not is_drafter(path)
