"""Downloads from the Hugging Face Hub into its standard cache.

huggingface-hub throws away an interrupted download. So a file's content is fetched here, through the
library's session, into a partial file that outlives the process; the library then finds it among the
cache's blobs and links it into the snapshot.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx2
from huggingface_hub import constants, errors, get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import HfApi
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from localspec.errors import LocalspecError
from localspec.files.disk import exclusive_lock, require_space, write_error
from localspec.files.hub_cache import PARTIAL_SUFFIX, cache_folder, download_lock, ref_path, repo_folder
from localspec.files.receipts import write_receipt
from localspec.files.repo_files import gguf_parts
from localspec.files.sources import HubGguf, Repo

RETRY_DELAYS = (1.0, 2.0, 4.0, 8.0)  # seconds; any progress starts them afresh
_MAX_REQUEST_BYTES = 8 << 30  # the hub does not serve its largest files in one response
_CHUNK_BYTES = 1 << 18
_LISTING_TIMEOUT = 30.0


class _RefusalError(LocalspecError):
    """The hub was reached, and said no."""


@dataclass(frozen=True)
class Listing:
    """A repository at one commit."""

    repo: Repo
    commit: str
    names: frozenset[str]

    @property
    def snapshot(self) -> Path:
        return repo_folder(self.repo) / "snapshots" / self.commit


@dataclass(frozen=True)
class _RemoteFile:
    name: str
    url: str
    size: int
    blob: Path  # named by the content's hash: SHA-256 for large files

    @property
    def partial(self) -> Path:
        return self.blob.with_name(self.blob.name + PARTIAL_SUFFIX)

    def bytes_on_disk(self) -> int:
        if self.blob.exists():
            return self.size
        try:
            return min(self.size, self.partial.stat().st_size)
        except FileNotFoundError:
            return 0


def list_repo(repo: Repo) -> Listing:
    with _hub_errors(repo):
        info = HfApi().model_info(repo.id, revision=repo.revision, timeout=_LISTING_TIMEOUT)
    names = frozenset(sibling.rfilename for sibling in info.siblings or ())
    return Listing(repo, _hash(info.sha, repo), names)


def list_known_revision(source: HubGguf) -> Listing | None:
    """None unless the source has one, the hub still has it, and it holds the whole model."""
    if source.repo.revision or not source.known_revision:
        return None
    try:
        listing = list_repo(Repo(source.repo.id, source.known_revision))
    except _RefusalError:
        return None
    parts = gguf_parts(source, listing.names)
    return listing if parts and listing.names.issuperset(parts) else None


def download(listing: Listing, names: Sequence[str], progress: Callable[[int, int], None] | None = None) -> None:
    """Puts the files into `listing.snapshot`, in order. `progress` gets the bytes on disk, and their total."""
    if absent := [name for name in names if name not in listing.names]:
        raise LocalspecError(f"{listing.repo} lacks the file {absent[0]}. Choose another weight type or repository.")
    with _hub_errors(listing.repo):
        files = [_describe(listing, name) for name in names if not (listing.snapshot / name).exists()]
        total = sum(file.size for file in files)
        require_space(cache_folder(), total - sum(file.bytes_on_disk() for file in files), listing.repo.id)
        finished = 0
        for file in files:
            with contextlib.closing(_fetch_blob(file, listing.repo)) as fetched:
                for done in fetched:
                    if progress:
                        progress(finished + done, total)
            finished += file.size
            hf_hub_download(listing.repo.id, file.name, revision=listing.commit, cache_dir=cache_folder())
        if listing.repo.revision != listing.commit:  # given a commit, the library does not record the branch
            ref = ref_path(listing.repo)
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(listing.commit)


def _describe(listing: Listing, name: str) -> _RemoteFile:
    url = hf_hub_url(listing.repo.id, name, revision=listing.commit)
    metadata = get_hf_file_metadata(url)
    if metadata.size is None:
        raise LocalspecError(f"The hub gave no size for {name} of {listing.repo}. Check HF_ENDPOINT and any proxy.")
    blob = repo_folder(listing.repo) / "blobs" / _hash(metadata.etag, listing.repo)
    return _RemoteFile(name, url, metadata.size, blob)


def _hash(text: str | None, repo: Repo) -> str:
    """The server's hashes become file names."""
    if text is None or not re.fullmatch(r"[\w-]+", text):
        raise LocalspecError(f"The hub gave no valid hash for {repo}. Check HF_ENDPOINT and any proxy.")
    return text


