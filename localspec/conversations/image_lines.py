"""The lines of a saved conversation that hold its images: {"image":{"length":N,"base64":"..."}}

A question names an image by the SHA-256 of its bytes, so a damaged one is as good as missing. N counts the base64's
characters, which lets a reader seek past them. As each file holds its own images, they go wherever it goes.
"""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import BinaryIO

from localspec.conversations.records import AttachedImage, Question

_OPENING, _CLOSING = b'{"image":{"length":%d,"base64":"', b'"}}\n'
_OPENED = re.compile(rb'\{"image":\{"length":(\d{1,10}),"base64":"')
_CLOSED = re.compile(rb'[A-Za-z0-9+/=]{60}"\}\}\n')
_PEEK_BYTES = 64


@dataclass(frozen=True)
class ImageData:
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, line: object) -> "ImageData | None":
        """From a parsed line, which may be of another kind. It raises ValueError if the base64 is damaged."""
        match line:
            case {"image": {"base64": str(text)}}:
                return cls(base64.b64decode(text))
        return None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def line(self) -> bytes:
        text = base64.b64encode(self.data)
        return b"".join([_OPENING % len(text), text, _CLOSING])


def is_damaged_image(line: bytes, before: Sequence[object]) -> bool:
    """Whether a line that does not parse stands where an image would, looks like one, and has swallowed no other."""
    last = next((record for record in reversed(before) if not isinstance(record, ImageData)), None)
    is_due = isinstance(last, Question) and bool(last.images)
    looks_so = line.startswith(b'{"image"') or bool(_CLOSED.fullmatch(line[-_PEEK_BYTES:]))
    return is_due and looks_so and line.count(b'":') <= _OPENING.count(b'":')


def skipping_images(file: BinaryIO) -> Iterator[bytes]:
    """Its lines, with a blank one for each image of the length that it states."""
    while start := file.readline(_PEEK_BYTES):
        if opened := _OPENED.match(start):
            resume = file.tell()
            file.seek(opened.end() + int(opened[1]) - len(start), os.SEEK_CUR)
            if file.read(len(_CLOSING)) == _CLOSING:
                yield b"\n"
                continue
            file.seek(resume)
        yield start if start.endswith(b"\n") else start + file.readline()


def filled(question: Question, found: Mapping[str, bytes]) -> Question:
    """With the data of each image, by its hash."""
    attachments = (
        replace(each, data=found.get(each.sha256, b"")) if isinstance(each, AttachedImage) else each
        for each in question.attachments
    )
    return replace(question, attachments=tuple(attachments))
