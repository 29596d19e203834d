"""Renders an untrusted Jinja template in a child process that has limits on time and memory."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

from localspec.errors import LocalspecError

CPU_SECONDS = 3.0
_PROGRAM = Path(__file__).with_name("sandbox_process.py")


class TemplateRefusalError(LocalspecError):
    """The template works, but objects to its input."""


class _Child:
    """A running `sandbox_process.py`. It ends when this object is dropped, or when its input closes."""

    def __init__(self) -> None:
        # Its own session keeps the terminal's Ctrl-C from it; -P keeps this package's modules off its import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.end = weakref.finalize(self, _end, self.process)

    def ask(self, request: bytes) -> bytes:
        """The answer, or nothing if the process died."""
        assert self.process.stdin is not None and self.process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request + b"\n")
            self.process.stdin.flush()
        answer: bytes = self.process.stdout.readline()
        return answer if answer.endswith(b"\n") else b""


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:  # leaving closes the pipes and reaps the process
        process.kill()


class SandboxedTemplate:
    """Safe to share between threads. The child starts on first use, and is replaced if it dies."""

    def __init__(self, source: str, origin: str) -> None:
        self._source = source
        self._origin = origin  # the file, for error messages
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def render(self, variables: Mapping[str, object]) -> str:
        """The variables must be JSON values."""
        request = json.dumps({"source": self._source, "variables": variables, "cpu_seconds": CPU_SECONDS})
        with self._lock:
            answer = self._exchange(request.encode())
        if "refused" in answer:
            raise TemplateRefusalError(
                f"The model's chat template refuses this conversation: {answer['refused']}. Change the messages."
            )
        if "failed" in answer:
            raise LocalspecError(
                f"{self._origin}: the chat template failed: {answer['failed']}.\n"
                "Check the messages, use another file, or skip the template with `localspec run --raw`."
            )
        return answer["text"]

    def _exchange(self, request: bytes) -> dict[str, str]:
        # The child is put back only after a whole exchange, so an interrupted one cannot leave a stale answer.
        child, self._child = self._child, None
        if child is None or child.process.poll() is not None:
            try:
                child = _Child()
            except OSError as error:
                return {"failed": f"its sandbox could not start ({error.strerror})"}
        try:
            line = child.ask(request)
        except BaseException:
            child.end()
            raise
        if line:
            self._child = child
            answer: dict[str, str] = json.loads(line)
            return answer
        status = child.process.wait()
        child.end()
        if status == -signal.SIGPROF:
            return {"failed": f"it was still running after {CPU_SECONDS:g} s"}
        return {"failed": f"its sandbox ended with status {status}"}
