"""The engine in a process of its own, so that a native crash costs one reply and not the front end.

The parent sends EngineOptions once, then a Request at a time and at most one Cancel for each. The child answers the
options with Progress and then ModelInfo, and a request with events up to Finished. An exception ends either answer.
Queries have a pipe and a thread of their own, so that they need not wait for a reply to end.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Self

from localspec.engine.events import Event, Finished, ModelInfo, Progress, Spelling
from localspec.engine.requests import EngineOptions, Query, Request
from localspec.engine.worker_process import CLEAN_UP_SECONDS, Cancel, Message
from localspec.errors import USER_ERRORS, LocalspecError

_CANCEL_POLL_SECONDS = 0.05
_CHILD_CODE = "import sys; from localspec.engine.worker_process import serve; serve(*sys.argv[1:])"


class WorkerCrashError(LocalspecError):
    """The worker process died, or met a fault of its own. The next request starts another."""


class EngineWorker:
    """An Engine behind a process boundary. It serves one thread at a time, but any thread may ask or close it."""

    def __init__(
        self, options: EngineOptions, progress: Callable[[Progress], None] | None = None, *, batch_seconds: float = 0.0
    ) -> None:
        """Starts nothing yet. `progress` hears of every load, a reload after a crash included.

        Rounds cross in batches at least `batch_seconds` apart, as each waking of this process takes a core from a model
        on the CPU.
        """
        self._batch_seconds = batch_seconds
        self._options = options
        self._progress = progress
        self._child: _Child | None = None
        self._info: ModelInfo | None = None
        self._closed = False
        self._lock = threading.Lock()  # a close cannot slip between the check of _closed and the spawn

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int | None:
        """The process that holds the model, while there is one."""
        child = self._child
        return child.process.pid if child and child.alive else None

    def load(self) -> ModelInfo:
        """Loads the model, unless a live process already holds it."""
        return self._loaded_child()[1]

    def generate(self, request: Request, cancelled: Callable[[], bool] = lambda: False) -> Generator[Event, None, None]:
        """As Engine.generate. Closing the generator early cancels the reply, and must precede the next request."""
        child, _ = self._loaded_child()
        child.send(request)
        try:
            while child.answering:
                if cancelled():
                    child.cancel()
                if child.poll(_CANCEL_POLL_SECONDS):
                    event = child.receive()
                    assert not isinstance(event, ModelInfo)
                    yield event
        finally:
            child.cancel()

    def ask(self, query: Query) -> Spelling:
        """As Engine.answer. It loads nothing: without a loaded model it raises WorkerCrashError."""
        with self._lock:
            child = self._child if self._info else None
        if child is None:
            raise WorkerCrashError("The engine is not running.")
        return child.ask(query)

    def close(self) -> None:
        """Ends the process for good, whatever it is doing. A call that waits on it raises WorkerCrashError."""
        with self._lock:
            self._closed = True
            child = self._child
        if child:
            child.stop()

    def _loaded_child(self) -> tuple["_Child", ModelInfo]:
        if self._child and self._info and self._child.abandon_reply():
            return self._child, self._info
        with self._lock:
            if self._closed:
                raise WorkerCrashError("The engine has been shut down.")
            self._info = None
            child = self._child = _Child(self._batch_seconds)
        try:
            child.send(self._options)
            while isinstance(message := child.receive(), Progress):
                if self._progress:
                    self._progress(message)
        except BaseException:
            child.stop()
            raise
        assert isinstance(message, ModelInfo)
        self._info = message
        return child, message


class _Child:
    """The parent's end of one worker process."""

    def __init__(self, batch_seconds: float) -> None:
        self._connection, theirs = Pipe()
        self._queries, their_queries = Pipe()
        self._asking = threading.Lock()
        self._batch: deque[Message] = deque()
        self.answering = False  # the answer to the last message has not been read to its end
        self._cancel_sent = False
        # Whatever the child prints, native libraries included, lands here and never on the user's screen.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        descriptors = [theirs.fileno(), their_queries.fileno()]
        with theirs, their_queries:
            # Not multiprocessing.Process, which imports the parent's __main__ again and needs a real sys.stderr.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_CODE, *map(str, descriptors), str(batch_seconds)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                start_new_session=True,  # the terminal's Ctrl+C is the front end's to interpret
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def send(self, message: EngineOptions | Request) -> None:
        self.answering, self._cancel_sent = True, False
        with suppress(OSError):  # the next receive reports a dead child, with its cause
            self._connection.send(message)

    def cancel(self) -> None:
        if self.answering and not self._cancel_sent:
            self._cancel_sent = True
            with suppress(OSError):
                self._connection.send(Cancel())

    def poll(self, seconds: float) -> bool:
        return bool(self._batch) or self._connection.poll(seconds)

    def ask(self, query: Query) -> Spelling:
        try:
            with self._asking:
                self._queries.send(query)
                answer: Spelling | Exception = self._queries.recv()
        except (EOFError, OSError):
            raise WorkerCrashError(self._cause_of_death()) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def receive(self) -> Event | ModelInfo:
        try:
            if not self._batch:
                self._batch.extend(self._connection.recv())
        except (EOFError, OSError):
            raise WorkerCrashError(self._cause_of_death()) from None
        message = self._batch.popleft()
        self.answering = not isinstance(message, Finished | ModelInfo | Exception)
        if isinstance(message, Exception):
            raise message
        return message

    def abandon_reply(self) -> bool:
        """Discards the rest of a reply that its reader left, and tells whether the child can take another request."""
        self.cancel()
        while self.answering and self.alive:
            with suppress(*USER_ERRORS):
                self.receive()
        return self.alive

    def stop(self) -> None:
        self.process.terminate()
        self._reap()

    def _reap(self) -> int:
        try:
            return self.process.wait(CLEAN_UP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def _cause_of_death(self) -> str:
        status = self._reap()
        if status == -signal.SIGKILL:
            return "The engine was killed, perhaps for lack of memory. A smaller model or context (-c) needs less."
        if status < 0:
            return f"The engine crashed ({signal.strsignal(-status)}). {self._last_words()}".rstrip()
        return f"The engine ended with status {status}. {self._last_words()}".rstrip()

    def _last_words(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 400))
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
