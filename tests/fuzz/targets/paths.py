"""What is typed or dropped after /attach: paths in quotes, URLs, folders and globs."""

import os
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from support.vision_models import picture

from localspec.conversations.attachments import read_attachments
from localspec.errors import LocalspecError

_FILES = ("a.txt", "b c.md", "d/[e].py", "d/f/é.py", "d/.hidden", "node_modules/g.js")
_SECRET = "in a hidden file"


def seeds():
    typed = ["a.txt", "b c.md", "'b c.md' ~/a.txt", "b\\ c.md", "d", "**/*.p[xy]", "d/../?.*", "d/[e].py", "h.png"]
    return [each.encode() for each in (*typed, "file://\1/b%20c.md")]


@contextmanager
def target(folder):
    """A byte 1 stands for the folder's path. Nothing outside it can be listed or opened."""
    (home := folder / "home").mkdir()
    for name in _FILES:
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(_SECRET if "/." in name else name)
    (home / "h.png").write_bytes(picture(8, 8))
    (home / "d/loop").symlink_to("loop")
    (home / "d/up").symlink_to("..")

    def confined(function):
        def call(path, *arguments):
            if not Path(os.path.realpath(path)).is_relative_to(home):
                raise PermissionError(13, "Permission denied")
            return function(path, *arguments)

        return call

    def run(data):
        """A search finds no hidden file unless a dot asks for it."""
        typed = data.decode(errors="replace").replace("\1", str(home))
        with chdir(home), patch("os.scandir", confined(os.scandir)), patch.object(Path, "open", confined(Path.open)):
            try:
                files, _ = read_attachments(typed)
            except LocalspecError as refusal:
                raise LocalspecError(str(refusal).replace("\n", " ")) from None  # it quotes what was typed
        assert files
        assert "." in typed or "%" in typed or _SECRET not in [getattr(file, "text", "") for file in files]

    with patch.dict(os.environ, HOME=str(home)):
        yield run
