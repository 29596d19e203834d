"""Whether a model is on this disk. It uses no network, and converts nothing."""

from pathlib import Path

from localspec.errors import LocalspecError
from localspec.hub.catalogue import load_catalogue
from localspec.hub.fetch import conversion_of, converted_path, gguf_on_disk
from localspec.hub.mmproj_names import is_mmproj
from localspec.hub.other_runners.llama_cpp import SHARED_CACHE
from localspec.hub.other_runners.search import Others, find_others
from localspec.hub.resolve import look_up, look_up_name
from localspec.hub.side_files import is_drafter
from localspec.hub.sources import HubGguf, Source

BUILT_IN_DRAFTERS = ("lookup", "mtp")


def installed_models() -> list[str]:
    """The catalogue's models that are on disk, then those of other runners, without drafters."""
    others = find_others()
    paths = {name: file_on_disk(entry.source, others) for name, entry in load_catalogue().entries.items()}
    for each in others:
        if not (each.refusal or (each.owner == SHARED_CACHE and each.path in paths.values())):
            paths.setdefault(each.name, each.path)
    return [name for name, path in paths.items() if path and _is_model(path)]


def is_installed(name: str) -> bool:
    """Whether the name loads a model with no download. A path is no such name."""
    others = find_others()
    try:
        found = look_up_name(name, others)
    except LocalspecError:
        return False
    path = found and file_on_disk(found[1].source, others)
    return path is not None and _is_model(path)


def _is_model(path: Path) -> bool:
    return not (is_drafter(path) or is_mmproj(path.name))


def file_on_disk(source: Source, others: Others | None = None) -> Path | None:
    try:
        if isinstance(source, HubGguf):
            if found := gguf_on_disk(source, find_others() if others is None else others):
                return found
            source = conversion_of(source)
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
