"""Writing large files so that a failure, a kill or a second process never leaves half of one."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from localspec.errors import LocalspecError

_TEMPORARY_SUFFIX = ".localspec-partial"


def require_space(folder: Path, size_bytes: int, purpose: str) -> None:
    """`folder` need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < size_bytes:
        raise LocalspecError(
            f"Not enough disk space in {folder} for {purpose}: it needs {size_bytes / 1e6:,.0f} MB, "
            f"and {free / 1e6:,.0f} MB are free. Free some space and try again. `localspec cache clear` may help."
        )


def read_error(path: Path, error: OSError) -> LocalspecError:
    return LocalspecError(f"Cannot read {path}: {error.strerror}.")


def write_error(path: Path, error: OSError) -> LocalspecError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return LocalspecError(f"The disk filled up while writing {path}. Free some space and try again.")
    return LocalspecError(f"Cannot write {path}: {error.strerror or error}. Fix that, or choose another folder.")


@contextlib.contextmanager
def atomic_output(path: Path, size_bytes: int) -> Iterator[Path]:
    """Yields an empty temporary file, which replaces `path` once the block has ended without an error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_temporaries(path.parent)
        require_space(path.parent, size_bytes, path.name)
        with _locked_temporary(path.parent) as temporary:
            yield temporary
            _sync(temporary)
            temporary.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise write_error(path, error) from None


@contextlib.contextmanager
def exclusive_lock(path: Path) -> Iterator[None]:
    """Waits until no other process holds `path`, a lock file. The kernel frees the lock of a killed process."""
    from filelock import FileLock  # slow to import

    try:  # always flock() on a file that stays, which is how hub/removal.py and other versions of localspec lock it
        held = FileLock(path, fallback_to_soft=False, preserve_lock_file=True).acquire()
    except OSError as error:
        raise write_error(path, error) from None
    with held:
        yield


@contextlib.contextmanager
def _locked_temporary(folder: Path) -> Iterator[Path]:
    """The lock shows other processes that the file's writer is alive."""
    while True:
        path = folder / f".{secrets.token_hex(8)}{_TEMPORARY_SUFFIX}"
        try:
            with path.open("xb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # another process may have swept it away just before it was locked
                    yield path
                    return
        finally:
            path.unlink(missing_ok=True)


def _remove_abandoned_temporaries(folder: Path) -> None:
    for path in folder.glob(f".*{_TEMPORARY_SUFFIX}"):
        # Still being written, already gone, or another user's.
        with contextlib.suppress(BlockingIOError, FileNotFoundError, PermissionError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
