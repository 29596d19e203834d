"""The folder that all of a user's processes share: its privacy, its budget, and what leaves it. Cheap to import.

There is no index. An entry is a file, NAMESPACE/PREFIX/NAME, that appears whole and never changes, and its mtime is
its last use. Nothing is synced, as what a power cut leaves of an entry fails its checksum.
Readers take no lock. Whoever adds or deletes holds the folder's, which the kernel frees at a kill.
"""

import errno
import fcntl
import json
import math
import os
import re
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import platformdirs

from localspec.errors import LocalspecError
from localspec.files.direct import Data, write_direct

PLACE_SETTING = "LOCALSPEC_CACHE_DISK_PATH"
DEFAULT_BUDGET = 32 << 30
RESERVED_BYTES = 4 << 30  # of the disk stay free, or a tenth of a small one
LIFETIME_DAYS = 14

_HOUR_NS = 3600 * 10**9
_ENTRY_OVERHEAD = 12 << 10  # at most: the rest of its last block, its directory, and its share of the one above
_FOLDER_OVERHEAD = 128 << 10
_EVICT_TO = 0.95  # of the limit, so that a full folder is not scanned for each entry
_DIRECTORY, _ENTRY = re.compile(r"[0-9a-f]{32}"), re.compile(r"\d+-[0-9a-f]{32}\.(page|state)")
_PARTIAL, _WRITER, _LABEL, _TAG = "partial", "last-writer", "label.json", "CACHEDIR.TAG"
_TAG_TEXT = b"Signature: 8a477f597d28d172789f06886806bc55\n"  # backup programs then skip the folder


class NoRoomError(LocalspecError):
    """The budget or the free space does not allow an entry, even without those that are older."""


class Stored(NamedTuple):
    used_ns: int
    path: str
    size_bytes: int  # with its overhead
    namespace: str


def default_path() -> Path:
    parent = os.path.expanduser(os.environ.get(PLACE_SETTING, ""))  # noqa: PTH111 (it never raises)
    return Path(parent or platformdirs.user_cache_path("localspec")).absolute() / "prefix-cache"


def expire_hourly() -> None:
    """For as long as this process lives, even if it has no model loaded or the tier is off."""

    def loop(folder: Folder) -> NoReturn:
        while True:
            folder.expire()
            time.sleep(_HOUR_NS / 1e9)

    threading.Thread(target=loop, args=(Folder(default_path()),), name="cache expiry", daemon=True).start()


