"""A hash of a model's content, worked out once for each state of its files."""

import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import platformdirs
from pydantic_core import core_schema as cs

from localspec.errors import LocalspecError
from localspec.files.validation import table
from localspec.files.versioned import read_versioned, write_versioned
from localspec.gguf.mapped_file import MappedFile
from localspec.gguf.reader import GgufFile

_VERSION = 1
_SAVED = table({"stamp": cs.list_schema(), "digest": cs.str_schema()}, required=True)
_CHUNK_BYTES = 16 << 20
_MOST_THREADS = 8
_TIME_GRAIN_NS = 2 * 10**9  # a file that is younger could be written again without a change of its times


def content_digest(file: GgufFile, progress: Callable[[int, int], None]) -> str:
    """`progress` gets the bytes done and those in all, of each part that has to be read."""
    return hashlib.sha256("".join(_digest_of(part, progress) for part in file.parts).encode()).hexdigest()


def _digest_of(part: MappedFile, progress: Callable[[int, int], None]) -> str:
    status, name = part.opened, hashlib.sha256(os.fsencode(part.path.resolve())).hexdigest()[:16]
    stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    path = platformdirs.user_cache_path("localspec") / "digests" / f"{name}.json"
    with suppress(OSError, ValueError):
        if (saved := read_versioned(path, _VERSION, _SAVED))["stamp"] == stamp:
            return str(saved["digest"])

    def hash_chunk(start: int) -> bytes:
        return hashlib.sha256(part.read(part.content[start : start + _CHUNK_BYTES]).data).digest()

    is_settled, whole = time.time_ns() - status.st_ctime_ns > _TIME_GRAIN_NS, hashlib.sha256()
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads:
        for index, chunk in enumerate(threads.map(hash_chunk, range(0, status.st_size, _CHUNK_BYTES)), 1):
            whole.update(chunk)
            progress(min(index * _CHUNK_BYTES, status.st_size), status.st_size)
    if is_settled:
        with suppress(LocalspecError, OSError):  # then it is worked out at each load
            write_versioned(path, _VERSION, {"stamp": stamp, "digest": whole.hexdigest()})
    return whole.hexdigest()
