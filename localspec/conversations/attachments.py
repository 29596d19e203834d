"""Reads the text files and images that the user names: by their paths, their folder or a glob."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from localspec.conversations.images import LARGEST_IMAGE_BYTES, SIGNATURE_BYTES, media_type, read_image
from localspec.conversations.records import Attached, AttachedImage, Attachment
from localspec.errors import LocalspecError
from localspec.files.disk import read_error
from localspec.files.text import decode_text

_LARGEST_BYTES = 4_000_000  # about a million tokens
_MOST_FILES, _MOST_ENTRIES = 1000, 50_000  # that are attached, and that are looked at
_IMAGE_KINDS = "An image must be a PNG, JPEG, WebP or GIF."
_WILDCARD = re.compile(r"[*?[]")
_GENERATED = ("node_modules", "__pycache__")
_MARKS_OF_GENERATED = ("pyvenv.cfg", "CACHEDIR.TAG", "CMakeCache.txt")


def typed_path(text: str) -> Path:
    """A path as typed, or as a terminal pastes a dropped file: in quotes, with backslashes, or as a URL."""
    text = text.strip()
    if text.startswith("file:///"):
        text = unquote(text.removeprefix("file://"))
    elif not os.path.lexists(text) and (text.startswith(("'", '"')) or "\\" in text):
        with suppress(ValueError):
            (text,) = shlex.split(text)
    if "\0" in text:
        raise LocalspecError("That is no path: it holds a NUL character.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (unlike Path's method, it never raises)


def read_attachments(typed: str) -> tuple[list[Attached], list[str]]:
    """The attachments, and why each other file of a folder or a glob is left out. A file that is named must do."""
    attachments: dict[Path, Attached] = {}
    left_out: list[str] = []
    text_size = image_size = 0
    for place in _places(typed):
        for path, file in _read_place(place, left_out):
            if attachments.setdefault(path, file) is not file:
                continue
            if isinstance(file, Attachment):
                text_size += len(file.text)
            elif (image_size := image_size + len(file.data)) > LARGEST_IMAGE_BYTES:
                raise LocalspecError(f"{place} comes to over {LARGEST_IMAGE_BYTES >> 20} MiB of images. Attach a part.")
            if text_size > _LARGEST_BYTES or len(attachments) > _MOST_FILES:
                limits = f"{_LARGEST_BYTES // 10**6} MB or {_MOST_FILES:,} files"
                raise LocalspecError(f"{place} comes to over {limits}, more than a context holds. Attach a part.")
    if not attachments:
        raise LocalspecError(f"Nothing there can be attached: {left_out[0]}.")
    return list(attachments.values()), left_out


def read_attachment(path: Path, name: str | None = None) -> Attached:
    name = os.fsencode(name or path.name).decode(errors="replace")
    try:
        if path.exists() and not path.is_file():
            raise LocalspecError(f"{path} is not a plain file. Name a text file or an image.")
        with path.open("rb") as file:
            if _is_image(path):
                data, size = read_image(file, str(path))
                return AttachedImage(name, hashlib.sha256(data).hexdigest(), *size, data=data)
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise read_error(path, error) from None
    if len(content) > _LARGEST_BYTES:
        limit = f"{_LARGEST_BYTES // 10**6} MB"
        raise LocalspecError(f"{path} is over {limit}, more than a context holds. Attach a part. {_IMAGE_KINDS}")
    try:
        text = decode_text(content)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise LocalspecError(f"{path} is not UTF-8 text. If it is text, save it as UTF-8. {_IMAGE_KINDS}")
    if not text.strip():
        raise LocalspecError(f"{path} is empty.")
    return Attachment(name, text)


def _read_place(place: Path, left_out: list[str]) -> Iterator[tuple[Path, Attached]]:
    """A folder or a glob gives its images only if it has no text: a project's icons are not meant."""
    if not os.path.isdir(place) and (os.path.lexists(place) or not _WILDCARD.search(str(place))):  # noqa: PTH112
        yield place, read_attachment(place, _name(place, place, is_named=True))
        return
    if not (found := _files(place)):
        raise LocalspecError(f"No file matches {place}. Hidden and generated ones count only if they are named.")
    images, has_text = set(filter(_is_image, found)), False
    for path in sorted(found, key=images.__contains__):
        if path in images and has_text:
            left_out.append(f"{path} is an image among text files")
            continue
        try:
            yield path, read_attachment(path, _name(path, place, is_named=False))
            has_text = path not in images
        except LocalspecError as error:
            before, name, after = str(error).partition(str(path))  # which may itself hold a full stop
            left_out.append(before + name + after.partition(". ")[0].removesuffix("."))


def _is_image(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # reading it whole reports that
        return media_type(file.read(SIGNATURE_BYTES)) is not None
    return False


def _places(typed: str) -> list[Path]:
    """One, which may hold spaces, unless each word names something: a terminal pastes several dropped files so."""
    with suppress(ValueError):
        words = list(map(typed_path, shlex.split(typed)))
        named = len(words) > 1 and all(os.path.lexists(word) or _WILDCARD.search(str(word)) for word in words)
        if named and not os.path.lexists(typed_path(typed)):
            return words
    return [typed_path(typed)]


def _name(path: Path, place: Path, is_named: bool) -> str:
    """With as much of its path as tells it from the others, and nothing of the folders above those."""
    if not path.is_absolute() and ".." not in path.parts:
        return str(path)
    return path.name if is_named else str(Path(_root(place).resolve().name, path.relative_to(_root(place))))


def _root(place: Path) -> Path:
    return next(each for each in (place, *place.parents) if os.path.isdir(each) or each == each.parent)  # noqa: PTH112


def _files(place: Path) -> list[Path]:
    """Of a folder or a glob, in order. The search leaves out links, which may lead anywhere."""
    seen = 0

    def matches(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
        nonlocal seen
        part, *rest = parts or ["**"]
        if part == "**" and rest:
            yield from matches(folder, rest)
        with suppress(PermissionError), os.scandir(folder) as entries:
            for entry in entries:
                if (seen := seen + 1) > _MOST_ENTRIES:
                    raise LocalspecError(f"{place} takes a search of over {_MOST_ENTRIES:,} files. Name fewer folders.")
                path, is_hidden = folder / entry.name, entry.name.startswith(".") and not part.startswith(".")
                if entry.is_symlink() or is_hidden or not fnmatchcase(entry.name, part):
                    continue
                if entry.is_dir() and (entry.name == part or not _is_generated(path)):
                    yield from matches(path, parts if part == "**" else rest) if part == "**" or rest else ()
                elif entry.is_file() and not rest:
                    yield path

    return sorted(set(matches(_root(place), place.relative_to(_root(place)).parts)))


def _is_generated(folder: Path) -> bool:
    return folder.name in _GENERATED or any(os.path.lexists(folder / mark) for mark in _MARKS_OF_GENERATED)
