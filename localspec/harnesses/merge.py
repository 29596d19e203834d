"""Merges settings into a harness's own file."""

import codecs
import itertools
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.files.replace import replace_file
from localspec.harnesses.known import Configuration

_LARGEST_FILE = 1_000_000


@dataclass(frozen=True)
class Written:
    data: object  # all that the file now says
    changed: bool
    backup: Path | None = None


def write(configuration: Configuration) -> Written:
    path, form = configuration.path, configuration.format
    try:
        old = _content(path)
        text = form.merged((old or b"").decode("utf-8-sig"), configuration.settings)
        new, data = text.encode("utf-8-sig" if old and old.startswith(codecs.BOM_UTF8) else "utf-8"), form.read(text)
    except UnicodeDecodeError:
        raise _left_alone(path, "it is not UTF-8") from None
    except RecursionError:
        raise _left_alone(path, "it is nested too deeply") from None
    except ValueError as error:
        raise _left_alone(path, str(error)) from None
    if new == old:
        return Written(data, changed=False)
    # Renaming over a file ignores its permissions, and root passes os.access().
    if old is not None and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise _left_alone(path, "it is read-only")
    backup = None if old is None else _back_up(path, old)
    try:
        replace_file(path, new, private=configuration.holds_key)
    except LocalspecError:
        if backup and path.read_bytes() == old:
            backup.unlink()
        raise
    return Written(data, changed=True, backup=backup)


def _content(path: Path) -> bytes | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > _LARGEST_FILE:
        raise ValueError(f"it is over {_LARGEST_FILE / 1e6:.0f} MB")
    return path.read_bytes()


def _left_alone(path: Path, cause: str) -> LocalspecError:
    return LocalspecError(
        f"{path} is left unchanged, as {cause}. Mend that, or run without --write and add the settings yourself."
    )


def _back_up(path: Path, content: bytes) -> Path:
    """Never over an earlier backup. Such files often hold keys."""
    names = (f"{path.name}.before-localspec{f'-{count}' if count > 1 else ''}" for count in itertools.count(1))
    backup = next(each for each in map(path.with_name, names) if not (each.exists() or each.is_symlink()))
    replace_file(backup, content, private=True)
    return backup
