"""Downloads from the Hugging Face Hub into its standard cache.

huggingface-hub throws away an interrupted download. So it is asked only what a repository holds. A file's content is
fetched through its session into a partial file that outlives the process, and then takes its place in the cache.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import HfApi

from localspec.errors import MALFORMED, LocalspecError
from localspec.files.disk import atomic_output, require_space
from localspec.files.replace import replace_file
from localspec.hub.cache import cache_folder, ref_path, repo_folder
from localspec.hub.faults import HubError, Retries
from localspec.hub.repo_files import gguf_parts
from localspec.hub.session import RefusedError, hub_session
from localspec.hub.sources import HubGguf, Repo
from localspec.hub.transfer import RemoteFile, ask_size, fetch_blob

# Takes the bytes on disk, their total, and a status such as "retry 1 of 5", which is usually empty.
Report = Callable[[int, int, str], None]
_Answer = TypeVar("_Answer")

_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"  # tells backup programs to skip a folder


@dataclass(frozen=True)
class Listing:
    """A repository at one commit."""

    repo: Repo
    commit: str
    names: frozenset[str]

    @property
    def snapshot(self) -> Path:
        return repo_folder(self.repo) / "snapshots" / self.commit


def list_repo(repo: Repo, report: Report = lambda *_: None, *, retry: bool = True) -> Listing:
    with hub_session(repo):
        retries = Retries(repo, partial(report, 0, 0), first_contact=True, allowed=retry)
        return _with_retries(partial(_list, repo), retries)


def list_known_revision(source: HubGguf, report: Report = lambda *_: None) -> Listing | None:
    """The listing at the source's known revision, if the hub still has it and it holds the whole model."""
    if source.repo.revision or not source.known_revision:
        return None
    try:
        listing = list_repo(Repo(source.repo.id, source.known_revision), report)
    except RefusedError:
        return None
    parts = gguf_parts(source, listing.names)
    return listing if parts and listing.names.issuperset(parts) else None


def download(listing: Listing, names: Sequence[str], report: Report) -> None:
    """Puts the files into `listing.snapshot`, in order."""
    if absent := [name for name in names if name not in listing.names]:
        raise LocalspecError(f"{listing.repo} lacks the file {absent[0]}. Choose another weight type or repository.")
    with hub_session(listing.repo):
        files = [
            _with_retries(partial(_describe, listing, name), Retries(listing.repo, partial(report, 0, 0)))
            for name in names
            if not (listing.snapshot / name).exists()
        ]
        total = sum(file.size for file in files)
        require_space(cache_folder(), total - sum(file.bytes_on_disk() for file in files), listing.repo.id)
        finished = 0

        def report_file(done: int, remark: str) -> None:
            report(finished + done, total, remark)

        for file in files:
            fetch_blob(file, report_file)
            _link(file.blob, listing.snapshot / file.name)
            finished += file.size
        if listing.repo.revision != listing.commit:
            replace_file(ref_path(listing.repo), listing.commit.encode())
        with suppress(OSError), (cache_folder() / "CACHEDIR.TAG").open("x") as tag:
            tag.write(_CACHE_TAG)


def file_hash(listing: Listing, name: str) -> str:
    """Of a large file, its SHA-256."""
    with hub_session(listing.repo):
        return _with_retries(partial(_describe, listing, name), Retries(listing.repo, lambda _: None)).blob.name


def _with_retries(request: Callable[[float], _Answer], retries: Retries) -> _Answer:
    """`request` takes a timeout, which grows with each try."""
    while True:
        try:
            return request(constants.HF_HUB_ETAG_TIMEOUT * (retries.failures + 1))
        except (HubError, httpx2.HTTPError) as error:
            retries.wait_after(error)


def _list(repo: Repo, timeout: float) -> Listing:
    not_a_listing = HubError("the answer is not the hub's list of files")
    try:
        info = HfApi().model_info(repo.id, revision=repo.revision, timeout=timeout)
    except errors.HFValidationError:
        raise
    except MALFORMED as error:  # it validates nothing
        page = isinstance(error, json.JSONDecodeError) and error.doc.lstrip().startswith("<")
        raise (HubError("a web page came in place of the list of files") if page else not_a_listing) from None
    if info.siblings is None or not all(_is_relative_path(sibling.rfilename) for sibling in info.siblings):
        raise not_a_listing
    return Listing(repo, _hash(info.sha, "the repository"), frozenset(sibling.rfilename for sibling in info.siblings))


def _describe(listing: Listing, name: str, timeout: float) -> RemoteFile:
    url = hf_hub_url(listing.repo.id, name, revision=listing.commit)
    metadata = get_hf_file_metadata(url, timeout=timeout)
    if metadata.commit_hash is None:  # a sign-in page has a size and an ETag too
        raise HubError(f"the answer about {name} is not the hub's")
    size = ask_size(url) if metadata.size is None else metadata.size
    if size is None or not 0 <= size < 1 << 63:
        raise HubError(f"the hub gave no size for {name}")
    blob = repo_folder(listing.repo) / "blobs" / _hash(metadata.etag, name)
    return RemoteFile(listing.repo, name, url, size, blob)


def _hash(text: object, subject: str) -> str:
    """The server's hashes become file names."""
    if not isinstance(text, str) or not re.fullmatch(r"[\w-]{1,128}", text, re.ASCII):
        raise HubError(f"the hub gave no valid hash for {subject}")
    return text


def _is_relative_path(name: object) -> bool:
    """The server's names become paths, which must stay inside the snapshot."""
    return isinstance(name, str) and not re.search("[\0\ud800-\udfff]", name) and not {"", ".."} & set(name.split("/"))


def _link(blob: Path, path: Path) -> None:
    """As the library does: a relative link, or a copy where there can be none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not constants.HF_HUB_DISABLE_SYMLINKS:
        with suppress(OSError):  # another process may have made it
            if path.is_symlink() and not path.exists():
                path.unlink()
            path.symlink_to(os.path.relpath(blob, path.parent))
    if not path.exists():
        with atomic_output(path, blob.stat().st_size) as copy:
            shutil.copyfile(blob, copy)
