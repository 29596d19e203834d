"""Finds and opens the build of the kernels that suits this processor."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import NDArray

from localspec.backends.liveness import native_flags
from localspec.errors import LocalspecError


@dataclass(frozen=True)
class Library:
    name: str
    path: Path
    ffi: Any
    calls: Any

    def pointer(self, array: NDArray[np.uint8] | None) -> Any:
        return self.ffi.NULL if array is None else self.ffi.from_buffer("uint8_t[]", array)


def start_pool(library: Library, threads: int) -> Any:
    """Its threads end when it is released or collected."""
    pool = library.calls.ls_pool_create(threads)
    if not pool:
        raise LocalspecError(f"The system refused to start {threads} threads. Ask for fewer with -t.")
    return library.ffi.gc(pool, library.calls.ls_pool_destroy)


def instruction_sets() -> list[str]:
    """Those that this processor runs, worst first."""
    portable = open_installed("portable")
    names: bytes = portable.ffi.string(portable.calls.ls_instruction_sets())
    return names.decode().split()


def open_installed(instruction_set: str) -> Library:
    return open_library(instruction_set, Path(__file__).with_name(f"kernels_{instruction_set}.so"))


@cache
def open_library(name: str, path: Path) -> Library:
    bootstrap = _bindings("const char* ls_declarations(void);")
    try:
        handle = bootstrap.dlopen(str(path))
    except OSError as error:
        raise LocalspecError(f"The native kernels cannot be loaded: {error}\nInstall localspec again.") from None
    ffi = _bindings(bootstrap.string(handle.ls_declarations()).decode())
    calls = ffi.dlopen(str(path))
    native_flags.append(lambda: bool(calls.ls_take_progress()))
    return Library(name, path, ffi, calls)


@cache
def _bindings(declarations: str) -> Any:
    ffi = FFI()
    ffi.cdef(declarations)
    return ffi
