"""Moves KV cache pages and checkpoints between a card and the host, beside the stream of passes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.gpu.runtime.driver import Driver, Event
from localspec.program.planner import aligned

SEGMENT_BYTES = 16 << 20

Bytes = NDArray[np.uint8]
Transfer = tuple[int, NDArray[Any]]  # a device address, and the host's array


@dataclass(eq=False)
class _Segment:
    """Of the ring of pinned memory."""

    memory: Bytes
    done: Event  # after its last copy
    used: int = 0
    in_flight: bool = False  # no wait is known to have passed `done`
    downloads: list[tuple[Bytes, Bytes, "Future[None]"]] = field(default_factory=list)  # to, from, and its end
    unloading: Future[None] | None = None  # the latest copying of its downloads out of pinned memory


class CopyStream:
    """A batch of copies starts after the passes that are queued, and the host waits only if the ring is full.

    A thread takes downloads out of the ring. It never calls the runtime. Each event is recorded before anything is
    made to wait for it, so both streams may share one hardware queue.
    """

    def __init__(self, passes: Driver, ring_bytes: int) -> None:
        self._passes, self._driver = passes, passes.another_stream()
        count = 2 + -(-ring_bytes // SEGMENT_BYTES)
        memory = np.split(self._driver.allocate_pinned(count * SEGMENT_BYTES), count)
        self._ring = deque(_Segment(each, self._driver.new_event()) for each in memory)  # the last is being filled
        self._passes_queued, self._copies_queued = passes.new_event(), self._driver.new_event()
        self._joined = True
        self._thread = ThreadPoolExecutor(1, "copy stream")

    def download(self, transfers: Sequence[Transfer]) -> Callable[[], None]:
        """The function returns once the arrays are filled. Any thread may call it, after the next `note_idle`."""
        self._follow_passes()
        ends = []
        for address, out in transfers:
            for at, part, room in self._pieces(address, out):
                self._driver.download(room, at)
                ends.append(end := Future[None]())
                self._ring[-1].downloads.append((part, room, end))
        return ends[-1].result if ends else lambda: None  # they end in order

    def upload(self, transfers: Sequence[Transfer]) -> None:
        self._follow_passes()
        for address, values in transfers:
            for at, part, room in self._pieces(address, np.ascontiguousarray(values)):
                room[:] = part
                self._driver.upload(at, room)

    def join(self) -> None:
        """Later passes wait for the copies that are queued. The host does not."""
        if not self._joined:
            self._driver.record(self._copies_queued)
            self._passes.follow(self._copies_queued)
            self._joined = True

    def note_idle(self) -> None:
        """The host has waited for the passes' stream, after a `join`."""
        for segment in self._ring:
            if segment.downloads:
                self._unload(segment)
            segment.in_flight = False

    def _follow_passes(self) -> None:
        self._passes.record(self._passes_queued)
        self._driver.follow(self._passes_queued)
        self._joined = False

    def _pieces(self, address: int, array: NDArray[Any]) -> Iterator[tuple[int, Bytes, Bytes]]:
        """The address of each piece, its bytes in the array, and its room in the ring's last segment."""
        data = array.reshape(-1).view(np.uint8)
        while data.size:
            if self._ring[-1].used >= SEGMENT_BYTES:
                self._turn()
            segment = self._ring[-1]
            room = segment.memory[segment.used :][: data.size]
            segment.used += aligned(room.size)
            yield address, data[: room.size], room
            address, data = address + room.size, data[room.size :]

    def _turn(self) -> None:
        self._driver.record(self._ring[-1].done)
        self._ring[-1].in_flight = True
        if (oldest := self._ring[0]).in_flight:
            self._driver.wait(oldest.done)
            self._unload(oldest)
        if oldest.unloading:
            oldest.unloading.result()
        oldest.used, oldest.in_flight = 0, False
        self._ring.rotate(-1)

    def _unload(self, segment: _Segment) -> None:
        downloads, segment.downloads = segment.downloads, []
        segment.unloading = self._thread.submit(_copy_out, downloads)


def _copy_out(downloads: list[tuple[Bytes, Bytes, Future[None]]]) -> None:
    for part, room, end in downloads:
        np.copyto(part, room)
        end.set_result(None)
