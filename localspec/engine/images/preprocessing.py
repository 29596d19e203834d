"""Decodes an image and scales it to whole tokens, once for all the requests that resend it."""

import hashlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from PIL.Image import Resampling

from localspec.files.images import decode_image, stored_size

_REMEMBERED_FILES = 4096
_REMEMBERED_BYTES = 256 << 20  # of pixels that may yet be encoded. Any others are decoded again


def grid_of(height: int, width: int, token_size: int, fewest: int, most: int) -> tuple[int, int]:
    """The rows and columns of tokens for so many pixels, as transformers' smart_resize has them, but never too many."""
    sides = [round(each / token_size) for each in (height, width)]
    area = height * width / token_size**2
    if math.prod(sides) > most:
        sides = [max(1, math.floor(each / math.sqrt(area / most) / token_size)) for each in (height, width)]
    elif math.prod(sides) < fewest:
        sides = [math.ceil(each * math.sqrt(fewest / area) / token_size) for each in (height, width)]
    shorter = min(*sides, math.isqrt(most))
    longer = min(max(sides), most // shorter)
    return (shorter, longer) if height < width else (longer, shorter)


@dataclass(frozen=True)
class ScaledImage:
    height: int  # in tokens
    width: int
    digest: bytes
    pixels: Callable[[], NDArray[np.uint8]]


class Preprocessor:
    """Safe to share between threads. `tower` goes into each digest: it must name all that decides the embeddings."""

    def __init__(self, token_size: int, fewest_tokens: int, most_tokens: int, tower: str = "") -> None:
        self._token_size, self._limits, self._tower = token_size, (fewest_tokens, most_tokens), tower
        self._files = LRUCache[bytes, tuple[int, int, bytes]](_REMEMBERED_FILES)
        self._pixels = LRUCache[bytes, NDArray[np.uint8]](_REMEMBERED_BYTES, attrgetter("nbytes"))
        self._caches = threading.Lock()
        self._decoding = threading.Lock()  # so that large images take their memory one at a time

    def tokens(self, data: bytes) -> int:
        """From the header alone. Turning an image does not change the number."""
        width, height = stored_size(data)
        return math.prod(grid_of(height, width, self._token_size, *self._limits))

    def scaled(self, data: bytes) -> ScaledImage:
        file = hashlib.sha256(data).digest()
        with self._caches:
            known = self._files.get(file)
        if known is None:
            pixels = self._pixels_of(file, data)
            digest = hashlib.sha256(f"{self._tower} {pixels.shape}".encode())
            digest.update(pixels.data)
            known = pixels.shape[0] // self._token_size, pixels.shape[1] // self._token_size, digest.digest()
            with self._caches:
                self._files[file] = known
        return ScaledImage(*known, lambda: self._pixels_of(file, data))

    def _pixels_of(self, file: bytes, data: bytes) -> NDArray[np.uint8]:
        with self._caches:
            pixels = self._pixels.get(file)
        if pixels is None:
            with self._decoding:
                image, size = decode_image(data), self._token_size
                rows, columns = grid_of(image.height, image.width, size, *self._limits)
                pixels = np.asarray(image.resize((columns * size, rows * size), Resampling.BICUBIC))
            with self._caches:
                self._pixels[file] = pixels
        return pixels
