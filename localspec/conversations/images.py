"""Recognises, reads and checks the image files that the user names. Cheap to import."""

import base64
import re
from typing import BinaryIO

from localspec.errors import ImageError

LARGEST_IMAGE_BYTES = 64 << 20  # in base64 it still fits in a request to a server
SIGNATURE_BYTES = 1024

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/webp": rb"RIFF.{4}WEBPVP8",
    "image/gif": rb"GIF8[79]a[^\0]*\0",  # a text may start with that word, but holds no NUL
}


def media_type(data: bytes) -> str | None:
    """By the first SIGNATURE_BYTES. None if it is no image."""
    head = data[:SIGNATURE_BYTES]
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def data_url(data: bytes) -> str:
    return f"data:{media_type(data) or 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"


def read_image(file: BinaryIO, name: str) -> tuple[bytes, tuple[int, int]]:
    """Its bytes, and its upright width and height. It is decoded whole, so that damage shows now."""
    from localspec.files.images import decode_image

    data = file.read(SIGNATURE_BYTES)
    if media_type(data):  # else it may have no end
        data += file.read(LARGEST_IMAGE_BYTES + 1 - len(data))
    try:
        if not data:
            raise ImageError("It is empty.")
        if len(data) > LARGEST_IMAGE_BYTES:
            raise ImageError(f"It is over {LARGEST_IMAGE_BYTES >> 20} MiB. Scale it down, or save it as a JPEG.")
        return data, decode_image(data).size
    except ImageError as error:
        raise ImageError(f"The image {name} cannot be read. {error}") from None
