"""Renders an untrusted Jinja template in a child process that has limits on time and memory."""

import json
import signal
import threading
import weakref
from collections.abc import Callable, Mapping

from localspec.errors import LocalspecError
from localspec.process import ChildDiedError, ChildProcess

CPU_SECONDS = 3.0


class TemplateRefusalError(LocalspecError):
    """The template works, but objects to its input."""


class SandboxedTemplate:
    """Safe to share between threads. The child starts on first use, and is replaced if it dies."""

    def __init__(self, source: str, origin: str) -> None:
        self._source = source
        self._origin = origin  # the file, for error messages
        self._lock = threading.Lock()
        self._child: ChildProcess | None = None
        self._stop_child: Callable[[], object] = lambda: None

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
        try:
            if not (self._child and self._child.alive):
                self._stop_child()
                self._child = ChildProcess("localspec.text.templates.sandbox_process:serve", keep_output=False)
                self._stop_child = weakref.finalize(self, self._child.stop)
            answer: dict[str, str] = json.loads(self._child.call(request))  # never pickle: the child is not trusted
        except OSError as error:
            return {"failed": f"its sandbox could not start ({error.strerror})"}
        except ChildDiedError as death:
            if death.status == -signal.SIGPROF:
                return {"failed": f"it was still running after {CPU_SECONDS:g} s"}
            return {"failed": f"its sandbox ended with status {death.status}"}
        return answer
