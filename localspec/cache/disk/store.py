"""One engine's use of the folder. Reads run on a few threads, and all that changes the folder on one."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.cache.disk.entries import DamagedEntryError, Entry, Finder
from localspec.cache.disk.folder import Folder, NoRoomError, touch

_READERS = 4  # to keep an SSD busy, and to share the checksums


@dataclass(frozen=True, eq=False)
class Part:
    """The target's share of the KV cache, or a drafter's. Each has entries of its own, so drafters may come and go."""

    owner: str  # as in CacheLayout
    namespace: str
    label: Mapping[str, str]
    page_bytes: int
    state_bytes: int
    required: bool  # it cannot catch up later, so a prefix without it is of no use


class Store:
    """`warn` is called, in any thread, at most once about writing and once about damage."""

    def __init__(self, folder: Folder, warn: Callable[[str], None]) -> None:
        self.folder, self.finder, self._warn = folder, Finder(), warn
        self._readers, self._writer = (
            ThreadPoolExecutor(_READERS, "cache reader"),
            ThreadPoolExecutor(1, "cache writer"),
        )
        self._jobs: deque[tuple[Future[None], int]] = deque()  # each with the bytes that it holds
        self._warned: set[str] = set()
        self.limit_bytes = folder.present_limit()
        self.submit(self._trim)

    @property
    def backlog_bytes(self) -> int:
        while self._jobs and self._jobs[0][0].done():
            self._jobs.popleft()[0].result()  # a fault of the program's own is not lost
        return sum(size for _, size in self._jobs)

    def read(self, entry: Entry, size: int) -> Future[NDArray[np.uint8] | None]:
        """None if it has gone, or is damaged."""
        return self._readers.submit(self._read, entry, size)

    def submit(self, job: Callable[[], None], size: int = 0) -> None:
        """Jobs run in order, on the writer's thread."""

        def run() -> None:
            try:
                job()
            except (OSError, NoRoomError) as error:
                cause = f"{error.strerror}. Fix that, or use --cache-disk 0." if isinstance(error, OSError) else error
                self._warn_once(
                    "write", f"The prefix cache in {self.folder.path} cannot keep all that it should. {cause}"
                )

        self._jobs.append((self._writer.submit(run), size))

    def write(self, part: Part, entry: Entry, arrays: Sequence[NDArray[Any]], used_ns: int) -> None:
        """For a job. An entry that holds the same already is kept, if it is sound."""
        kept = self.finder.covering(entry) if entry.kind == "page" else entry
        if kept and touch(kept.path, used_ns) and self._read(kept, sum(each.nbytes for each in arrays)) is not None:
            return
        data = entry.encode(arrays)
        self.folder.add(entry.path, data, sum(map(len, data)), used_ns, part.label)
        self.finder.unusable.discard(entry.path)
        if entry.kind == "page" and (shorter := self.finder.prefixes(entry)[:-1]):
            self.folder.delete(each.path for each in shorter)

    def wait(self, seconds: float, *, for_all: bool = False) -> None:
        """For the oldest job, or for all."""
        wait([job for job, _ in self._jobs][: None if for_all else 1], seconds)

    def close(self) -> None:
        """Jobs that have not begun are dropped."""
        for threads in (self._readers, self._writer):
            threads.shutdown(wait=False, cancel_futures=True)

    def _trim(self) -> None:
        with suppress(OSError):  # the first write then fails too, and says why
            self.folder.trim()

    def _read(self, entry: Entry, size: int) -> NDArray[np.uint8] | None:
        try:
            return entry.read(size)
        except (OSError, DamagedEntryError) as error:
            if os.path.lexists(entry.path):
                self.finder.unusable.add(entry.path)
                cause = error.strerror if isinstance(error, OSError) else "It is damaged"
                self._warn_once(
                    "damage", f"Cannot use an entry in {self.folder.path}. {cause}, so it is computed again."
                )
                with suppress(RuntimeError):  # the store has been closed
                    self._writer.submit(self._delete_if_unusable, entry.path)
            return None

    def _delete_if_unusable(self, path: str) -> None:
        with suppress(OSError):
            if path in self.finder.unusable:  # and has not been written again meanwhile
                self.folder.delete([path])
                self.finder.unusable.discard(path)

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._warn(text)
