"""Copies between the host and a card, through a bounded area of pinned memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.gpu.runtime.driver import Driver
from localspec.program.planner import aligned

HALF_BYTES = 32 << 20


class Staging:
    """Two halves, so that one is filled while the other is on its way."""

    def __init__(self, driver: Driver, on_idle: Callable[[], None]) -> None:
        self._driver, self._on_idle = driver, on_idle
        self._halves = np.split(driver.allocate_pinned(2 * HALF_BYTES), 2)
        self._events = [driver.new_event(), driver.new_event()]  # after the last copy from each half
        self._reads_done = driver.new_event()
        self._in_flight = [False, False]
        self._half = self._used = 0
        self._downloads: list[tuple[NDArray[np.uint8], NDArray[np.uint8]]] = []  # destination, and pinned source

    def upload(self, address: int, size: int, fill: Callable[[NDArray[np.uint8]], object]) -> None:
        """`fill` writes the bytes, of which there are at most HALF_BYTES."""
        room = self._take(size)
        fill(room)
        self._driver.upload(address, room)

    def write(self, address: int, values: NDArray[Any]) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, data.size, HALF_BYTES):
            part = data[start : start + HALF_BYTES]
            room = self._take(part.size)
            room[:] = part
            self._driver.upload(address + start, room)

    def queue_read(self, address: int, out: NDArray[Any]) -> None:
        """`out` is filled by the next wait, or by the end of `reading_ahead`."""
        data = out.reshape(-1).view(np.uint8)
        for start in range(0, data.size, HALF_BYTES):
            part = data[start : start + HALF_BYTES]
            room = self._take(part.size)
            self._driver.download(room, address + start)
            self._downloads.append((part, room))

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Ends by waiting for the reads that were queued before it, but not for the work that is queued within it."""
        if self._downloads:
            self._driver.record(self._reads_done)
        yield
        if self._downloads:
            self._driver.wait(self._reads_done)
            self._copy_out()

    def wait(self) -> None:
        self._driver.synchronize()
        self.note_idle()

    def note_idle(self) -> None:
        """The host has waited for all that the card was asked to do."""
        self._copy_out()
        self._in_flight, self._used = [False, False], 0
        self._on_idle()

    def _copy_out(self) -> None:
        while self._downloads:
            np.copyto(*self._downloads.pop())

    def _take(self, size: int) -> NDArray[np.uint8]:
        if self._used + size > HALF_BYTES:
            self._driver.record(self._events[self._half])
            self._in_flight[self._half] = True
            self._half, self._used = 1 - self._half, 0
            if self._in_flight[self._half] and self._downloads:  # they must be copied out before it is reused
                self.wait()
            elif self._in_flight[self._half]:
                self._driver.wait(self._events[self._half])
        start, self._used = self._used, self._used + aligned(size)
        return self._halves[self._half][start : start + size]
