"""The driver, over either vendor's library."""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from ctypes import byref, c_float, c_int32, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from localspec.backends.gpu import modules
from localspec.backends.gpu.runtime import deadlines
from localspec.backends.gpu.runtime.api import ALREADY_REACHED, KERNEL_FAULTS, OUT_OF_MEMORY, Api, action_of
from localspec.backends.gpu.runtime.driver import (
    ALIGNMENT,
    Card,
    Driver,
    Event,
    Launch,
    LaunchError,
    Manner,
    OutOfMemoryError,
    Prepared,
)
from localspec.backends.liveness import note_progress
from localspec.errors import DeviceLostError, LocalspecError

_NON_BLOCKING_STREAM = 1
_SLEEPING_EVENT, _UNTIMED_EVENT = 1, 2
_LAUNCHES_A_TURN = 8
_RELAXED_CAPTURE = 2  # the garbage collector may free pinned memory in the middle of a capture
_MARK_ARGUMENTS = struct.Struct("QI4x")

_thread = threading.local()  # both libraries keep a current card for each thread


class _Entry(ctypes.Structure):
    """ls_launch"""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint32 * 3),
        ("threads", c_uint32),
        ("arguments", ctypes.c_char_p),
        ("argument_bytes", c_size_t),
    )


class _Side(ctypes.Structure):
    """ls_side"""

    _fields_ = (("card", c_void_p), ("stream", c_void_p), ("events", c_void_p * 2), ("launches", c_void_p))


@dataclass(eq=False)
class _Prepared(Prepared):
    launches: tuple[Launch, ...]
    entries: Any
    for_graph: bool
    graph: int | None = None
    marked_entries: Any = None  # a mark_launch, and then the launch that it numbers


@dataclass(frozen=True)
class _PinnedBlock:
    memory: Any  # freed with its last reference
    start: int
    size: int
    device_address: int


