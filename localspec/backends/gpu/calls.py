"""Launches before they have addresses. Their arguments name operands, so they can be studied without a card."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from cffi import FFI

from localspec.backends.gpu.modules import declarations
from localspec.program.operands import Tensor


@dataclass(frozen=True, eq=False)
class Workspace:
    """Memory that launches pass to each other. It starts with any bits, and is reused after the last that names it."""

    name: str
    size_bytes: int


@dataclass(frozen=True, eq=False)
class Call:
    kernel: str
    grid: tuple[int, ...]  # up to three sides
    threads: int
    arguments: dict[str, Any]  # the fields of the kernel's struct, but for `batch`
    converts: Tensor | None = None  # an output that the kernel can also write as `for_gemv`, the rows of a GEMV
    reaches: tuple[Workspace, ...] = ()  # that its arguments do not name: it finds their addresses in memory

    @property
    def struct(self) -> str:
        return f"{self.kernel}_arguments"


@cache
def interface() -> Any:
    """The structs of kernels/gpu/arguments.h."""
    ffi = FFI()
    ffi.cdef(declarations())
    return ffi


@cache
def constant(name: str) -> int:
    return int(getattr(interface().dlopen(None), f"LS_{name}"))


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)
