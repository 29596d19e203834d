"""Where a model's vision tower is on this disk, or else whom to ask. It uses no network, and converts nothing."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.hub.answers import recall_answer, recall_mmproj
from localspec.hub.cache import cached_snapshots, place_in_cache
from localspec.hub.catalogue import Entry
from localspec.hub.fetch import conversion_of, converted_folder, converted_path
from localspec.hub.installed import file_on_disk
from localspec.hub.mmproj_names import is_mmproj, mmproj_in_folder, mmproj_in_repo, mmproj_name
from localspec.hub.other_runners.found import Found, children, is_file
from localspec.hub.other_runners.search import Others
from localspec.hub.repo_files import WEIGHT_TYPE
from localspec.hub.resolve import look_up
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo, is_gguf_name


def mmproj_on_disk(entry: Entry, path: Path | None, others: Others) -> Path | None:
    """`path` is the model's file, if that is here. A tower that may be another model's is an error."""
    if entry.mmproj:
        return None if entry.mmproj == "none" else named_on_disk(entry.mmproj, others)
    if checkpoint := converted_from(entry, path):
        return file_on_disk(converted_mmproj(checkpoint))
    if projector := next((each.mmproj for each in others if each.path == path and each.mmproj), None):
        return projector
    if not (home := _home(entry, path, others)):
        return _beside(path) if path else None
    files = _repo_files(home.repo, others)
    return files.get(mmproj_in_repo(home.wanted, files) or recall_mmproj(home) or "")


def sure_mmproj(entry: Entry, path: Path | None, others: Others) -> Path | None:
    """Loading says why one is in doubt."""
    with suppress(LocalspecError, OSError):
        return mmproj_on_disk(entry, path, others)
    return None


def named_on_disk(name: str, others: Others) -> Path | None:
    source = mmproj_source(name, others)
    return file_on_disk(source, others) or (
        _repo_files(source.repo, others).get(source.wanted) if isinstance(source, HubGguf) else None
    )


def mmproj_source(name: str, others: Others) -> Path | HubGguf:
    """A slip in the name must not download a whole model."""
    source = look_up(name, others)[1].source
    if isinstance(source, Path) or (isinstance(source, HubGguf) and (is_mmproj(source.wanted) or is_gguf_name(name))):
        return source
    raise LocalspecError(f"{name} names a model, and no vision tower. Name a file, as owner/repo:mmproj-F16.gguf.")


def mmproj_question(entry: Entry, path: Path | None, others: Others) -> HubGguf | None:
    """The tower that the entry names, or else the model whose tower to look for. None if the hub has no say."""
    source, home = entry.source, None if isinstance(entry.source, Path) else _home(entry, path, others)
    if not entry.mmproj:
        return HubGguf(source.repo, path.name) if path and not (home or isinstance(source, Path)) else home
    if entry.mmproj == "none" or isinstance(named := mmproj_source(entry.mmproj, others), Path):
        return None
    return replace(home, wanted=named.wanted) if home and named.repo == Repo(home.repo.id) else named


def converted_from(entry: Entry, path: Path | None) -> HubCheckpoint | None:
    if isinstance(entry.source, HubGguf) and path and path.is_relative_to(converted_folder()):
        return conversion_of(entry.source)
    return entry.source if isinstance(entry.source, HubCheckpoint) else None


def converted_mmproj(source: HubCheckpoint) -> Path:
    model = converted_path(source)
    return model.with_name(mmproj_name(model.name, "F16"))


def _home(entry: Entry, path: Path | None, others: Others) -> HubGguf | None:
    """The repository that the model's file came from, its name there, and its commit as far as that is known."""
    source = entry.source
    if converted_from(entry, path):
        return None
    if path and (cached := place_in_cache(path)):
        repo, commit, name = cached
        return HubGguf(source.repo if isinstance(source, HubGguf) else repo, name, commit)
    copy = next((HubGguf(Repo(each.repo), each.file) for each in others if each.path == path and each.repo), None)
    if not isinstance(source, HubGguf):
        return copy
    answer = recall_answer(source)
    return replace(source, wanted=answer.file if answer and answer.path == path else (copy or source).wanted)


def _repo_files(repo: Repo, others: Others) -> dict[str, Path]:
    """By their names in it. As for models, no other runner's copy stands for a revision that is pinned."""
    places = [{name: snapshot / name for name in names} for snapshot, names in cached_snapshots(repo)]
    places += [dict(_kept_with(each)) for each in others if each.repo.lower() == repo.id.lower() and not repo.revision]
    return {name: path for files in reversed(places) for name, path in files.items()}


def _kept_with(found: Found) -> Iterator[tuple[str, Path]]:
    """What precedes a file's name in its path is a folder, or the prefix of llama.cpp's flat cache."""
    prefix = str(found.path).removesuffix(found.file)
    for folder in {found.path.parent, Path(f"{prefix}_").parent} if prefix != str(found.path) else ():
        yield from ((str(each).removeprefix(prefix), each) for each in _ggufs(folder) if str(each).startswith(prefix))


def _beside(model: Path) -> Path | None:
    """A repository keeps a split model in a folder that is named for its weight type, and the tower above that."""
    folder = model.parent
    found = mmproj_in_folder(model.name, [*map(str, _ggufs(folder))])
    if not found and WEIGHT_TYPE.search(folder.name.upper()):
        below = [each for each in children(folder.parent, lambda _: None) if WEIGHT_TYPE.search(each.name.upper())]
        models = [path for each in below for path in _ggufs(each) if not is_mmproj(path.name)]
        found = mmproj_in_folder(model.name, [*map(str, (*_ggufs(folder.parent), *models))])
    return Path(found) if found else None


def _ggufs(folder: Path) -> list[Path]:
    paths = children(folder, lambda _: None)
    return [path for path in paths if is_gguf_name(path.name) and is_file(path) and "downloading_" not in path.name]
