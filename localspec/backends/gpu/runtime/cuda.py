"""NVIDIA's cards, through libcuda."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from localspec.backends.gpu.runtime import deadlines
from localspec.backends.gpu.runtime.api import Api
from localspec.backends.gpu.runtime.cuda_build import compiled_kernels
from localspec.backends.gpu.runtime.driver import Card

_BLOCKING_SYNC = 4
_PORTABLE, _MAPPED = 1, 2
_MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR = 16, 18, 75, 76


class CudaApi(Api):
    kind = "cuda"
    end_of_options = 0
    pinned_flags = _PORTABLE | _MAPPED

    def __init__(self, library: ctypes.CDLL, path: str) -> None:
        super().__init__(library, path)
        self._library = library
        self._contexts: dict[int, c_void_p] = {}  # kept for the life of the process, as HIP keeps its own

    def version(self) -> str:
        number = self.version_number()
        return f"{number // 1000}.{number % 1000 // 10}"

    def explain(self, status: int) -> str:
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        return f"{(text.value or b'unknown error').decode(errors='replace')} (CUDA error {status})"

    def describe_card(self, index: int) -> Card:
        device, name, total = self._device(index), ctypes.create_string_buffer(256), c_size_t()
        self.check(self._library.cuDeviceGetName(name, len(name), device))
        self.check(self._library.cuDeviceTotalMem_v2(byref(total), device))

        def attribute(number: int) -> int:
            value = c_int()
            self.check(self._library.cuDeviceGetAttribute(byref(value), number, device))
            return value.value

        return Card(
            kind="cuda",
            index=index,
            name=name.value.decode(errors="replace"),
            architecture=f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}",
            total_bytes=total.value,
            compute_units=attribute(_MULTIPROCESSORS),
            integrated=bool(attribute(_INTEGRATED)),
        )

    def select(self, card: Card) -> None:
        if card.index not in self._contexts:
            device, context = self._device(card.index), c_void_p()
            self.check(self._library.cuDevicePrimaryCtxSetFlags_v2(device, _BLOCKING_SYNC))
            self.check(deadlines.limited(self._library.cuDevicePrimaryCtxRetain, "start")(byref(context), device))
            self._contexts[card.index] = context
        self.check(self._library.cuCtxSetCurrent(self._contexts[card.index]))

    def handle(self, card: Card) -> int:
        return self._contexts[card.index].value or 0

    def module_path(self, card: Card, safe: bool) -> Path:
        return compiled_kernels(card.architecture, safe)

    def _device(self, index: int) -> c_int:
        device = c_int()
        self.check(self._library.cuDeviceGet(byref(device), index))
        return device
