"""The engine in a process of its own, so that a native crash costs one reply and not the front end.

The parent sends EngineOptions once, then a Request at a time and at most one _Cancel for each. The child answers the
options with Progress and then ModelInfo, and a request with events up to Finished. An exception ends either answer.
"""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, Self

from localspec.engine.events import Event, Finished, ModelInfo, Progress
from localspec.engine.requests import EngineOptions, Request
from localspec.errors import LocalspecError

_CANCEL_POLL_SECONDS = 0.05
_CLEAN_UP_SECONDS = 3.0  # what a child gets to remove half-written files before it is ended by force
_CHILD_CODE = "import sys; from localspec.engine.worker import serve; serve(int(sys.argv[1]))"


class WorkerCrashError(LocalspecError):
    """The worker process died, or met a fault of its own. The next request starts another."""


class _Cancel:
    """Asks the child to end the reply under way."""


class EngineWorker:
    """An Engine behind a process boundary. It serves one thread at a time, but any thread may close it."""

    def __init__(self, options: EngineOptions, progress: Callable[[Progress], None] | None = None) -> None:
        """Starts nothing yet. `progress` hears of every load, a reload after a crash included."""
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
            child = self._child = _Child()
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

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self.answering = False  # the answer to the last message has not been read to its end
        self._cancel_sent = False
        # Whatever the child prints, native libraries included, lands here and never on the user's screen.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        with theirs:
            # Not multiprocessing.Process, which imports the parent's __main__ again and needs a real sys.stderr.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_CODE, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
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
                self._connection.send(_Cancel())

    def poll(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def receive(self) -> Event | ModelInfo:
        try:
            message: Event | ModelInfo | Exception = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerCrashError(self._cause_of_death()) from None
        self.answering = not isinstance(message, Finished | ModelInfo | Exception)
        if isinstance(message, Exception):
            raise message
        return message

    def abandon_reply(self) -> bool:
        """Discards the rest of a reply that its reader left, and tells whether the child can take another request."""
        self.cancel()
        while self.answering and self.alive:
            with suppress(LocalspecError, OSError, MemoryError):
                self.receive()
        return self.alive

    def stop(self) -> None:
        self.process.terminate()
        self._reap()

    def _reap(self) -> int:
        try:
            return self.process.wait(_CLEAN_UP_SECONDS)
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


def serve(descriptor: int) -> NoReturn:
    """The child's whole life."""
    status = 0
    try:
        # SystemExit unwinds a download or a conversion, which then removes what it had half written.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        _answer_requests(Connection(descriptor))
    except Exception:
        status = 1
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)  # a library's download threads must not keep the process alive


def _answer_requests(connection: Connection) -> None:
    options: EngineOptions = connection.recv()
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    cancel = threading.Event()
    threading.Thread(target=_listen, args=(connection, requests, cancel), daemon=True).start()
    sending = threading.Lock()  # a download reports progress from several threads

    def send(message: Event | ModelInfo | Exception) -> None:
        with sending, suppress(OSError):  # _listen ends the process once the parent is gone
            connection.send(message)

    from localspec.engine.engine import Engine  # only the child pays for numpy and the kernels

    try:
        engine = Engine(options, send)
    except (LocalspecError, OSError, MemoryError) as error:
        send(_portable(error))
        return
    with engine:
        send(engine.info)
        while True:
            try:
                for event in engine.generate(requests.get(), cancel.is_set):
                    send(event)
            except (LocalspecError, OSError, MemoryError) as error:
                send(_portable(error))


def _listen(connection: Connection, requests: queue.SimpleQueue[Request], cancel: threading.Event) -> NoReturn:
    """Reads the parent's messages while the main thread works, and ends the process when the parent is gone."""
    with suppress(EOFError, OSError):
        while True:
            message = connection.recv()
            if isinstance(message, _Cancel):
                cancel.set()
            else:
                cancel.clear()  # messages keep their order, so a late cancel cannot hit this request
                requests.put(message)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CLEAN_UP_SECONDS)
    os._exit(1)


def _portable(error: LocalspecError | OSError | MemoryError) -> Exception:
    """The same error in a form that unpickles: libraries' subclasses often do not."""
    if isinstance(error, MemoryError):
        return MemoryError(str(error))
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror, error.filename) if error.errno else OSError(str(error))
    return error
