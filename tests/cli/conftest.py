import functools
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest

from localspec.cli.main import execute

COMMAND = [sys.executable, "-m", "localspec"]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refusal(self):
        """The message of a user's error, once its form has been checked."""
        assert self.status != 0
        assert self.out == ""
        assert 1 <= len(self.err.splitlines()) <= 2, self.err
        return self.err


@pytest.fixture
def cli(capfd):
    """Runs a command line in this process, which is much quicker than starting one."""

    def call(*arguments):
        capfd.readouterr()
        status = execute([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return call


@pytest.fixture
def spawn():
    """Starts a real process, for what needs its own streams or signals."""
    started = []

    def start(*arguments, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        # A shell's background jobs ignore Ctrl+C, and pass that on.
        heed_interrupts = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        started.append(subprocess.Popen([*COMMAND, *map(os.fspath, arguments)], preexec_fn=heed_interrupts, **streams))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
