"""Folders and globs."""

from pathlib import Path

import pytest

from localspec.conversations import attachments
from localspec.conversations.attachments import read_attachments
from localspec.errors import LocalspecError

FILES = ("a.py", "b c.md", "[id].py", "lib/d.py", "lib/e/f.py", ".env", ".git/g.py", "node_modules/h.py", "env/i.py")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (*FILES, "env/pyvenv.cfg", "../secret.py"):
        (path := Path("src", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    Path("src/logo.png").write_bytes(b"\x89PNG\0")
    Path("src/link.py").symlink_to("../secret.py")
    Path("src/lib/loop").symlink_to("..")


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("src", "[id].py|a.py|b c.md|lib/d.py|lib/e/f.py"),
        ("{}/src/", "[id].py|a.py|b c.md|lib/d.py|lib/e/f.py"),
        ("src/*.py", "[id].py|a.py"),
        ("src/**/*.py", "[id].py|a.py|lib/d.py|lib/e/f.py"),
        ("{}/src/*/?.py", "lib/d.py"),
        ("src/*/e/*", "lib/e/f.py"),
        ("src/[id].py", "[id].py"),
        ("src/b c.md", "b c.md"),
        ("'src/b c.md' src/a.py src/a.*", "b c.md|a.py"),
        ("src/.e*", ".env"),
        ("src/env/*.py", "env/i.py"),
    ],
)
def test_what_is_attached(tmp_path, typed, names):
    found, _ = read_attachments(typed.format(tmp_path))
    assert [file.name for file in found] == [f"src/{name}" for name in names.split("|")]


def test_what_is_no_text_is_told_of():
    assert read_attachments("src")[1] == ["src/logo.png is not UTF-8 text"]
    for typed, cause in {
        "src/*.png": "Nothing there",
        "src/*.rs": "No file matches",
        "src/logo.png": "not UTF-8",
    }.items():
        with pytest.raises(LocalspecError, match=cause):
            read_attachments(typed)


@pytest.mark.parametrize("limit", ["_MOST_FILES", "_MOST_ENTRIES", "_LARGEST_BYTES"])
def test_a_folder_past_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(attachments, limit, 4)
    with pytest.raises(LocalspecError, match=r"^src .* over "):
        read_attachments("src")
