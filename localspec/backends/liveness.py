"""Progress reports from a back end to the worker's watchdog."""

import threading
from collections.abc import Callable

_progressed = threading.Event()

# Native code cannot call note_progress. Each of these takes one library's own flag.
native_flags: list[Callable[[], bool]] = []


def note_progress() -> None:
    """For the end of a step, such as a wait for the card. Never for a turn of a loop that only polls."""
    _progressed.set()


def take_progress() -> bool:
    """Whether a step has ended since the last call."""
    if _progressed.is_set():
        _progressed.clear()
        return True
    return any(take() for take in native_flags)
