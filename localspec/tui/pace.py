"""How often the screen is redrawn while the engine works."""

import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from localspec.engine.events import ModelSummary

SHORTEST_PAUSE = 0.1
KEY_HEAD_START = 0.04  # a key's effect is drawn by itself, ahead of the stream's next and larger frame
_LONGEST_PAUSE = 0.4
_SHARE_OF_A_CORE = 0.05
_GC_THRESHOLDS = gc.get_threshold()


def engine_takes_every_core(info: ModelSummary) -> bool:
    return info.threads >= len(os.sched_getaffinity(0))


@contextmanager
def no_full_collections() -> Iterator[None]:
    """One of Python's full garbage collections stalls the screen for a tenth of a second. Young ones go on."""
    gc.set_threshold(*_GC_THRESHOLDS[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*_GC_THRESHOLDS)


class Pace:
    """All the engine's threads wait for one that is interrupted, so with no core to spare the screen's CPU time comes
    straight out of the reply's speed. Costly redraws are then spaced further apart.
    """

    def __init__(self) -> None:
        self.throttled = False
        self._cpu_seconds = time.process_time()

    def pause(self) -> float:
        """Seconds until the next redraw. Call it once for each."""
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        wanted = (self._cpu_seconds - before) / _SHARE_OF_A_CORE if self.throttled else 0.0
        return min(max(wanted, SHORTEST_PAUSE), _LONGEST_PAUSE)