def _fetch_blob(file: _RemoteFile, repo: Repo) -> Generator[int, None, None]:
    """Yields the bytes on disk as they grow."""
    yield file.bytes_on_disk()
    with exclusive_lock(download_lock(file.blob.name)):
        if not file.blob.exists():
            file.blob.parent.mkdir(parents=True, exist_ok=True)
            file.partial.touch()
            yield from _complete_partial(file)
            _verify(file)
            write_receipt(file.blob, file.partial, repo, file.name)
            file.partial.replace(file.blob)
    yield file.size


def _complete_partial(file: _RemoteFile) -> Iterator[int]:
    failures = 0
    while (start := file.bytes_on_disk()) < file.size:
        try:
            yield from _append_range(file, start)
        except (httpx2.TransportError, errors.HfHubHTTPError) as error:
            failures = 0 if file.bytes_on_disk() > start else failures
            refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code < 500
            if refused or failures == len(RETRY_DELAYS):
                raise
            time.sleep(RETRY_DELAYS[failures])
            failures += 1
        else:
            if file.bytes_on_disk() <= start:
                raise LocalspecError(f"The hub sent only {start} of the {file.size} bytes of {file.name}. Try again.")


def _append_range(file: _RemoteFile, start: int) -> Iterator[int]:
    last = min(start + _MAX_REQUEST_BYTES, file.size) - 1
    headers = build_hf_headers() | {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", file.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        hf_raise_for_status(response)
        # A server that ignores the range sends the whole file.
        with file.partial.open("ab" if response.status_code == httpx2.codes.PARTIAL_CONTENT else "wb") as partial:
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                partial.write(chunk)
                yield min(partial.tell(), file.size)


def _verify(file: _RemoteFile) -> None:
    with file.partial.open("rb") as partial:
        intact = file.partial.stat().st_size == file.size
        if intact and re.fullmatch(r"[0-9a-f]{64}", file.blob.name):
            intact = hashlib.file_digest(partial, "sha256").hexdigest() == file.blob.name
        os.fsync(partial.fileno())
    if not intact:
        file.partial.unlink()
        raise LocalspecError(f"{file.name} arrived damaged and was discarded. Try again.")


@contextlib.contextmanager
def _hub_errors(repo: Repo) -> Iterator[None]:
    """Turns the library's errors into one line each, and keeps its warnings off the screen."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise LocalspecError(f"{repo} is not downloaded, and HF_HUB_OFFLINE is set. Unset it.") from None
    except errors.HFValidationError:
        raise LocalspecError(f"{repo.id} is not a valid name for a repository. Check its spelling.") from None
    except errors.HfHubHTTPError as error:
        raise _RefusalError(_describe_refusal(error, repo)) from None
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError, errors.FileMetadataError) as error:
        raise LocalspecError(
            f"Cannot reach the hub to download {repo} ({type(error).__name__}). "
            "Check the network and try again; the download will resume."
        ) from None
    except json.JSONDecodeError:
        raise LocalspecError(f"The hub's answer for {repo} is not JSON. Check HF_ENDPOINT and any proxy.") from None
    except OSError as error:
        raise write_error(repo_folder(repo), error) from None
    finally:
        logger.setLevel(level)


def _describe_refusal(error: errors.HfHubHTTPError, repo: Repo) -> str:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return f"{repo.id} is gated. Accept its terms on its page at the hub, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo.id} has no revision {repo.revision}. Correct it in your models.toml."
    if status in (401, 403, 404):
        return (
            f"{repo} was not found on the hub (HTTP {status}). Check the name; if it is private, run `hf auth login`."
        )
    return f"The hub answered HTTP {status} for {repo}. Try again later; the download will resume."
