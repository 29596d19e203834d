"""The driver, over either vendor's library."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int32, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from localspec.backends.gpu import modules
from localspec.backends.gpu.api import ALREADY_REACHED, OUT_OF_MEMORY, Api
from localspec.backends.gpu.driver import ALIGNMENT, Card, Driver, Event, Launch, OutOfMemoryError, Prepared
from localspec.errors import LocalspecError

_NON_BLOCKING_STREAM = 1
_SLEEPING_EVENT, _UNTIMED_EVENT = 1, 2
_LAUNCHES_A_TURN = 8
_RELAXED_CAPTURE = 2  # the garbage collector may free pinned memory in the middle of a capture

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
    graph: int | None = None


@dataclass(eq=False)
class _Event(Event):
    handle: int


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
        self._launch_all = _launch_loop().ls_launch_all
        self._launcher = ctypes.cast(api.calls["launch"], c_void_p)
        self._closed = False
        self._owned: list[tuple[str, int]] = []  # each handle, after the call that frees it
        self._pinned: list[_PinnedBlock] = []
        self._prepared: set[_Prepared] = set()
        self._released_graphs: list[int] = []
        self._modules: dict[bool, int] = {}
        self._module: int | None = None
        self._functions: dict[tuple[int, str], int] = {}
        _thread.card = None
        self._stream = self._own("destroy_stream", self._create("create_stream", _NON_BLOCKING_STREAM))

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self._call("memory_info", byref(free), byref(total))
        return free.value

    def load_kernels(self, safe: bool) -> None:
        if safe not in self._modules:
            path = os.fsencode(self._api.module_path(self.card, safe))
            self._modules[safe] = self._own("unload_module", self._create("load_module", path))
        self._module = self._modules[safe]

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
        entries = (_Entry * len(launches))()
        for entry, launch in zip(entries, launches, strict=True):
            _require_portable_shape(launch)
            entry.function, entry.grid, entry.threads = self._function(launch.kernel), launch.grid, launch.threads
            entry.arguments, entry.argument_bytes = launch.arguments, len(launch.arguments)
        prepared = _Prepared(tuple(launches), entries)
        if graph and launches:
            prepared.graph = self._capture(prepared)
        self._prepared.add(prepared)
        return prepared

    def replay(self, prepared: Prepared) -> None:
        if not isinstance(prepared, _Prepared) or prepared not in self._prepared:
            raise ValueError("These launches were released, or belong to another driver.")
        if prepared.graph is None:
            self._queue(prepared)
        else:
            self._call("launch_graph", prepared.graph, self._stream)

    def release(self, prepared: Prepared) -> None:
        if isinstance(prepared, _Prepared) and prepared in self._prepared:
            self._prepared.remove(prepared)
            if prepared.graph is not None:
                self._released_graphs.append(prepared.graph)

    def new_event(self) -> Event:
        return _Event(self._own("destroy_event", self._create("create_event", _SLEEPING_EVENT)))

    def record(self, event: Event) -> None:
        self._call("record_event", cast(_Event, event).handle, self._stream)

    def wait(self, event: Event) -> None:
        self._check(self._status("wait_for_event", cast(_Event, event).handle), "finish its work")

    def seconds_between(self, first: Event, second: Event) -> float:
        milliseconds = c_float()
        self._call("time_events", byref(milliseconds), cast(_Event, first).handle, cast(_Event, second).handle)
        return milliseconds.value / 1000

    def synchronize(self) -> None:
        self._check(self._status("synchronize", self._stream), "finish its work")
        # Some releases of HIP free a graph's arguments while it still runs, so one is destroyed only when idle.
        while self._released_graphs:
            self._call("destroy_instance", self._released_graphs.pop())

    def drain(self) -> None:
        if not self._closed:
            self._status("synchronize", self._stream)

    def reach(self, peer: Card) -> bool:
        possible = c_int32()
        self._call("can_reach", byref(possible), self.card.index, peer.index)
        return bool(possible.value) and self._status("reach", self._api.handle(peer), 0) in (0, ALREADY_REACHED)

    def follow(self, event: Event) -> None:
        self._call("follow_event", self._stream, cast(_Event, event).handle, 0)

    def replay_beside(
        self, prepared: Prepared, peer: Driver, peers: Prepared, meetings: Sequence[tuple[int, int]] = ()
    ) -> None:
        drivers, lists = (self, cast(NativeDriver, peer)), (cast(_Prepared, prepared), cast(_Prepared, peers))
        if not meetings and all(each.graph or not each.launches for each in lists):
            for driver, each in zip(drivers, lists, strict=True):
                driver.replay(each)
            return
        first, second = (len(each.launches) for each in lists)
        turns = range(_LAUNCHES_A_TURN, max(first, second), _LAUNCHES_A_TURN)
        ends = np.array(
            [*(meetings or ((min(end, first), min(end, second)) for end in turns)), (first, second)], np.int32
        )
        sides = (_Side * 2)(*(driver._side(each) for driver, each in zip(drivers, lists, strict=True)))
        roles = ("select", "launch", "record_event", "follow_event")
        calls = (c_void_p * len(roles))(*(ctypes.cast(self._api.calls[role], c_void_p) for role in roles))
        _thread.card = None
        status = _launch_loop().ls_launch_pair(
            calls, self._api.end_of_options, sides, ends.ctypes.data, len(ends), bool(meetings)
        )
        self._check(status, f"queue its work beside {peer.card}")

    def close(self) -> None:
        if self._closed:
            return
        # After a fault any of these may fail, and the fault has been reported already.
        self.drain()
        for prepared in list(self._prepared):
            self.release(prepared)
        for role, handle in reversed(self._owned + [("destroy_instance", graph) for graph in self._released_graphs]):
            self._status(role, handle)
        self._pinned.clear()
        self._closed = True

    @cached_property
    def _meeting_events(self) -> list[int]:
        return [self._own("destroy_event", self._create("create_event", _UNTIMED_EVENT)) for _ in range(2)]

    def _side(self, prepared: _Prepared) -> _Side:
        events = (c_void_p * 2)(*self._meeting_events)
        return _Side(self._api.handle(self.card), self._stream, events, ctypes.addressof(prepared.entries))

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

    def _function(self, kernel: str) -> int:
        if self._module is None:
            raise ValueError("No kernels are loaded.")
        if (self._module, kernel) not in self._functions:
            function = c_void_p()
            if status := self._status("find_kernel", byref(function), self._module, kernel.encode()):
                raise LocalspecError(
                    f"The installed GPU kernels lack {kernel}: {self._api.explain(status)}.\nInstall localspec again."
                )
            self._functions[self._module, kernel] = function.value or 0
        return self._functions[self._module, kernel]

    def _queue(self, prepared: _Prepared) -> None:
        self._select()
        queued, count = c_int32(), len(prepared.launches)
        end = self._api.end_of_options
        if status := self._launch_all(self._launcher, end, self._stream, prepared.entries, count, byref(queued)):
            self._check(status, f"launch the kernel {prepared.launches[queued.value].kernel}")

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
            self._check(status, role.replace("_", " "))

    def _status(self, role: str, *arguments: object) -> int:
        self._select()
        status: int = self._api.calls[role](*arguments)
        return status

    def _select(self) -> None:
        if self._closed:
            raise ValueError("The driver is closed.")
        if getattr(_thread, "card", None) is not self.card:
            self._api.select(self.card)
            _thread.card = self.card

    def _check(self, status: int, action: str) -> None:
        if status == OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"{self.card} has no memory left to {action}. Use a shorter context (-c), or close other programs."
            )
        if status:
            raise LocalspecError(
                f"{self.card} failed to {action}: {self._api.explain(status)}.\n"
                "Try --kernels safe, and run localspec doctor."
            )


@cache
def _launch_loop() -> Any:
    library = ctypes.CDLL(str(modules.installed("launch_loop.so")))
    library.ls_launch_all.argtypes = [c_void_p, c_void_p, c_void_p, c_void_p, c_int32, c_void_p]
    library.ls_launch_pair.argtypes = [c_void_p, c_void_p, c_void_p, c_void_p, c_int32, c_int32]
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
