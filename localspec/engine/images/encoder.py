"""Runs the vision tower, a slice of time at a step, and remembers what the latest images came to."""

import time
from collections.abc import Iterator
from operator import attrgetter

import numpy as np
from cachetools import LRUCache

from localspec.backends.device import Device
from localspec.backends.liveness import note_progress
from localspec.cache.images import PromptImage
from localspec.engine.images.programs import TowerPrograms
from localspec.errors import ImageError
from localspec.program.operands import Vector

SLICE_SECONDS = 0.1  # after which other requests get a turn
QUEUED_PASSES = 8  # between two looks at the clock, on a card
_REMEMBERED_BYTES = 512 << 20  # 26,000 tokens of the 27B's


class ImageEncoder:
    """The device has loaded the programs. It holds one image at a time, so starting an encoding spoils any other."""

    def __init__(self, device: Device, programs: TowerPrograms) -> None:
        self.device, self._programs, self.path = device, programs, programs.tower.file.path
        self._encoded = LRUCache[bytes, Vector](_REMEMBERED_BYTES, attrgetter("nbytes"))

    def forget(self) -> None:
        self._encoded.clear()

    def encoding(self, image: PromptImage, *, cached: bool = True) -> Iterator[bool]:
        """Each step does a slice of the work, and says whether that has given the image its embeddings.

        A prompt that parts from the prefix cache before an image must prefill it again, but need not encode it.
        """
        if not (cached and (embeddings := self._encoded.get(image.digest)) is not None):
            parts: list[Vector] = []
            yield from self._slices(image, parts)
            if not np.isfinite(embeddings := np.concatenate(parts)).all():
                raise ImageError(
                    f"The vision tower's output is not a number. {self.path} may be damaged: download it again."
                )
            if embeddings.nbytes <= _REMEMBERED_BYTES:
                self._encoded[image.digest] = embeddings
        image.embeddings = embeddings
        yield True

    def _slices(self, image: PromptImage, parts: list[Vector]) -> Iterator[bool]:
        device, programs, deadline = self.device, self._programs, time.perf_counter() + SLICE_SECONDS
        device.allocate_deferred()
        pixels = image.pixels()
        for index, (program, batch) in enumerate(programs.passes(image.height, image.width), 1):
            for buffer, rows in programs.inputs(pixels, batch).items() if program is programs.embed else ():
                device.write(buffer, rows)
            device.run(program, batch)
            if program is programs.merge:
                parts.append(device.read(programs.output.buffer, 0, batch.rows))
            if not device.asynchronous or index % QUEUED_PASSES == 0:
                device.wait()
                note_progress()
                if time.perf_counter() > deadline:
                    yield False
                    deadline = time.perf_counter() + SLICE_SECONDS
