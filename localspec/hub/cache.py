"""The layout of huggingface-hub's cache, read without the time that importing the library takes."""

import os
from collections.abc import Iterator
from pathlib import Path

from localspec.hub.repo_files import gguf_parts
from localspec.hub.sources import HubGguf, Repo

PARTIAL_SUFFIX = ".localspec.incomplete"  # of a blob that is being downloaded


def cache_folder() -> Path:
    """Follows the library's environment variables."""
    variables = os.environ
    home = variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser()


def repo_folder(repo: Repo) -> Path:
    return cache_folder() / f"models--{repo.id.replace('/', '--')}"


def place_in_cache(path: Path) -> tuple[Repo, str, str] | None:
    """Of a file in a snapshot: its repository, the commit, and its name."""
    parts = path.relative_to(cache_folder()).parts if path.is_relative_to(cache_folder()) else ()
    if len(parts) < 4 or not parts[0].startswith("models--") or parts[1] != "snapshots":
        return None
    return Repo(parts[0].removeprefix("models--").replace("--", "/")), parts[2], "/".join(parts[3:])


def download_lock(blob_name: str) -> Path:
    return cache_folder() / ".locks" / f"{blob_name}.localspec.lock"


def ref_path(repo: Repo) -> Path:
    """The file that holds the commit of the repository's branch or tag."""
    return repo_folder(repo) / "refs" / (repo.revision or "main")


def cached_snapshots(repo: Repo) -> Iterator[tuple[Path, set[str]]]:
    """Each snapshot's folder and file names, best first. A file is linked into a snapshot only once it is complete.

    Without a revision older snapshots count too, so that fetching one file does not outdate another.
    """
    ref = ref_path(repo)
    commit = ref.read_text(errors="replace").strip() if ref.is_file() else repo.revision
    snapshots = [path for path in repo_folder(repo).glob("snapshots/*") if repo.revision is None or path.name == commit]
    for snapshot in sorted(snapshots, key=lambda path: (path.name == commit, path.stat().st_mtime), reverse=True):
        yield snapshot, {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def cached_gguf(source: HubGguf) -> Path | None:
    """The first part of the model, if one snapshot has them all."""
    for snapshot, names in cached_snapshots(source.repo):
        if (parts := gguf_parts(source, names)) and names.issuperset(parts):
            return snapshot / parts[0]
    return None
