"""A model's file, which another program may overwrite at any moment.

A map shows whatever the file holds now, and reading it past a truncation kills the process (SIGBUS). So the map only
gives offsets. Loading copies them out with read(), and a loaded model no longer depends on the file, but
for the rows of an n-gram table.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.files.disk import read_error


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.opened = os.fstat(self._descriptor)
        try:
            mapping = mmap.mmap(self._descriptor, self.opened.st_size, access=mmap.ACCESS_READ)
        except ValueError:  # it has been truncated since
            raise self._changed() from None
        self.content = np.frombuffer(mapping, np.uint8)

    def read(self, view: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Copies a slice of `content`, as it was when the file was opened. Any other array is returned as it is."""
        return view if self._offset_of(view) is None else self.read_runs(view, [0], view.size)[0]

    def read_runs(self, view: NDArray[np.uint8], starts: Sequence[int], size: int) -> NDArray[np.uint8]:
        """view[start : start + size] for each start. The disk is asked for all of them before any is waited for."""
        if (offset := self._offset_of(view)) is None:
            return view[np.add.outer(starts, np.arange(size))]
        copy = np.empty((len(starts), size), np.uint8)
        try:
            for start in starts[1:]:
                os.posix_fadvise(self._descriptor, offset + start, size, os.POSIX_FADV_WILLNEED)
            for start, run in zip(starts, copy, strict=True):
                left, at = run.data, offset + start
                while left:
                    if not (count := os.preadv(self._descriptor, [left], at)):
                        raise self._changed()
                    left, at = left[count:], at + count
        except OSError as error:
            raise read_error(self.path, error) from None
        self.require_unchanged()
        return copy

    def _offset_of(self, view: NDArray[np.uint8]) -> int | None:
        offset = int(view.ctypes.data - self.content.ctypes.data)
        return offset if view.size and 0 <= offset < self.content.size else None

    def require_unchanged(self) -> None:
        """Moving or deleting the file changes nothing, as it stays open."""
        then, now = self.opened, os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise self._changed()
        # `cp -p` can put the old mtime back. No write can hide from the ctime, but links and renames move it too.
        if now.st_ctime_ns != then.st_ctime_ns and now.st_nlink == then.st_nlink and self._is_still_at_path():
            raise self._changed()

    def _is_still_at_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self.opened)
        except OSError:
            return False

    def _changed(self) -> LocalspecError:
        return LocalspecError(f"{self.path} changed while it was being read. Try again once it is fully written.")
