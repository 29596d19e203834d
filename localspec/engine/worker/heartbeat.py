"""The worker's half of the watchdog: a thread that reports to the parent whether work gets done."""

import resource
import sys
import threading
import time
import traceback
from typing import NoReturn

from localspec.backends.liveness import take_progress
from localspec.engine.worker.messages import Pulse
from localspec.process import Channel

TICK_SECONDS = 0.5

# These modules block in calls that report nothing on the way. Time inside them counts as progress, up to the seconds
# given since the last true step. The hub's requests have timeouts, and a new worker would wait for the same lock.
SILENT_MODULES = {
    "localspec.hub.download": float("inf"),  # requests, their retries, and the hash of a whole file
    "localspec.files.disk": float("inf"),  # another process's download or conversion, and fsync
    "localspec.backends.gpu.runtime.cuda_build": 1200.0,  # NVRTC
    "localspec.backends.reference.device": 1200.0,  # PyTorch
    "subprocess": 1200.0,  # nvcc
}


def send_pulses(channel: Channel) -> NoReturn:
    """It watches the main thread, so it needs another."""
    last_step, last_reads = time.monotonic(), 0
    while True:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        reads = usage.ru_majflt + usage.ru_inblock  # a cold disk or swap is slow, but not stuck
        if take_progress() or reads != last_reads:
            last_step, last_reads, progressed = time.monotonic(), reads, True
        else:
            progressed = time.monotonic() - last_step < _silence_allowed()
        channel.send(Pulse(progressed))
        time.sleep(TICK_SECONDS)


def _silence_allowed() -> float:
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(innermost))
    return max(SILENT_MODULES.get(module, 0.0) for module in modules)
