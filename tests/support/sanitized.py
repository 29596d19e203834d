"""The pytest plugin of `make sanitize`: every CPU device runs one build of the kernels, under ASan and UBSan.

A device carves its operands out of a few large maps, inside which ASan sees nothing. Here each operand is a block of
the heap, of its exact size, so that one byte too many is a fault.
"""

import ctypes
import os
import traceback
import weakref

import numpy as np
import pytest

from localspec.backends.cpu import device as cpu_device
from localspec.backends.cpu import library
from localspec.backends.cpu.device import CpuDevice
from localspec.gguf.reader import GgufTensor
from localspec.program.batch import Batch, Span
from localspec.program.operands import Ring, Tensor
from localspec.program.recorder import record
from localspec.program.step_buffers import StepBuffers

_FLAGS = ("-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
_LINE = 64
_PROCESS = ctypes.CDLL(None)
_BUILD = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--instruction-set", help="of the sanitized build; by default the best that this processor runs")


def pytest_configure(config):
    if not hasattr(_PROCESS, "__asan_init"):
        raise pytest.UsageError("ASan's runtime is not loaded. Run: make sanitize")
    os.environ.pop("LD_PRELOAD", None)  # the compiler and the template's sandbox run without it
    usable = library.instruction_sets()
    name = config.stash[_BUILD] = config.getoption("instruction_set") or usable[-1]
    if name not in usable:
        raise pytest.UsageError(f"This processor runs {', '.join(usable)}, but not {name}.")
    pytest.register_assert_rewrite("support.devices")
    from support.devices import BUILD, development_build

    path = development_build("sanitized", name, [*BUILD["native_flags"](name), *_FLAGS])
    sanitized = library.open_library(name, path)
    library.open_library = lambda *_: sanitized
    _separate_operands()
    _require_that_an_overrun_is_caught()


def pytest_collection_modifyitems(config, items):
    def is_for_this_build(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        wanted = config.stash[_BUILD]
        on_gpu = parameters.get("device") == "gpu" or "emulator" in item.fixturenames
        return parameters.get("new_device", wanted) == wanted and not on_gpu

    items[:] = filter(is_for_this_build, items)


def _on_heap(size, *, huge_pages=False):
    address = ctypes.c_void_p()
    if _PROCESS.posix_memalign(ctypes.byref(address), _LINE, ctypes.c_size_t(size)):
        raise MemoryError
    block = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(block, _PROCESS.free, address)
    ctypes.memset(address, 0, size)
    return np.frombuffer(block, np.uint8)


def _copied(array):
    """As far from alignment as the original."""
    skew = array.ctypes.data % _LINE
    copy = _on_heap(skew + array.nbytes)[skew:]
    copy[:] = array.reshape(-1).view(np.uint8)
    return copy


def _separate_operands():
    bind, address_of = CpuDevice._bind, CpuDevice._address_of

    def allocate_buffers(device, plan):
        for table in plan.tables:
            table.tensor.keep_in_memory()
        for buffer in plan.buffers:
            device.arrays[buffer] = _on_heap(buffer.size_bytes).view(buffer.dtype).reshape(buffer.shape)
        device.blocks = {}

    def bind_apart(device, program):
        if not device.blocks:
            device._packed = {source: _on_heap(size) for source, size in device._weight_bytes(device._plan).items()}
        tensors = {tensor for op in program.ops for tensor in op.operands(Tensor)}
        device.blocks |= {id(tensor): _on_heap(4 * tensor.width * program.max_rows) for tensor in tensors}
        device.blocks[program] = [device.blocks[id(tensor)] for tensor in tensors]  # programs may share a tensor
        return bind(device, program)

    def own_address(device, operand):
        shared = address_of(device, operand)
        if isinstance(operand, GgufTensor | np.ndarray):
            array = operand.data if isinstance(operand, GgufTensor) else operand
            if (key := (shared, array.nbytes)) not in device.blocks:
                device.blocks[key] = _copied(array)
            return device.blocks[key].ctypes.data
        return device.blocks[id(operand)].ctypes.data if isinstance(operand, Tensor) else shared

    cpu_device.allocate = _on_heap
    CpuDevice._allocate, CpuDevice._bind, CpuDevice._address_of = allocate_buffers, bind_apart, own_address


def _require_that_an_overrun_is_caught():
    """A child copies rows of 64 floats into a ring, one column too far to the right."""
    report, errors = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(errors, 2)
            rings = Ring.of("from", 1, 64), Ring.of("to", 1, 64)
            program = record(StepBuffers(1, 1), 1, lambda p: p.save_hidden(p.load_hidden(rings[0]), rings[1], column=1))
            device = CpuDevice.for_instruction_set(None, 1)
            device.load_programs([program])
            device.run(program, Batch(Span(0, 1)))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(errors)
    with os.fdopen(report) as written:
        output = written.read()
    os.waitpid(child, 0)
    if "heap-buffer-overflow" not in output:
        raise pytest.UsageError(f"The sanitizer missed an overrun that was planted for it.\n{output}")
