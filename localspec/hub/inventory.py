"""The models on this disk, and those that the catalogue offers. It uses no network."""

from dataclasses import dataclass
from pathlib import Path

from localspec.gguf.split_names import all_parts
from localspec.hub.catalogue import load_catalogue
from localspec.hub.fetch import converted_folder
from localspec.hub.installed import file_on_disk, source_of
from localspec.hub.receipts import fetched_files
from localspec.hub.side_files import is_drafter
from localspec.hub.sources import HubCheckpoint, Source, is_gguf_name


@dataclass(frozen=True)
class Listed:
    name: str  # as the commands take it
    path: Path | None  # None if it is not on this disk
    size_bytes: int | None
    drafter: bool


def list_models() -> list[Listed]:
    """The catalogue's entries, then whatever else localspec has fetched or converted."""
    entries = load_catalogue().entries
    listed = [_listed(name, entry.source) for name, entry in entries.items()]
    checkpoints = {
        each.source.repo.id: name for name, each in entries.items() if isinstance(each.source, HubCheckpoint)
    }
    others = [f"{repo.id}:{name}" for repo, name in fetched_files() if is_gguf_name(name)]
    for path in sorted(converted_folder().glob("*/*.gguf")):
        repo_id, _, weight_type = f"{path.parent.name}/{path.stem.partition('@')[0]}".rpartition("-")
        others.append(f"{checkpoints.get(repo_id, repo_id)}:{weight_type}")
    for name in others:
        source = source_of(name)
        if source and (other := _listed(name, source)).path and all(other.path != each.path for each in listed):
            listed.append(other)
    return listed


def _listed(name: str, source: Source) -> Listed:
    if (path := file_on_disk(source)) is None:
        return Listed(name, None, None, is_drafter(source))
    parts = map(path.with_name, all_parts(path.name))
    return Listed(name, path, sum(part.stat().st_size for part in parts if part.exists()), is_drafter(source))
