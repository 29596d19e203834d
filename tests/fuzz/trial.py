"""What counts as a finding, and the surroundings in which inputs are tried."""

import signal
import socket
import warnings
from contextlib import contextmanager
from importlib import import_module

import pytest

from localspec.errors import LocalspecError

CPU_SECONDS = 10  # for one input. Processor time, so that a busy machine finds nothing.


class HangError(BaseException):
    """No handler of ordinary errors may swallow it."""


def target_module(name):
    return import_module(f"fuzz.targets.{name}")


@contextmanager
def opened(name, folder):
    """Gives a function that tells whether the target took an input, and raises whatever is a finding."""

    def no_network(*_):
        raise AssertionError("an input reached for the network")

    def hang(*_):
        raise HangError

    def attempt(data):
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):  # numpy's, on the user's screen
                run(data)
        except LocalspecError as refusal:
            assert str(refusal).count("\n") <= 1, f"a refusal of over two lines: {refusal}"
            return False
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        return True

    earlier = signal.signal(signal.SIGVTALRM, hang)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for variable in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE"):
                patch.setenv(variable, str(folder / "home"))
            patch.setattr(socket, "getaddrinfo", no_network)
            patch.setattr(socket.socket, "connect", no_network)
            with target_module(name).target(folder) as run:
                yield attempt
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
