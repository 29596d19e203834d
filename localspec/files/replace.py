"""Replaces a file of the user's settings, whole or not at all."""

import stat
from pathlib import Path

from localspec.files.disk import atomic_output


def replace_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """A link stays a link, and a file keeps its permissions unless only the user may now read it."""
    path = path.resolve()
    with atomic_output(path, 0) as temporary:  # too small for the check of free space, which reports megabytes
        if private or path.exists():
            temporary.chmod(0o600 if private else stat.S_IMODE(path.stat().st_mode))
        temporary.write_bytes(content)
