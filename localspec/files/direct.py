"""Large files, read and written past the page cache: filling that costs CPU time, and pushes a model's file out."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO

ALIGNMENT = 64 << 10  # of O_DIRECT's transfers, on any file system
_WRITE_BYTES = 2 << 20

Data = bytes | memoryview
AnyPath = str | os.PathLike[str]


def read_direct(path: AnyPath, most: int) -> memoryview:
    """The file's first `most` bytes."""
    memory = mmap.mmap(-1, _aligned(most), mmap.MAP_PRIVATE)
    with suppress(OSError):  # only a hint, which a kernel built without huge pages rejects
        memory.madvise(mmap.MADV_HUGEPAGE)
    view, done = memoryview(memory), 0
    with _opened(path, os.O_RDONLY, "rb") as file:
        while not done % ALIGNMENT and (count := file.readinto(view[done:])):  # one read takes at most 2 GiB
            done += count
    return view[: min(done, most)]


def write_direct(path: AnyPath, data: Iterable[Data]) -> None:
    """A file that only its owner can read. There is no fsync."""
    with (
        _opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, "wb") as file,
        mmap.mmap(-1, _WRITE_BYTES, mmap.MAP_PRIVATE) as staging,
    ):

        def flush() -> None:
            end = _aligned(staging.tell())
            with memoryview(staging) as view:
                if file.write(view[:end]) < end:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            staging.seek(0)

        size = 0
        for rest in (memoryview(each) for each in data):
            while rest:
                taken = staging.write(rest[: _WRITE_BYTES - staging.tell()])
                rest, size = rest[taken:], size + taken
                if staging.tell() == _WRITE_BYTES:
                    flush()
        flush()
        file.truncate(size)


@contextmanager
def _opened(path: AnyPath, flags: int, mode: str) -> Iterator[FileIO]:
    """It follows no link, and does not wait for the other end of a named pipe."""
    with FileIO(path, mode, opener=lambda name, _: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)) as file:
        with suppress(OSError):  # only a hint, which some file systems reject
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        yield file


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
