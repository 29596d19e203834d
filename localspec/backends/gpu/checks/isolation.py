"""Calls functions in a child process, since a card's fault or hang ends the process that meets it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, ParamSpec, Self, TypeVar

from localspec.backends.gpu.runtime import deadlines
from localspec.backends.liveness import note_progress
from localspec.errors import LocalspecError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CHILD_CODE = "import sys; from localspec.backends.gpu.checks.isolation import serve; serve(int(sys.argv[1]))"
_TIMEOUTS_A_CALL = 10  # the child's own deadlines come first, and say more
_EXIT_SECONDS = 5  # a process that is stuck in the kernel's driver outlives even SIGKILL


class ChildEndedError(LocalspecError):
    """It crashed or hung."""


class Isolated:
    """One child answers call after call, so it can keep a card open. After any error the next call gets a new child."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        return self._process is not None

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        process = self._process or self._start()
        try:
            self._connection.send((function, args, kwargs))
            answer: Result | LocalspecError = self._receive()
        except (EOFError, OSError):
            answer = self._cause_of_death(process)
        if isinstance(answer, LocalspecError):
            self.close()
            raise answer
        return answer

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with self._connection, self._output, suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_CODE, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )
        return self._process

    def _receive(self) -> Any:
        seconds = max(60, round(_TIMEOUTS_A_CALL * deadlines.timeout_seconds()))
        for _ in range(seconds):
            note_progress()  # this wait has a deadline of its own
            if self._connection.poll(1):
                return self._connection.recv()
        return ChildEndedError(f"it was stopped after {seconds} s")

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> LocalspecError:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        if (status := process.returncode or 0) in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT):
            return LocalspecError("The process that tests the card was killed, perhaps for lack of memory.")
        self._output.seek(0)
        lines = list(filter(None, self._output.read().decode(errors="replace").splitlines()))
        last_words = " ".join(lines[-2 if status < 0 else -1 :])  # the runtime has its say before an abort
        last_words = last_words.replace("localspec: ", "").removesuffix(f". {deadlines.REPORT_CURE}")
        return ChildEndedError(f"it crashed ({signal.strsignal(-status)}): {last_words}" if status < 0 else last_words)


def serve(descriptor: int) -> None:
    """The child's whole life. It frees nothing, as that could hang after a fault."""
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        while True:
            function, args, kwargs = connection.recv()
            try:
                connection.send(function(*args, **kwargs))
            except LocalspecError as error:
                connection.send(error)
    os._exit(0)
