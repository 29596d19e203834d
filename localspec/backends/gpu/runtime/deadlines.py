"""A deadline on every call to a GPU runtime, and a message before the runtime aborts.

A call into a hung runtime cannot be interrupted, and only the end of its process frees the card. So a thread watches
the calls, and ends the process with one line that says what the card was running. The calls themselves never poll.
"""

import ctypes
import math
import os
import select
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, Protocol
from weakref import WeakSet

from localspec.backends.gpu import modules
from localspec.backends.liveness import note_progress
from localspec.errors import LocalspecError

TIMEOUT_SETTING = "LOCALSPEC_GPU_TIMEOUT"
WAITING = "finish its work"  # the action of a wait
REPORT_CURE = "Report a bug with the file that localspec doctor --report FILE writes."

_DEFAULT_SECONDS = 30.0  # below the worker's watchdog, which could name no kernel
_TICK_SECONDS = 0.5


class Watched(Protocol):
    def last_mark(self) -> int:
        """The number of the launch under way, if launches are marked. While it changes, the card is making progress."""

    def give_up(self) -> str | None:
        """The card is lost. Returns what it was running, unless it was idle. It must not call the runtime."""


@dataclass(eq=False)
class _Call:
    action: str
    seconds: float = 0.0  # in ticks and not by the clock, so a stopped process or a suspended machine is no hang


drivers: WeakSet[Watched] = WeakSet()
_calls: set[_Call] = set()
_defaults = [_DEFAULT_SECONDS]  # the longest counts


def allow(seconds: float) -> None:
    """A card has proved so slow that a sound pass may take that long. The user's own setting still holds."""
    _defaults.append(seconds)


def timeout_seconds() -> float:
    text = os.environ.get(TIMEOUT_SETTING) or max(_defaults)
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise LocalspecError(f"{TIMEOUT_SETTING} takes a number of seconds above 0, not {text!r}.")


def limited(function: Callable[..., int], action: str) -> Callable[..., int]:
    """The same foreign function, under the deadline. `action` completes "did not ... in time"."""

    def call(*arguments: Any) -> int:
        _calls.add(under_way := _Call(action))
        try:
            return function(*arguments)
        finally:
            _calls.remove(under_way)

    return call


def lost_work() -> str:
    """What each card was running, to append to an error. Cards wait for each other, so any may be the cause."""
    return "".join(f"; {work}" for driver in list(drivers) if (work := driver.give_up()))


@cache
def start_watching() -> None:
    ours, theirs = socket.socketpair()
    ctypes.CDLL(str(modules.installed("launch_loop.so"))).ls_give_notice_of_aborts(theirs.detach())
    threading.Thread(target=_watch, args=(ours,), name="GPU deadlines", daemon=True).start()


def _watch(aborts: socket.socket) -> NoReturn:
    marks: list[int] = []
    while True:
        if select.select([aborts], [], [], _TICK_SECONDS)[0]:
            if work := lost_work():
                _say(f"The GPU runtime aborted{work}.")
            aborts.send(aborts.recv(1))
        earlier, marks = marks, [driver.last_mark() for driver in list(drivers)]
        for call in list(_calls):
            call.seconds = call.seconds + _TICK_SECONDS if marks == earlier else 0
            # A short timeout is for kernels. Starting a runtime or loading a module takes seconds on any card.
            limit = timeout_seconds() if call.action == WAITING else max(timeout_seconds(), _DEFAULT_SECONDS)
            if (left := limit - call.seconds) <= 0:
                _say(f"The GPU did not {call.action} within {call.seconds:g} s ({TIMEOUT_SETTING}){lost_work()}.")
                os._exit(1)
            if marks != earlier or left > _DEFAULT_SECONDS:
                note_progress()


def _say(cause: str) -> None:
    """One line, since the last is what a parent process passes on."""
    os.write(2, f"\nlocalspec: {cause} {REPORT_CURE}\n".encode())
