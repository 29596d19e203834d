"""Spare copies, in temporary folders, of conversations that could not be saved. The next chat recovers them."""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from localspec.conversations.store import Saved, as_file, folder
from localspec.errors import LocalspecError

_FOLDERS = ("/var/tmp", "/tmp", "/dev/shm")  # those that outlast a restart come first


def write_spare(saved: Saved) -> Path | None:
    """Only the user can read it. None if no folder has room."""
    content = as_file(saved.conversation)
    for place in _places():
        with suppress(OSError):
            descriptor, name = tempfile.mkstemp(".jsonl", _prefix(), place)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(content)
                return Path(name)
            except OSError:
                Path(name).unlink()
    return None


def recover_spares() -> list[str]:
    """Moves them among the saved conversations, and says what became of each."""
    notes = []
    for path in _spares():
        try:
            saved = Saved.open(path)
            saved.write_copy()
            path.unlink(missing_ok=True)
            notes.append(f"“{saved.conversation.title}” could not be saved earlier. It is now, and Ctrl+L lists it.")
        except LocalspecError as error:
            notes.append(f"A conversation that could not be saved still waits in {path}. {error}")
    return notes


def _spares() -> list[Path]:
    """The oldest first. Anyone may write in these folders, so only the user's own plain files count."""
    changed = {}
    for place in _places():
        with suppress(OSError):
            for path in place.glob(f"{_prefix()}*.jsonl"):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid():
                    changed[path] = status.st_mtime_ns
    return sorted(changed, key=changed.__getitem__)


def _places() -> list[Path]:
    return [Path(name) for name in (os.environ.get("TMPDIR"), *_FOLDERS) if name]


def _prefix() -> str:
    """It holds a hash of the conversations folder, so a spare is recovered only into that folder."""
    return f"localspec-unsaved-{hashlib.sha256(os.fsencode(folder())).hexdigest()[:12]}-"