class NativeDriver(Driver):
    def __init__(self, api: Api, card: Card) -> None:
        self.card = card
        self._api = api
        self._launch_all = deadlines.limited(_launch_loop().ls_launch_all, "take a launch")
        self._launch_in_turns = deadlines.limited(_launch_loop().ls_launch_in_turns, "take a launch")
        self._launcher = ctypes.cast(api.entry_points["launch"], c_void_p)
        self._closed = False
        self._owned: list[tuple[str, int]] = []  # each handle, after the call that frees it
        self._pinned: list[_PinnedBlock] = []
        self._prepared: set[_Prepared] = set()
        self._released_graphs: list[int] = []
        self._modules: dict[bool, int] = {}
        self._other_streams: list[Driver] = []
        self._safe: bool | None = None
        self._stepped_down: Collection[str] = ()
        self._manner: Manner = "in a graph"
        self._in_flight: _Prepared | None = None  # the latest replay, until the stream has been waited for
        self._mark = np.zeros(1, np.uint32)  # once launches are marked it is pinned, and an index into _labels
        self._labels = ["before its first launch"]
        self._functions: dict[tuple[int, str], int] = {}
        _thread.card = None
        self._stream = self._own("destroy_stream", self._create("create_stream", _NON_BLOCKING_STREAM))
        deadlines.drivers.add(self)

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self._call("memory_info", byref(free), byref(total))
        return free.value

    def another_stream(self) -> Driver:
        self._other_streams.append(NativeDriver(self._api, self.card))
        return self._other_streams[-1]

    def kernels_digest(self) -> list[str]:
        return [self._api.module_digest(self.card, build) for build in sorted(self._modules)]

    def load_kernels(self, safe: bool, stepped_down: Collection[str] = ()) -> None:
        for build in {safe, safe or bool(stepped_down)} - self._modules.keys():
            path = os.fsencode(self._api.module_path(self.card, build))
            self._modules[build] = self._own("unload_module", self._create("load_module", path))
        self._safe, self._stepped_down = safe, stepped_down

    def set_manner(self, manner: Manner) -> None:
        self._manner = manner
        for prepared in self._prepared:
            self._make_ready(prepared)

    def allocate(self, size: int) -> int:
        return self._allocate_aligned(size, self._api.calls["allocate"])

    def allocate_shared(self, size: int) -> int:
        return self._allocate_aligned(size, self._api.allocate_shared)

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        start, held = c_void_p(), max(size, 1)
        status = self._status("allocate_pinned", byref(start), held, self._api.pinned_flags)
        if status == OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"The host cannot pin {_mebibytes(size)} of memory for {self.card}. Close other programs and try again."
            )
        self._check(status, "allocate pinned memory")
        memory: Any = (ctypes.c_uint8 * held).from_address(start.value or 0)
        weakref.finalize(memory, self._api.calls["free_pinned"], start).atexit = False
        self._pinned.append(_PinnedBlock(memory, ctypes.addressof(memory), held, self._create("map_pinned", start, 0)))
        return np.frombuffer(memory, np.uint8, size)

    def device_address(self, pinned: NDArray[Any]) -> int:
        start, block = self._locate(pinned)
        return block.device_address + start - block.start

    def upload(self, address: int, pinned: NDArray[Any]) -> None:
        if pinned.size:
            self._call("upload", address, self._locate(pinned)[0], pinned.nbytes, self._stream)

    def download(self, pinned: NDArray[Any], address: int) -> None:
        if pinned.size:
            self._call("download", self._locate(pinned)[0], address, pinned.nbytes, self._stream)

    def zero(self, address: int, size: int) -> None:
        if size:
            self._call("fill", address, 0, size, self._stream)

    def prepare(self, launches: Sequence[Launch], graph: bool) -> Prepared:
        prepared = _Prepared(tuple(launches), self._entries(launches), graph and bool(launches))
        self._make_ready(prepared)
        self._prepared.add(prepared)
        return prepared

    def replay(self, prepared: Prepared) -> None:
        if not isinstance(prepared, _Prepared) or prepared not in self._prepared:
            raise ValueError("These launches were released, or belong to another driver.")
        self._note_in_flight(prepared)
        if self._in_graph(prepared):
            self._call("launch_graph", prepared.graph, self._stream)
        else:
            self._queue(prepared)

    def release(self, prepared: Prepared) -> None:
        if isinstance(prepared, _Prepared) and prepared in self._prepared:
            self._prepared.remove(prepared)
            if prepared.graph is not None:
                self._released_graphs.append(prepared.graph)

    def new_event(self) -> Event:
        return Event(self._own("destroy_event", self._create("create_event", _SLEEPING_EVENT)))

    def record(self, event: Event) -> None:
        self._call("record_event", event, self._stream)

    def wait(self, event: Event) -> None:
        self._call("wait_for_event", event)

    def seconds_between(self, first: Event, second: Event) -> float:
        milliseconds = c_float()
        self._call("time_events", byref(milliseconds), first, second)
        return milliseconds.value / 1000

    def synchronize(self) -> None:
        self._call("synchronize", self._stream)
        self._in_flight = None
        note_progress()
        # Some releases of HIP free a graph's arguments while it still runs, so one is destroyed only when idle.
        while self._released_graphs:
            self._call("destroy_instance", self._released_graphs.pop())

    def drain(self) -> None:
        if not self._closed:
            self._status("synchronize", self._stream)
            self._in_flight = None

    def last_mark(self) -> int:
        return int(self._mark[0])

    def give_up(self) -> str | None:
        if self._in_flight is None:
            return None
        launches, place = self._in_flight.launches, f"{self.card.kind}:{self.card.index}"
        if self._manner == "marked":
            return f"{place} was {self._labels[self.last_mark()]}"
        if self.on_unnamed_fault:
            self.on_unnamed_fault()
        form = "a graph" if self._in_graph(self._in_flight) else "a list"
        last = next((each for each in reversed(launches) if each.kernel != "end_pass"), launches[-1])
        work = f"{place} was last given {form} of {len(launches)} launches that ends with {last.kernel}"
        return work + ", so the next load will step down" * bool(self.on_unnamed_fault)

    def reach(self, peer: Card) -> bool:
        possible = c_int32()
        self._call("can_reach", byref(possible), self.card.index, peer.index)
        return bool(possible.value) and self._status("reach", self._api.handle(peer), 0) in (0, ALREADY_REACHED)

    def follow(self, event: Event) -> None:
        self._call("follow_event", self._stream, event, 0)

    def replay_beside(
        self, prepared: Prepared, peers: Mapping[Driver, Prepared], meetings: Sequence[Sequence[int]] = ()
    ) -> None:
        lists = cast(dict[NativeDriver, _Prepared], {self: prepared, **peers})
        if not meetings and all(self._in_graph(each) or not each.launches for each in lists.values()):
            for driver, each in lists.items():
                driver.replay(each)
            return
        lengths = [len(each.launches) for each in lists.values()]
        turns = (np.minimum(lengths, end) for end in range(_LAUNCHES_A_TURN, max(lengths), _LAUNCHES_A_TURN))
        ends = self._entries_a_launch * np.array([*(meetings or turns), lengths], np.int32)
        sides = (_Side * len(lists))(*(driver._side(each) for driver, each in lists.items()))
        roles = ("select", "launch", "record_event", "follow_event")
        calls = (c_void_p * len(roles))(*(ctypes.cast(self._api.entry_points[role], c_void_p) for role in roles))
        _thread.card = None
        status = self._launch_in_turns(
            calls, self._api.end_of_options, sides, len(sides), ends.ctypes.data, len(ends), bool(meetings)
        )
        self._check(status, "queue its work beside the other cards'")

    def close(self) -> None:
        if self._closed:
            return
        # After a fault any of these may fail, and the fault has been reported already.
        self.drain()
        for stream in self._other_streams:
            stream.close()
        for prepared in list(self._prepared):
            self.release(prepared)
        for role, handle in reversed(self._owned + [("destroy_instance", graph) for graph in self._released_graphs]):
            self._status(role, handle)
        deadlines.drivers.discard(self)
        self._mark = self._mark.copy()  # a view would keep its pinned memory
        self._pinned.clear()
        self._closed = True

    @cached_property
    def _meeting_events(self) -> list[int]:
        return [self._own("destroy_event", self._create("create_event", _UNTIMED_EVENT)) for _ in range(2)]

    def _side(self, prepared: _Prepared) -> _Side:
        events = (c_void_p * 2)(*self._meeting_events)
        self._note_in_flight(prepared)
        return _Side(self._api.handle(self.card), self._stream, events, ctypes.addressof(self._plain(prepared)))

    def _allocate_aligned(self, size: int, allocator: Callable[[Any, int], int]) -> int:
        size = _round_up(max(size, 1))
        address = self._allocate(size, allocator)
        if address % ALIGNMENT:
            self._call("free", address)
            address = self._allocate(size + ALIGNMENT, allocator)
        return _round_up(self._own("free", address))

    def _allocate(self, size: int, allocator: Callable[[Any, int], int]) -> int:
        address = c_void_p()
        self._select()
        status = allocator(byref(address), size) if size <= self.card.total_bytes else OUT_OF_MEMORY
        if status == OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"{self.card} is out of memory: {_mebibytes(size)} more are needed, and "
                f"{_mebibytes(self.free_bytes())} of {_mebibytes(self.card.total_bytes)} are free.\n"
                "Use a shorter context (-c), a quantized cache (-ctk, -ctv) or a smaller file, or close other programs."
            )
        self._check(status, "allocate memory")
        return address.value or 0

    def _locate(self, pinned: NDArray[Any]) -> tuple[int, _PinnedBlock]:
        start = pinned.ctypes.data
        for block in self._pinned if pinned.flags.c_contiguous else ():
            if block.start <= start <= block.start + block.size - pinned.nbytes:
                return start, block
        raise ValueError("The array is not a contiguous view of this driver's pinned memory.")

    def _entries(self, launches: Sequence[Launch]) -> Any:
        entries = (_Entry * len(launches))()
        for entry, launch in zip(entries, launches, strict=True):
            _require_portable_shape(launch)
            entry.function, entry.grid, entry.threads = self._function(launch.kernel), launch.grid, launch.threads
            entry.arguments, entry.argument_bytes = launch.arguments, len(launch.arguments)
        return entries

    def _make_ready(self, prepared: _Prepared) -> None:
        """For the present manner, so that a replay allocates nothing."""
        if self._in_graph(prepared) and prepared.graph is None:
            prepared.graph = self._capture(prepared)
        if self._manner == "marked" and prepared.marked_entries is None:
            prepared.marked_entries = self._entries(list(self._with_marks(prepared.launches)))

    def _with_marks(self, launches: Sequence[Launch]) -> Iterator[Launch]:
        for index, launch in enumerate(launches, 1):
            yield Launch("mark_launch", (1, 1, 1), 32, _MARK_ARGUMENTS.pack(self._mark_address, len(self._labels)))
            yield launch
            self._labels.append(f"in the kernel {launch.kernel}, launch {index} of {len(launches)}")

    @cached_property
    def _mark_address(self) -> int:
        words = self.allocate_pinned(16).view(np.uint32)
        words[:] = 0
        self._mark = words
        return self.device_address(words)

    def _in_graph(self, prepared: _Prepared) -> bool:
        return prepared.for_graph and self._manner == "in a graph"

    def _plain(self, prepared: _Prepared) -> Any:
        return prepared.marked_entries if self._manner == "marked" else prepared.entries

    @property
    def _entries_a_launch(self) -> int:
        return 2 if self._manner == "marked" else 1

    def _note_in_flight(self, prepared: _Prepared) -> None:
        if prepared.launches:
            self._in_flight = prepared

    def _function(self, kernel: str) -> int:
        if self._safe is None:
            raise ValueError("No kernels are loaded.")
        module = self._modules[safe := self._safe or kernel in self._stepped_down]
        kernel = modules.SAFE_INSTEAD.get(kernel, kernel) if safe else kernel
        if (module, kernel) not in self._functions:
            function = c_void_p()
            if status := self._status("find_kernel", byref(function), module, kernel.encode()):
                raise LocalspecError(
                    f"The installed GPU kernels lack {kernel}: {self._api.explain(status)}.\nInstall localspec again."
                )
            self._functions[module, kernel] = function.value or 0
        return self._functions[module, kernel]

    def _queue(self, prepared: _Prepared) -> None:
        self._select()
        queued, entries, end = c_int32(), self._plain(prepared), self._api.end_of_options
        if status := self._launch_all(self._launcher, end, self._stream, entries, len(entries), byref(queued)):
            self._check(status, f"launch the kernel {prepared.launches[queued.value // self._entries_a_launch].kernel}")

    def _capture(self, prepared: _Prepared) -> int:
        graph = c_void_p()
        self._call("begin_capture", self._stream, _RELAXED_CAPTURE)
        try:
            try:
                self._queue(prepared)
            finally:
                status = self._status("end_capture", self._stream, byref(graph))
            self._check(status, "capture a graph")
            return self._create("instantiate_graph", graph, 0)
        finally:
            if graph:
                self._status("destroy_graph", graph)

    def _own(self, freeing_role: str, handle: int) -> int:
        self._owned.append((freeing_role, handle))
        return handle

    def _create(self, role: str, *arguments: object) -> int:
        handle = c_void_p()
        self._call(role, byref(handle), *arguments)
        return handle.value or 0

    def _call(self, role: str, *arguments: object) -> None:
        if status := self._status(role, *arguments):
            self._check(status, action_of(role))

    def _status(self, role: str, *arguments: object) -> int:
        self._select()
        return self._api.calls[role](*arguments)

    def _select(self) -> None:
        if self._closed:
            raise ValueError("The driver is closed.")
        if getattr(_thread, "card", None) is not self.card:
            self._api.select(self.card)
            _thread.card = self.card

    def _check(self, status: int, action: str) -> None:
        if status in KERNEL_FAULTS or (status and action == deadlines.WAITING):
            cause = f"{self.card} failed to finish its work: {self._api.explain(status)}{deadlines.lost_work()}."
            raise DeviceLostError(f"{cause}\n{deadlines.REPORT_CURE}")
        if status == OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"{self.card} has no memory left to {action}. Use a shorter context (-c), or close other programs."
            )
        if status:
            raise LaunchError(
                f"{self.card} failed to {action}: {self._api.explain(status)}.\n"
                f"Try --kernels safe. {deadlines.REPORT_CURE}"
            )


@cache
def _launch_loop() -> Any:
    library = ctypes.CDLL(str(modules.installed("launch_loop.so")))
    library.ls_launch_all.argtypes = [c_void_p, c_void_p, c_void_p, c_void_p, c_int32, c_void_p]
    library.ls_launch_in_turns.argtypes = [c_void_p, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_int32]
    return library


def _require_portable_shape(launch: Launch) -> None:
    """HIP counts a grid's width in threads, in 32 bits, and CUDA its other sides in 16."""
    width, height, depth = launch.grid
    if launch.threads not in range(32, 1025, 32) or not (
        0 < width * launch.threads < 1 << 32 and 0 < height < 1 << 16 and 0 < depth < 1 << 16
    ):
        raise ValueError(f"{launch.kernel} cannot be launched as {launch.grid} groups of {launch.threads} threads.")


def _round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.0f} MiB"
