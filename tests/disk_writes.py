"""What an agent's session with the 27B writes to disk: PYTHONPATH=tests python -m disk_writes

The engine runs on an emulated card that holds no weights and runs no kernel. Pages and checkpoints have their real
sizes, and are really copied and written. It needs 16 GB of memory and 15 GB of disk.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from support.disk_cache import on_disk, settle
from support.emulator import using_emulator
from support.replies import reply

from localspec.backends.device import Stopwatch
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.variants import Variants
from localspec.cache.disk.folder import Folder
from localspec.cost_model.synthetic_models import synthetic_model
from localspec.program.step_buffers import VERIFY_RESULT

SYSTEM_TOKENS, TURN_TOKENS, REPLY_TOKENS, TURNS = 13_000, 2048, 512, 34


class EmptyCard(GpuDevice):
    def __init__(self):
        super().__init__(open_driver("hip", 0), 1, Variants())

    def lay_out(self, programs):
        layout = super().lay_out(programs)
        layout.weights.sizes.clear()
        return layout

    def load(self, placement, progress):
        self.upload(placement.programs, lambda *_: None)

    def run(self, program, batch):
        return Stopwatch(0.01)

    def read(self, buffer, start=0, count=None):
        found = super().read(buffer, start, count)
        if found.dtype == VERIFY_RESULT:
            found["tokens"] = ord("a")
        return found


def session(target, drafter):
    rng, written, add = np.random.default_rng(0), [], Folder.add
    Folder.add = lambda self, path, data, size, *rest: (add(self, path, data, size, *rest), written.append(size))

    def start():
        began = time.perf_counter()
        engine = on_disk(target, f"mtp,{drafter}", on=EmptyCard(), context=104_000, cache_disk=-1, cache_ram=2048)
        print(f"Loaded in {time.perf_counter() - began:.1f} s")
        return engine

    def megabytes():
        total, written[:] = sum(written), []
        return total / 1e6

    def words(count):
        return [*rng.integers(1000, size=count - 1).tolist(), end]

    with start() as engine:
        end, turns = min(engine._inputs._end_ids), []
        history = words(SYSTEM_TOKENS)
        for _ in range(TURNS):
            history += [*words(TURN_TOKENS - 3), 5, 6, 7]
            history += reply(engine, history, max_tokens=REPLY_TOKENS, drafters=[]).ids
            settle(engine)
            turns.append(megabytes())
        print(
            f"First turn: {turns[0]:,.0f} MB. Later ones: {np.mean(turns[1:]):,.0f} MB, at most {max(turns[1:]):,.0f}"
        )
        began = time.perf_counter()
    print(f"Closing: {megabytes():,.0f} MB in {time.perf_counter() - began:.1f} s. Warnings: {engine.warnings}")
    with start() as engine:
        timings = reply(engine, [*history, *words(9)], max_tokens=1).timings
        print(f"Restored {timings.cache_n:,} of {len(history):,} tokens in {timings.prompt_ms / 1000:.1f} s")
    print(f"Closing again: {megabytes():,.0f} MB")


if __name__ == "__main__":
    with using_emulator(), tempfile.TemporaryDirectory(dir=Path.home()) as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        os.environ.pop("LOCALSPEC_CACHE_DISK_PATH", None)
        session(*(synthetic_model(Path(cache), kind) for kind in ("UD-Q4_K_XL", "DFlash2")))
