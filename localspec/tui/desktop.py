"""The user's editor and clipboard."""

import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.files.text import decode_text

_CLIPBOARDS = (
    ("WAYLAND_DISPLAY", ["wl-copy"]),
    ("DISPLAY", ["xclip", "-selection", "clipboard"]),
    ("DISPLAY", ["xsel", "--clipboard", "--input"]),
)


def edit_text(text: str) -> str:
    """The editor needs the terminal to itself."""
    editor = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip() or "vi"
    with tempfile.TemporaryDirectory(prefix="localspec-") as folder:
        path = Path(folder, "message.md")
        path.write_text(text, "utf-8")
        try:
            if status := subprocess.run([*shlex.split(editor), path]).returncode:
                raise LocalspecError(f"The editor ended with status {status}, so the text is as it was.")
            return decode_text(path.read_bytes(), "replace").removesuffix("\n")
        except (OSError, ValueError):
            raise LocalspecError(f"Cannot edit with {editor}. Set EDITOR to your editor's command.") from None


def copy_to_desktop(text: str) -> None:
    """For terminals that ignore the clipboard's escape sequence."""
    for variable, command in _CLIPBOARDS:
        if os.environ.get(variable) and shutil.which(command[0]):
            with suppress(OSError, subprocess.TimeoutExpired):
                quiet = subprocess.DEVNULL
                subprocess.run(command, input=text.encode(), stdout=quiet, stderr=quiet, timeout=2)
            return
