"""The images of a prompt, as the KV cache and RoPE see them."""

import bisect
import hashlib
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from localspec.program.batch import Span
from localspec.program.operands import Vector

_NO_TOKEN = 1 << 31  # set in every key of an image, and in no token's id


@dataclass(eq=False)
class PromptImage:
    """It stands in the prompt as height * width pad tokens, row by row, between a start and an end token."""

    start: int
    rope_start: int  # the RoPE position of all its tokens, to which M-RoPE adds their y and x
    height: int
    width: int
    digest: bytes  # of its pixels and its size, and of the tower that encodes it
    pixels: Callable[[], NDArray[np.uint8]]  # [y, x, RGB]
    embeddings: Vector | None = None  # [token, width], from when it is encoded until it is prefilled

    @property
    def end(self) -> int:
        return self.start + self.height * self.width

    @property
    def rope_offset(self) -> int:
        """Of the text after it. An image takes only as many RoPE positions as its longer side has tokens."""
        return self.rope_start + max(self.height, self.width) - self.end


def cache_keys(tokens: Sequence[int], images: Sequence[PromptImage]) -> list[int]:
    """What the prefix cache compares. Pads are all alike, so each is replaced by 31 more bits of its image's hash.

    So is the start token, so that even the first pad is cached under 62.
    """
    keys = list(tokens)
    for image in images:
        count = image.end - image.start + 1
        words = struct.unpack(f"<{count}I", hashlib.shake_128(image.digest).digest(4 * count))
        keys[image.start - 1 : image.end] = [word | _NO_TOKEN for word in words]
    return keys


def images_within(images: Sequence[PromptImage], start: int, end: int) -> Sequence[PromptImage]:
    """Those that have any of these positions."""
    return images[_ended_by(images, start) : bisect.bisect_left(images, end, key=lambda each: each.start)]


def with_rope_positions(span: Span, images: Sequence[PromptImage]) -> Span:
    start, end = span.position, span.position + span.rows
    ended = _ended_by(images, start)
    span = replace(span, rope_offset=images[ended - 1].rope_offset if ended else 0)
    if not (within := images_within(images, start, end)):
        return span
    grid = span.rope_positions()
    for image in within:
        own, after = np.arange(max(start, image.start), min(end, image.end)), np.arange(image.end, end)
        grid[own - start] = np.stack(np.broadcast_arrays(image.rope_start, *divmod(own - image.start, image.width)), 1)
        grid[after - start, 0] = after + image.rope_offset
    return replace(span, grid=grid)


def _ended_by(images: Sequence[PromptImage], position: int) -> int:
    return bisect.bisect_right(images, position, key=lambda each: each.end)