class Folder:
    """`mebibytes` is --cache-disk. Only files with an entry's name and place are ever deleted."""

    def __init__(self, path: Path, mebibytes: int | None = None) -> None:
        self.path, self._mebibytes = path, mebibytes
        self._id = secrets.token_bytes(8)
        self._used = 0  # known while no other process has been the last writer

    def create(self) -> None:
        """Raises OSError unless the folder is there, and nobody else can enter it."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if (status := self.path.stat()).st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "It belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(stat.S_IMODE(status.st_mode) & 0o700)
            if self.path.stat().st_mode & 0o077:  # as on FAT
                raise PermissionError(errno.EPERM, "Its file system cannot keep other users out")

    def limit(self, used: int) -> int:
        """The bytes that it may take in all, given those that it has. By default, half of the room at most."""
        disk = shutil.disk_usage(next(each for each in (self.path, *self.path.parents) if each.exists()))
        room = max(0, used + disk.free - min(RESERVED_BYTES, disk.total // 10))
        if self._mebibytes is None:
            return min(DEFAULT_BUDGET, room // 2)
        return room if self._mebibytes == -1 else min(self._mebibytes << 20, room)

    def present_limit(self) -> int:
        return self.limit(sum(each.size_bytes for each in self.scan()))

    def scan(self) -> list[Stored]:
        """Least recently used first. One that is dated in the future would never leave, so it counts as the oldest."""
        found, latest = [], time.time_ns() + _HOUR_NS
        for namespace in _children(self.path, _DIRECTORY):
            for file in (file for each in _children(namespace, _DIRECTORY) for file in _children(each, _ENTRY)):
                with suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    used_ns = status.st_mtime_ns * (status.st_mtime_ns < latest)
                    found.append(Stored(used_ns, file.path, status.st_size + _ENTRY_OVERHEAD, namespace.name))
        return sorted(found)

    def label(self, namespace: str) -> dict[str, str]:
        """What a namespace is of, for people. It is empty if it cannot be read."""
        with suppress(OSError, ValueError, AttributeError, RecursionError):
            return {key: str(value) for key, value in json.loads((self.path / namespace / _LABEL).read_bytes()).items()}
        return {}

    def add(self, path: str, data: Iterable[Data], size: int, used_ns: int, label: Mapping[str, str]) -> None:
        """Only entries that were used before `used_ns` make room for it. Raises NoRoomError or OSError."""
        target, size = Path(path), size + _ENTRY_OVERHEAD
        with self._writing():
            self._delete([path])
            if self._used + size > (limit := self.limit(self._used)) - _FOLDER_OVERHEAD:
                self._make_room(size, limit, used_ns)
            try:
                write_direct(self.path / _PARTIAL, data)
                os.utime(self.path / _PARTIAL, ns=(used_ns, used_ns))
                for directory in (target.parents[1], target.parent):
                    directory.mkdir(0o700, exist_ok=True)
                if self.label(target.parents[1].name) != label:
                    write_direct(target.parents[1] / _LABEL, [json.dumps(label).encode()])
                (self.path / _PARTIAL).replace(target)
            finally:
                (self.path / _PARTIAL).unlink(missing_ok=True)
            self._used += size

    def delete(self, paths: Iterable[str]) -> None:
        with self._writing():
            self._delete(paths)

    def trim(self) -> None:
        """Deletes what has expired, and what exceeds its limit: an earlier process's may have been higher."""
        self.create()
        with self.locked():
            _, kept = self._clear(_expiry_ns())
            self._become_writer(kept)
            if self._used > (limit := self.limit(self._used)) - _FOLDER_OVERHEAD:
                self._evict(kept, self._used + _FOLDER_OVERHEAD - limit)

    def expire(self) -> None:
        with suppress(OSError):  # whoever writes next reports it
            self.clear(_expiry_ns())

    def clear(self, used_before_ns: float = math.inf) -> list[Stored]:
        """Returns what it has deleted. It writes nothing, so it works on a full disk."""
        if not self.path.exists():
            return []
        with self.locked():
            return self._clear(used_before_ns)[0]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No process adds or deletes an entry meanwhile."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if (self.path / _PARTIAL).exists():  # its writer was killed
                (self.path / _PARTIAL).unlink()
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.create()  # again, as users delete cache folders at any time
        with self.locked():
            writer = self.path / _WRITER
            if not (writer.exists() and writer.read_bytes() == self._id):
                self._become_writer(self.scan())
            yield

    def _become_writer(self, stored: list[Stored]) -> None:
        self._used = sum(each.size_bytes for each in stored)
        with suppress(OSError):  # on a full disk, deleting must still work
            write_direct(self.path / _WRITER, [self._id])
            if not (self.path / _TAG).exists():
                write_direct(self.path / _TAG, [_TAG_TEXT])

    def _clear(self, used_before_ns: float) -> tuple[list[Stored], list[Stored]]:
        """The entries that it has deleted, and the others. Empty directories go too."""
        stored = self.scan()
        if old := [each for each in stored if each.used_ns < used_before_ns]:
            (self.path / _WRITER).unlink(missing_ok=True)
        self._delete(each.path for each in old)
        for namespace in _children(self.path, _DIRECTORY):
            for directory in _children(namespace, _DIRECTORY):
                with suppress(OSError):  # it is not empty
                    Path(directory).rmdir()
            if not _children(namespace, _DIRECTORY):
                with suppress(OSError):
                    Path(namespace, _LABEL).unlink(missing_ok=True)
                    Path(namespace).rmdir()
        return old, stored[len(old) :]

    def _make_room(self, size: int, limit: int, used_ns: int) -> None:
        stored = self.scan()
        self._used = sum(each.size_bytes for each in stored)
        older = [each for each in stored if each.used_ns < used_ns]
        excess = self._used + size + _FOLDER_OVERHEAD - limit
        if excess > sum(each.size_bytes for each in older):
            asked = DEFAULT_BUDGET if self._mebibytes is None else self._mebibytes << 20
            if limit == asked:
                raise NoRoomError(f"What is in use exceeds its budget of {limit >> 20:,} MiB. Raise --cache-disk.")
            raise NoRoomError(f"The disk is nearly full, which leaves it {limit >> 20:,} MiB. Free some space.")
        self._evict(older, excess + int((1 - _EVICT_TO) * limit))

    def _evict(self, candidates: list[Stored], excess: int) -> None:
        goal = self._used - excess
        self._delete(each.path for each in candidates if self._used > goal)

    def _delete(self, paths: Iterable[str]) -> None:
        for path in map(Path, paths):
            with suppress(FileNotFoundError):
                size = path.lstat().st_size
                path.unlink()
                self._used -= size + _ENTRY_OVERHEAD
                with suppress(OSError):  # it is not empty
                    path.parent.rmdir()


def touch(path: str, used_ns: int) -> bool:
    """Whether the entry is there. It is then marked as used, unless it has been since or the disk is read-only."""
    try:
        last_used = os.stat(path).st_mtime_ns  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return False
    if last_used < used_ns:
        with suppress(OSError):
            os.utime(path, ns=(used_ns, used_ns))
    return True


def _expiry_ns() -> int:
    return time.time_ns() - LIFETIME_DAYS * 24 * _HOUR_NS


def _children(directory: Path | os.DirEntry[str], name: re.Pattern[str]) -> list[os.DirEntry[str]]:
    """The entries of that name, or the directories. It follows no link out of the folder."""
    try:
        with os.scandir(directory) as listing:
            named = (each for each in listing if name.fullmatch(each.name))
            return [each for each in named if each.is_dir(follow_symlinks=False) == (name is _DIRECTORY)]
    except FileNotFoundError:
        return []
