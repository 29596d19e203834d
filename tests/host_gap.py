"""The host's time between a card's rounds: PYTHONPATH=tests python -m host_gap

The trained hybrid is loaded on the emulator, with DFlash2 and lookup. From then on no pass is replayed, and each verify
pass is given a result, so only the engine's own Python is timed.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from support.emulator import using_emulator
from support.gguf_edit import edited
from support.replies import open_engine
from support.trained.cache import trained_folder

from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.variants import Variants
from localspec.engine.events import Round
from localspec.engine.requests import Request, Sampling
from localspec.program import ops
from localspec.program.step_buffers import CONFIDENCE_BUCKETS, VERIFY_RESULT

ROUNDS = 300
CASES = ((1, 1 << 10), (1, 1 << 16), (4, 1 << 14))  # requests, and the context of each
ACCEPTANCE = 0.8  # of each draft, which makes about four tokens a round


class IdleCard(GpuDevice):
    """`queued` has, for each round, the thread's seconds from its wait until each pass of the next."""

    buffers = None  # the engine's, once it has loaded

    def __init__(self):
        super().__init__(open_driver("hip", 0), 1, Variants())
        self.rng, self.queued, self._woke, self._blocks = np.random.default_rng(0), [[]], 0.0, {}

    def run(self, program, batch):
        if not self.buffers:
            return super().run(program, batch)
        with self.passing(program, batch) as stopwatch:
            self.queued[-1].append(time.thread_time() - self._woke)
        stopwatch.seconds = (31e-3 if program.verifies else 3e-3) + 1e-4 * batch.rows
        self._rows = {span.slot: span.rows for span in batch.spans}
        if isinstance(program.ops[-1], ops.Propose):
            self._blocks = self._rows
        return stopwatch

    def read(self, buffer, start=0, count=None):
        if not self.buffers or buffer is not self.buffers.result:
            return super().read(buffer, start, count)
        results = np.zeros(count, VERIFY_RESULT)
        for slot, rows in self._rows.items():
            result, drafts = results[slot - start], self._blocks.get(slot, rows) - 1  # none is extended
            result["accepted"] = min(self.rng.geometric(1 - ACCEPTANCE) - 1, drafts)
            result["tokens"] = self.tokens(len(result["tokens"]))
            if slot in self._blocks:
                drafted = result["drafts"]
                drafted["scored"] = drafted["submitted"] = drafts
                drafted["stopped"], drafted["buckets"] = True, CONFIDENCE_BUCKETS - 2
        self._blocks = {}
        self._passes.restart()
        self.queued.append([])
        self._woke = time.thread_time()
        return results

    def tokens(self, count):
        return self.rng.integers(ord("a"), ord("z"), count)


def gaps(target, drafter, requests, context):
    """In ms: medians, over the rounds that DFlash2 drafts."""
    card, room, drafters = IdleCard(), 16 * ROUNDS, f"{drafter},lookup"
    options = {"on": card, "parallel": requests, "context": requests * (context + room)}
    with open_engine(target, drafters, **options) as engine:
        card.buffers = engine.runner.programs.buffers
        for number in range(requests):
            request = Request(card.tokens(context).tolist(), Sampling(1.0), room, ignore_eos=True)
            engine.add_request(number, engine.prepare(request))
        steady = []
        while len(steady) < ROUNDS:
            assert engine.has_work, "the policy chose DFlash2 too seldom"
            rounds = sum(isinstance(event, Round) for _, event in engine.step())
            if rounds == requests and len(card.queued[-1]) == 3:
                steady.append(card.queued[-1])
    return [1e3 * statistics.median(each) for each in zip(*steady, strict=True)]


if __name__ == "__main__":
    with using_emulator(), tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        trained = trained_folder()
        target = edited(trained / "target.gguf", Path(cache, "target.gguf"), {"qwen35.context_length": 1 << 18})
        for requests, context in CASES:
            times = gaps(target, trained / "dflash2.gguf", requests, context)
            figures = zip(times, ("catching up", "drafting", "verify"), strict=True)
            print(f"{requests} at {context >> 10}k:", ", ".join(f"{ms:.2f} ms until {name}" for ms, name in figures))
