"""The calls that HIP and CUDA have in common, which differ only in name."""

import ctypes
import hashlib
from abc import ABC, abstractmethod
from ctypes import c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from localspec.backends.gpu.runtime import deadlines
from localspec.backends.gpu.runtime.driver import Card, Kind
from localspec.errors import LocalspecError

OUT_OF_MEMORY, NO_DEVICE, ALREADY_REACHED = 2, 100, 704
# What a kernel did wrong, which any later call may report: a bad address, instruction or stack, or a timeout.
KERNEL_FAULTS = frozenset((700, 702, *range(714, 720)))

_P = c_void_p
_CALLS: dict[str, tuple[str, str, list[Any]]] = {
    "initialize": ("hipInit", "cuInit", [c_uint]),
    "version": ("hipRuntimeGetVersion", "cuDriverGetVersion", [_P]),
    "count_cards": ("hipGetDeviceCount", "cuDeviceGetCount", [_P]),
    "bus_address": ("hipDeviceGetPCIBusId", "cuDeviceGetPCIBusId", [_P, c_int, c_int]),
    "memory_info": ("hipMemGetInfo", "cuMemGetInfo_v2", [_P, _P]),
    "allocate": ("hipMalloc", "cuMemAlloc_v2", [_P, c_size_t]),
    "free": ("hipFree", "cuMemFree_v2", [_P]),
    "allocate_pinned": ("hipHostMalloc", "cuMemHostAlloc", [_P, c_size_t, c_uint]),
    "free_pinned": ("hipHostFree", "cuMemFreeHost", [_P]),
    "map_pinned": ("hipHostGetDevicePointer", "cuMemHostGetDevicePointer_v2", [_P, _P, c_uint]),
    "upload": ("hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2", [_P, _P, c_size_t, _P]),
    "download": ("hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2", [_P, _P, c_size_t, _P]),
    "fill": ("hipMemsetD8Async", "cuMemsetD8Async", [_P, c_ubyte, c_size_t, _P]),
    "create_stream": ("hipStreamCreateWithFlags", "cuStreamCreate", [_P, c_uint]),
    "destroy_stream": ("hipStreamDestroy", "cuStreamDestroy_v2", [_P]),
    "synchronize": ("hipStreamSynchronize", "cuStreamSynchronize", [_P]),
    "create_event": ("hipEventCreateWithFlags", "cuEventCreate", [_P, c_uint]),
    "destroy_event": ("hipEventDestroy", "cuEventDestroy_v2", [_P]),
    "record_event": ("hipEventRecord", "cuEventRecord", [_P, _P]),
    "wait_for_event": ("hipEventSynchronize", "cuEventSynchronize", [_P]),
    "follow_event": ("hipStreamWaitEvent", "cuStreamWaitEvent", [_P, _P, c_uint]),
    "can_reach": ("hipDeviceCanAccessPeer", "cuDeviceCanAccessPeer", [_P, c_int, c_int]),
    "reach": ("hipDeviceEnablePeerAccess", "cuCtxEnablePeerAccess", [_P, c_uint]),
    "select": ("hipSetDevice", "cuCtxSetCurrent", [_P]),
    "time_events": ("hipEventElapsedTime", "cuEventElapsedTime", [_P, _P, _P]),
    "load_module": ("hipModuleLoad", "cuModuleLoad", [_P, c_char_p]),
    "unload_module": ("hipModuleUnload", "cuModuleUnload", [_P]),
    "find_kernel": ("hipModuleGetFunction", "cuModuleGetFunction", [_P, _P, c_char_p]),
    "launch": ("hipModuleLaunchKernel", "cuLaunchKernel", [_P, *[c_uint] * 7, _P, _P, _P]),
    "begin_capture": ("hipStreamBeginCapture", "cuStreamBeginCapture_v2", [_P, c_int]),
    "end_capture": ("hipStreamEndCapture", "cuStreamEndCapture", [_P, _P]),
    "instantiate_graph": ("hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags", [_P, _P, c_uint64]),
    "destroy_graph": ("hipGraphDestroy", "cuGraphDestroy", [_P]),
    "launch_graph": ("hipGraphLaunch", "cuGraphLaunch", [_P, _P]),
    "destroy_instance": ("hipGraphExecDestroy", "cuGraphExecDestroy", [_P]),
}


def action_of(role: str) -> str:
    return deadlines.WAITING if role in ("synchronize", "wait_for_event") else role.replace("_", " ")


class Api(ABC):
    """One vendor's library. Making one raises AttributeError if it lacks an entry point."""

    kind: Kind
    end_of_options: int  # what closes the options of a launch
    pinned_flags: int

    def __init__(self, library: ctypes.CDLL, path: str) -> None:
        self.path = path
        self.entry_points: dict[str, Any] = {}  # for native code to call
        for role, (hip_name, cuda_name, argument_types) in _CALLS.items():
            self.entry_points[role] = library[hip_name if self.kind == "hip" else cuda_name]
            self.entry_points[role].argtypes = argument_types
        self.calls = {role: deadlines.limited(each, action_of(role)) for role, each in self.entry_points.items()}
        deadlines.start_watching()

    def cards(self) -> list[Card]:
        status = self.calls["initialize"](0)
        if self.means_no_cards(status):
            return []
        count = c_int()
        self.check(status or self.calls["count_cards"](ctypes.byref(count)))
        return [self.describe_card(index) for index in range(count.value)]

    def means_no_cards(self, status: int) -> bool:
        return status == NO_DEVICE

    def check(self, status: int) -> None:
        if status:
            raise LocalspecError(f"The {self.kind.upper()} runtime cannot start: {self.explain(status)}.")

    def version_number(self) -> int:
        number = c_int()
        self.calls["version"](ctypes.byref(number))
        return number.value

    def bus_address(self, card: Card) -> str:
        """As sysfs names it, such as 0000:03:00.0."""
        text = ctypes.create_string_buffer(32)
        self.check(self.calls["bus_address"](text, len(text), card.index))
        return text.value.decode().lower()

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def explain(self, status: int) -> str: ...

    @abstractmethod
    def describe_card(self, index: int) -> Card: ...

    @abstractmethod
    def select(self, card: Card) -> None:
        """Makes it the card of this thread's calls, with waits that sleep and do not spin."""

    @abstractmethod
    def handle(self, card: Card) -> int:
        """The argument that names a card to the calls "select" and "reach". It must have been selected once."""

    def allocate_shared(self, address: Any, size: int) -> int:
        """Returns a status."""
        return self.calls["allocate"](address, size)

    @abstractmethod
    def module_path(self, card: Card, safe: bool) -> Path: ...

    def module_digest(self, card: Card, safe: bool) -> str:
        return hashlib.sha256(self.module_path(card, safe).read_bytes()).hexdigest()
