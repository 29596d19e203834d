"""One file's content, from the hub into the cache's blobs.

A partial file is only ever appended to, and only from a response that shows itself to be the file. Bytes that an
earlier transfer left in it are given up only for a whole file with the right hash.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from localspec.files.disk import exclusive_lock, require_space
from localspec.hub.cache import PARTIAL_SUFFIX, download_lock
from localspec.hub.faults import HubError, Retries, is_hubs_refusal, is_web_page
from localspec.hub.proxies import host_of
from localspec.hub.receipts import write_receipt
from localspec.hub.sources import Repo

_MAX_REQUEST_BYTES = 8 << 30  # the hub does not serve its largest files in one response
_CHUNK_BYTES = 1 << 18
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>]|head>|\?xml )", re.IGNORECASE)
_CONTENT_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

# Takes the file's bytes on disk, and a status, which is usually empty.
Report = Callable[[int, str], None]


@dataclass(frozen=True)
class RemoteFile:
    repo: Repo
    name: str
    url: str
    size: int
    blob: Path  # named by the ETag: SHA-256 for a large file, and git's hash for a small one

    @property
    def partial(self) -> Path:
        return self.blob.with_name(self.blob.name + PARTIAL_SUFFIX)

    @property
    def second_partial(self) -> Path:
        """The target of a second download, if `partial` has proved damaged but may hold good bytes."""
        return self.blob.with_name(f"{self.blob.name}.again{PARTIAL_SUFFIX}")

    def bytes_on_disk(self) -> int:
        if self.blob.exists():
            return self.size
        return min(self.size, _size(self.second_partial) or _size(self.partial))


def fetch_blob(file: RemoteFile, report: Report) -> None:
    report(file.bytes_on_disk(), "")
    with exclusive_lock(download_lock(file.blob.name)), exclusive_lock(download_lock(f"{file.blob.name}.again")):
        if not file.blob.exists():
            file.blob.parent.mkdir(parents=True, exist_ok=True)
            whole = _fetch_intact(file, report)
            write_receipt(file.blob, whole, file.repo, file.name)
            whole.replace(file.blob)
        file.partial.unlink(missing_ok=True)
        file.second_partial.unlink(missing_ok=True)
    report(file.size, "")


def ask_size(url: str) -> int | None:
    """The size from a one-byte range request, for a file whose metadata lacks it."""
    with _get(url, range(1)) as answer:
        if answer.status_code == httpx2.codes.OK:
            return None if is_web_page(answer) else _stated_length(answer)
        stated = re.fullmatch(r"bytes 0-0/(\d{1,19})", answer.headers.get("Content-Range", ""))
        return int(stated[1]) if stated else None


def _get(url: str, offsets: range | None) -> AbstractContextManager[httpx2.Response]:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if offsets:
        headers["Range"] = f"bytes={offsets.start}-{offsets.stop - 1}"
    return get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)


def _fetch_intact(file: RemoteFile, report: Report) -> Path:
    """A wrong hash does not tell whether the damage lies before or after the point where the transfer resumed."""
    damaged = HubError(f"{file.name} arrived damaged", "Try again; if it happens again, check any proxy or mirror.")
    if not _size(file.second_partial):
        resumed_at = _complete(file, file.partial, report)
        if _is_intact(file, file.partial):
            return file.partial
        if not resumed_at:
            file.partial.unlink()
            raise damaged
        os.truncate(file.partial, resumed_at)
        require_space(file.blob.parent, file.size, f"another copy of {file.name}, as {file.partial} may be damaged")
    _complete(file, file.second_partial, lambda done, status: report(done, status or "again: it arrived damaged"))
    if _is_intact(file, file.second_partial):
        return file.second_partial
    file.second_partial.unlink()
    raise damaged


def _complete(file: RemoteFile, partial: Path, report: Report) -> int:
    """Returns the first offset at which it resumed, or 0 if one response held everything."""
    partial.touch()
    resumed_at = _size(partial)
    retries = Retries(file.repo, lambda status: report(_size(partial), status))
    while (start := _size(partial)) < file.size:
        resumed_at = resumed_at or start
        try:
            _append(file, partial, start, report)
        except (HubError, httpx2.HTTPError) as error:
            if _size(partial) > start:
                retries.failures = 0
            retries.wait_after(error)
        else:
            retries.failures = 0
    return resumed_at


def _append(file: RemoteFile, partial: Path, start: int, report: Report) -> None:
    """Adds at least one byte, or raises."""
    wanted = range(start, min(start + _MAX_REQUEST_BYTES, file.size))
    try:
        with _get(file.url, wanted if len(wanted) < file.size else None) as answer, partial.open("ab") as output:
            _require_same_version(file, answer)
            span = _span(file, answer, wanted)
            position = span.start
            for chunk in _chunks(file, answer, len(span)):
                if position + len(chunk) > span.stop:
                    output.truncate(start)
                    raise _not_the_file(file, answer)
                output.write(chunk[max(start - position, 0) :])  # a server that ignores the range repeats the start
                position += len(chunk)
                report(max(position, start), "")
    except httpx2.HTTPStatusError as error:
        # The file was there a moment ago. A signed address expires, and the next try gets a new one.
        status = error.response.status_code
        if status in (400, 401, 403, 404, 410, 416) and not is_hubs_refusal(error.response):
            raise HubError(f"{host_of(error.response.url)} answered HTTP {status} for {file.name}") from None
        raise
    if position < span.stop:
        raise HubError(f"only {_size(partial):,} of the {file.size:,} bytes of {file.name} arrived")


def _require_same_version(file: RemoteFile, answer: httpx2.Response) -> None:
    """The storage's own ETag is not the hub's, so a plain one counts only where no hash will show a change."""
    etag = next(filter(None, (each.headers.get("X-Linked-Etag") for each in (*answer.history, answer))), None)
    if not etag and "X-Repo-Commit" in answer.headers and not _CONTENT_HASH.fullmatch(file.blob.name):
        etag = answer.headers.get("ETag")
    if etag and etag.lstrip("W/").strip('"') != file.blob.name:
        raise HubError(f"{file.name} changed during the download", "Try again for the new version.", retryable=False)


def _span(file: RemoteFile, answer: httpx2.Response, wanted: range) -> range:
    """The file's offsets that the body is to hold. They include `wanted.start`."""
    length, encoding = _stated_length(answer), answer.headers.get("Content-Encoding", "identity").lower()
    span = range(0)
    if stated := answer.headers.get("Content-Range"):
        if match := re.fullmatch(rf"bytes[ =](\d{{1,19}})-(\d{{1,19}})/(?:{file.size}|\*)", stated, re.IGNORECASE):
            span = range(int(match[1]), int(match[2]) + 1)
    elif answer.status_code == httpx2.codes.OK:
        span = range(file.size)
    elif length == len(wanted):
        span = wanted
    if (
        answer.status_code not in (httpx2.codes.OK, httpx2.codes.PARTIAL_CONTENT)
        or encoding not in ("identity", "gzip", "deflate")
        or wanted.start not in span
        or span.stop > file.size
        or (is_web_page(answer) if length is None else length != len(span))
    ):
        raise _not_the_file(file, answer)
    return span


