"""AMD's cards, through libamdhip64."""

import ctypes
import struct
from pathlib import Path
from typing import Any

from localspec.backends.gpu import modules
from localspec.backends.gpu.runtime import deadlines
from localspec.backends.gpu.runtime.api import NO_DEVICE, Api
from localspec.backends.gpu.runtime.driver import Card
from localspec.backends.gpu.runtime.system import INTEGRATED_ARCHITECTURES

_INVALID_DEVICE = 101
_BLOCKING_SYNC = 4
_FINE_GRAINED = 1
_PORTABLE, _MAPPED, _COHERENT = 1, 2, 0x40000000

# Of hipDeviceProp_tR0600: name, totalGlobalMem, multiProcessorCount, integrated and gcnArchName.
_PROPERTIES = struct.Struct("256s 32x Q 92x i 4x i 760x 256s 56x")


class HipApi(Api):
    kind = "hip"
    end_of_options = 3
    pinned_flags = _PORTABLE | _MAPPED | _COHERENT

    def __init__(self, library: ctypes.CDLL, path: str) -> None:
        super().__init__(library, path)
        self._properties = library["hipGetDevicePropertiesR0600"]
        self._set_flags = deadlines.limited(library["hipSetDeviceFlags"], "start")
        self._allocate_with_flags = deadlines.limited(library["hipExtMallocWithFlags"], "allocate")
        self._error_text = library["hipGetErrorString"]
        self._error_text.restype = ctypes.c_char_p

    def version(self) -> str:
        number = self.version_number()
        return f"{number // 10_000_000}.{number // 100_000 % 100}.{number % 100_000}"

    def means_no_cards(self, status: int) -> bool:
        return status in (NO_DEVICE, _INVALID_DEVICE)  # hipInit gives either, by release

    def explain(self, status: int) -> str:
        return f"{self._error_text(status).decode(errors='replace')} (HIP error {status})"

    def describe_card(self, index: int) -> Card:
        properties = ctypes.create_string_buffer(_PROPERTIES.size)
        self.check(self._properties(properties, index))
        name, total_bytes, processors, integrated, target = _PROPERTIES.unpack(properties.raw)
        architecture = _text(target).partition(":")[0]
        # From RDNA on, the runtime counts workgroup processors, of two compute units each.
        compute_units = processors * (2 if len(architecture) == len("gfx1201") else 1)
        integrated = bool(integrated) or architecture in INTEGRATED_ARCHITECTURES
        return Card("hip", index, _text(name) or "AMD GPU", architecture, total_bytes, compute_units, integrated)

    def select(self, card: Card) -> None:
        self.check(self.calls["select"](card.index) or self._set_flags(_BLOCKING_SYNC))

    def handle(self, card: Card) -> int:
        return card.index

    def allocate_shared(self, address: Any, size: int) -> int:
        return self._allocate_with_flags(address, ctypes.c_size_t(size), _FINE_GRAINED)

    def module_path(self, card: Card, safe: bool) -> Path:
        return modules.code_object_path(card.architecture, safe)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
