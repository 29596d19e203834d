"""GPU devices on the stand-in, with a fault waiting just past every region of memory."""

import ctypes
import os

from localspec.backends.gpu.cards import open_driver
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.layout import Layout, Pool
from localspec.backends.gpu.variants import Variants
from localspec.program.operands import Tensor

PAGE = 4096


class GuardedPool(Pool):
    """Each region ends where a forbidden page starts, or as near as its alignment allows."""

    def allocate(self, driver, *, zeroed):
        forbid = ctypes.CDLL(os.environ["LOCALSPEC_HIP_LIBRARY"]).stand_in_forbid
        slots = {key: -(-size // PAGE) * PAGE + PAGE for key, size in self.sizes.items()}
        start = driver.allocate(sum(slots.values()) + PAGE)
        for key, size in self.sizes.items():
            end = start + slots[key]
            self.addresses[key] = address = (end - PAGE - size) // 32 * 32
            assert forbid(ctypes.c_void_p(address + size), ctypes.c_size_t(end - address - size)) == 0
            if zeroed:
                driver.zero(address, size)
            start = end


class GuardedLayout(Layout):
    """Tensors share no memory, so each starts out poisoned and has a guard of its own."""

    def __init__(self, programs, variants):
        super().__init__(programs, variants)
        for program in programs:
            for tensor in (tensor for op in program.ops for tensor in op.operands(Tensor)):
                self.scratch.need(tensor, 4 * tensor.width * program.max_rows)
        for pool in (self.weights, self.buffers, self.scratch):
            pool.__class__ = GuardedPool

    def address_of(self, operand):
        return self.scratch.addresses[operand] if isinstance(operand, Tensor) else super().address_of(operand)


class GuardedGpu(GpuDevice):
    def __init__(self, index=0, safe=False, **variants):
        super().__init__(open_driver("hip", index), 1, Variants(**variants), safe=safe)

    def lay_out(self, programs):
        return GuardedLayout(programs, self.variants)