def _chunks(file: RemoteFile, answer: httpx2.Response, expected_bytes: int) -> Iterator[bytes]:
    """The first is held back until it is known not to be an error page. Bytes received before a disconnect are kept."""
    held, trusted = bytearray(), False

    def release(count: int) -> bytes:
        nonlocal trusted
        if not trusted and _PAGE_START.match(held):
            raise _not_the_file(file, answer, page=True)
        if not trusted and _stated_length(answer) is None and count < min(_CHUNK_BYTES, expected_bytes):
            raise _not_the_file(file, answer)
        trusted, chunk = True, bytes(held[:count])
        del held[:count]
        return chunk

    try:
        for data in answer.iter_bytes():
            held += data
            while len(held) >= _CHUNK_BYTES:
                yield release(_CHUNK_BYTES)
    except httpx2.TransportError:
        if trusted or _stated_length(answer) is not None:
            yield release(len(held))
        raise
    yield release(len(held))


def _stated_length(answer: httpx2.Response) -> int | None:
    """Content-Length, unless the body is compressed: it is then not the file's length."""
    plain = answer.headers.get("Content-Encoding", "identity").lower() == "identity"
    length = re.fullmatch(r"\d{1,19}", answer.headers.get("Content-Length", ""))
    return int(length[0]) if plain and length else None


def _not_the_file(file: RemoteFile, answer: httpx2.Response, *, page: bool = False) -> HubError:
    what = "a web page" if page or is_web_page(answer) else f"something else (HTTP {answer.status_code})"
    return HubError(f"{host_of(answer.url)} sent {what} in place of the bytes asked of {file.name}")


def _is_intact(file: RemoteFile, partial: Path) -> bool:
    """An ETag that is no hash, as a mirror may give, leaves only the size to go by."""
    if _size(partial) != file.size:
        return False
    with partial.open("rb") as content:
        os.fsync(content.fileno())
        if not _CONTENT_HASH.fullmatch(file.blob.name):
            return True
        # Git hashes a header with the content; a mirror may hash the content alone.
        is_sha256 = len(file.blob.name) == 64
        hashes = [hashlib.sha256()] if is_sha256 else [hashlib.sha1(b"blob %d\0" % file.size), hashlib.sha1()]
        while chunk := content.read(_CHUNK_BYTES):
            for each in hashes:
                each.update(chunk)
    return any(each.hexdigest() == file.blob.name for each in hashes)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
