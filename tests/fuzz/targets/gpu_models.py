"""As the models target, on the GPU kernels' source, with a guard past every region of memory."""

import gc
from contextlib import contextmanager

from support.cards import GuardedGpu
from support.emulator import using_emulator

from fuzz.targets import models
from localspec.errors import LocalspecError

seeds = models.seeds


@contextmanager
def target(folder):
    def run(data):
        try:
            models.try_model(folder, GuardedGpu, data)
        except LocalspecError as refusal:
            assert " failed to " not in str(refusal), "a kernel met a guard"
            raise
        finally:
            gc.collect()  # a closed engine is few objects, but holds much pinned memory

    with using_emulator():
        yield run
