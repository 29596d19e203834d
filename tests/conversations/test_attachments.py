"""Folders, globs and images."""

from pathlib import Path

import pytest
from support.vision_models import picture

from localspec.conversations import attachments, images
from localspec.conversations.attachments import read_attachments
from localspec.conversations.records import Attachment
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


def test_a_file_that_is_left_out_keeps_a_full_stop_in_its_name():
    Path("src/lib/1. Intro.pdf").write_bytes(b"%PDF\0")
    assert read_attachments("src/lib")[1] == ["src/lib/1. Intro.pdf is not UTF-8 text"]


@pytest.mark.parametrize("limit", ["_MOST_FILES", "_MOST_ENTRIES", "_LARGEST_BYTES"])
def test_a_folder_past_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(attachments, limit, 4)
    with pytest.raises(LocalspecError, match=r"^src .* over "):
        read_attachments("src")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_an_image_is_known_by_its_content(kind):
    Path("a.txt").write_bytes(data := picture(40, 30, kind=kind))
    [image], _ = read_attachments("a.txt")
    assert (image.name, image.width, image.height, image.data) == ("a.txt", 40, 30, data)
    assert images.data_url(data).startswith(f"data:image/{kind.lower()};base64,")


def test_a_text_that_starts_like_an_image_is_text():
    Path("a.gif").write_text("GIF89a is a format.")
    assert read_attachments("a.gif")[0] == [Attachment("a.gif", "GIF89a is a format.")]


def test_a_folder_or_glob_gives_its_images_only_if_it_has_no_text():
    for seed, name in enumerate(("0.png", "1.png")):
        Path("src/lib/e", name).write_bytes(picture(seed=seed))
    Path("src/lib/e/2.png").write_bytes(picture()[:-900])
    found, left_out = read_attachments("src/lib/e/*.png")
    assert [file.name for file in found] == ["src/lib/e/0.png", "src/lib/e/1.png"]
    assert left_out == ["The image src/lib/e/2.png cannot be read"]
    found, left_out = read_attachments("src/lib/e")
    assert ([file.name for file in found], left_out[0]) == (
        ["src/lib/e/f.py"],
        "src/lib/e/0.png is an image among text files",
    )


def test_images_past_the_limit_are_refused(monkeypatch):
    for name in ("a.png", "b.png"):
        Path(name).write_bytes(data := picture())
    monkeypatch.setattr(attachments, "LARGEST_IMAGE_BYTES", len(data))
    assert read_attachments("a.png a.png")[0]
    with pytest.raises(LocalspecError, match="MiB of images"):
        read_attachments("a.png b.png")
