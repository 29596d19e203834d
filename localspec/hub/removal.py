"""Deletes a model's files, but only those that localspec fetched or made."""

import fcntl
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.gguf.conversion_types import CONVERSION_TYPES
from localspec.hub.answers import recall_answer
from localspec.hub.cache import (
    PARTIAL_SUFFIX,
    cached_gguf,
    cached_snapshots,
    download_lock,
    place_in_cache,
    repo_folder,
)
from localspec.hub.catalogue import Entry
from localspec.hub.fetch import conversion_of, converted_folder, converted_path
from localspec.hub.installed import file_on_disk
from localspec.hub.installed_mmproj import sure_mmproj
from localspec.hub.inventory import list_models
from localspec.hub.mmproj_names import is_mmproj
from localspec.hub.other_runners.llama_cpp import SHARED_CACHE
from localspec.hub.other_runners.ollama import OLLAMA
from localspec.hub.other_runners.search import find_others
from localspec.hub.receipts import receipt_path, was_fetched
from localspec.hub.repo_files import CHECKPOINT_SETTINGS, WEIGHTS_INDEX, gguf_parts
from localspec.hub.resolve import look_up
from localspec.hub.side_files import is_drafter
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo


@dataclass(frozen=True)
class ModelFile:
    path: Path  # in the snapshot, not among the blobs
    size_bytes: int
    to_delete: tuple[Path, ...] = ()  # with its links and its receipt; empty if it is not localspec's

    def delete(self) -> None:
        for path in self.to_delete:
            path.unlink(missing_ok=True)


def files_of(name: str) -> list[ModelFile]:
    """The model's files, without drafters, which other models may share. At least one of the files is localspec's."""
    name, entry = look_up(name)
    source = entry.source
    if isinstance(source, Path):
        _refuse_if_anothers(name, source)
        raise LocalspecError(f"{source} was named by its path, and localspec deletes no such file. Delete it yourself.")
    if isinstance(source, HubGguf) and (answer := recall_answer(source)) and not cached_gguf(source):
        files = [*_ggufs(HubGguf(source.repo, answer.file))]
    else:
        files = [*_ggufs(source)] if isinstance(source, HubGguf) else []
    checkpoint = conversion_of(source) if isinstance(source, HubGguf) else source
    if not files and checkpoint.weight_type in CONVERSION_TYPES:
        files += _converted(checkpoint)
    if not files and (path := file_on_disk(source)):
        _refuse_if_anothers(name, path)
    files += _unfinished(source.repo)
    if not files:
        raise LocalspecError(f"{name} is not on this disk. 'localspec list' shows what is.")
    if not any(file.to_delete for file in files):
        raise LocalspecError(
            f"localspec did not fetch {files[0].path}, so it is left alone.\n"
            f"To delete the whole repository from the cache, run: hf cache rm model/{source.repo.id}"
        )
    files += _mmproj(entry, {file.path.resolve() for file in files if file.to_delete})
    return list({file.path.resolve(): file for file in files}.values())


def _mmproj(entry: Entry, going: set[Path]) -> Iterator[ModelFile]:
    """The vision tower is deleted with the last model that uses it."""
    path = file_on_disk(entry.source, others := find_others())
    if not path or is_drafter(path) or is_mmproj(path.name) or not (tower := sure_mmproj(entry, path, others)):
        return
    users = [each.path for each in list_models() if each.mmproj and each.mmproj.samefile(tower)]
    if all(user and user.resolve() in going for user in users):
        if cached := place_in_cache(tower):
            yield _cached(cached[0], repo_folder(cached[0]) / "snapshots" / cached[1], cached[2])
        else:
            own = tower.is_relative_to(converted_folder()) and not tower.is_symlink()
            yield ModelFile(tower, tower.stat().st_size, (tower,) if own else ())


def _refuse_if_anothers(name: str, path: Path) -> None:
    if found := next((each for each in find_others() if each.path == path), None):
        owner = f"the {SHARED_CACHE}" if found.owner == SHARED_CACHE else found.owner
        cure = f"run: ollama rm {found.name}" if found.owner == OLLAMA else f"remove {path} yourself."
        raise LocalspecError(f"{name} belongs to {owner}, so it is left alone.\nTo delete it, {cure}")


def _ggufs(source: HubGguf) -> Iterator[ModelFile]:
    for snapshot, names in cached_snapshots(source.repo):
        yield from (_cached(source.repo, snapshot, part) for part in gguf_parts(source, names) if part in names)


def _converted(source: HubCheckpoint) -> Iterator[ModelFile]:
    """The checkpoint is deleted with the last GGUF that was converted from it."""
    path = converted_path(source)
    if path.is_file():
        yield ModelFile(path, path.stat().st_size, () if path.is_symlink() else (path,))
    others = (converted_path(HubCheckpoint(source.repo, each)) for each in CONVERSION_TYPES)
    if not any(other.exists() for other in others if other != path):
        for snapshot, names in cached_snapshots(source.repo):
            for name in sorted(names):
                if name in (*CHECKPOINT_SETTINGS, WEIGHTS_INDEX) or name.endswith(".safetensors"):
                    yield _cached(source.repo, snapshot, name)


def _cached(repo: Repo, snapshot: Path, name: str) -> ModelFile:
    """Snapshots hold links to blobs. A blob that is also linked under another name is another file's too."""
    path, folder = snapshot / name, repo_folder(repo)
    content = path.resolve()
    blob = folder / "blobs" / content.name
    links = [link for link in folder.glob("snapshots/**/*") if link.is_symlink() and link.resolve() == content]
    alone = all(link.name == path.name for link in links)
    own = alone and path in links and blob.resolve() == content and not blob.is_symlink() and was_fetched(blob)
    return ModelFile(path, path.stat().st_size, (*links, blob, receipt_path(blob)) if own else ())


def _unfinished(repo: Repo) -> Iterator[ModelFile]:
    for path in repo_folder(repo).glob(f"blobs/*{PARTIAL_SUFFIX}"):
        lock_path = download_lock(path.name.removesuffix(PARTIAL_SUFFIX))
        with suppress(OSError), lock_path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails for a download that is under way
            yield ModelFile(path, path.stat().st_size, (path,))
