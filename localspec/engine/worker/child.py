"""The parent's end of one worker process: its pipes, its watchdog, and its end."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from localspec.engine.events import Event, Finished, ModelInfo, Progress, Round, TokenizedText
from localspec.engine.requests import Query, Request
from localspec.engine.worker.heartbeat import TICK_SECONDS
from localspec.engine.worker.process import CLEAN_UP_SECONDS, Cancel, Load, Message
from localspec.engine.worker.watchdog import Watchdog
from localspec.errors import USER_ERRORS, LocalspecError


class WorkerCrashError(LocalspecError):
    """The worker process died, or met a fault of its own. The next request starts another."""


class WorkerHangError(WorkerCrashError):
    """The watchdog ended it."""


class Child:
    """No call waits on the process for good: `stop`, which the watchdog also calls, fails every send and receive."""

    def __init__(self, code: str, batch_seconds: float, on_hang: Callable[[WorkerHangError], None]) -> None:
        self._connection, theirs = Pipe()
        self._queries, their_queries = Pipe()
        pulses, their_pulses = socket.socketpair()
        self._asking, self._stopping = threading.Lock(), threading.Lock()
        self._batch: deque[Message] = deque()
        self.answering = False  # the answer to the last message has not been read to its end
        self._cancel_sent = False
        self._stopped, self._gone = threading.Event(), False
        self._watchdog = Watchdog()
        self._hang: str | None = None
        # Whatever the child prints, native libraries included, lands here and never on the user's screen.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        descriptors = [theirs.fileno(), their_queries.fileno(), their_pulses.fileno()]
        with theirs, their_queries, their_pulses:
            # Not multiprocessing.Process, which imports the parent's __main__ again and needs a real sys.stderr.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, *map(str, descriptors), str(batch_seconds)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                start_new_session=True,  # the terminal's Ctrl+C is the front end's to interpret
            )
        threading.Thread(target=self._watch, args=(pulses, on_hang), name="watchdog", daemon=True).start()

    @property
    def alive(self) -> bool:
        return not self._stopped.is_set() and self.process.poll() is None

    @property
    def stall(self) -> str | None:
        fault = self._watchdog.stall if self.alive else None
        return self._hang or (fault and f"The engine has {fault}.")

    def send(self, message: Load | Request) -> None:
        self.answering, self._cancel_sent = True, False
        with suppress(OSError):  # the next receive reports a dead child, with its cause
            self._connection.send(message)

    def cancel(self) -> None:
        if self.answering and not self._cancel_sent:
            self._cancel_sent = True
            self._watchdog.note_cancel(under_way=True)
            with suppress(OSError):
                self._connection.send(Cancel())

    def poll(self, seconds: float) -> bool:
        return bool(self._batch) or self._connection.poll(seconds)

    def ask(self, query: Query) -> TokenizedText:
        with self._asking:
            self._watchdog.note_query(under_way=True)
            try:
                self._queries.send(query)
                answer: TokenizedText | Exception = self._queries.recv()
            except (EOFError, OSError):
                if self._stopped.is_set() and not self._hang:  # a server that is stopping cannot wait for the cause
                    raise WorkerCrashError("The engine is not running.") from None
                raise self._death() from None
            finally:
                self._watchdog.note_query(under_way=False)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def receive(self) -> Event | ModelInfo:
        if not self._batch:
            try:
                self._batch.extend(self._connection.recv())
            except (EOFError, OSError):
                raise self._death() from None
            if isinstance(last := self._batch[-1], Round) or (isinstance(last, Progress) and last.done):
                self._watchdog.note_report()
        message = self._batch.popleft()
        self.answering = not isinstance(message, Finished | ModelInfo | Exception)
        if not self.answering:
            self._watchdog.note_cancel(under_way=False)
        if isinstance(message, Exception):
            raise message
        return message

    def abandon_reply(self) -> bool:
        """Discards the rest of a reply that its reader left, and tells whether the child can take another request."""
        self.cancel()
        self._watchdog.note_cancel(under_way=self.answering)  # a child that nobody reads may be unable to end its reply
        while self.answering and self.alive:
            with suppress(*USER_ERRORS):
                self.receive()
        return self.alive

    def stop(self) -> None:
        """Ends the process and all that it started. Any thread may call it, and each returns once that is done."""
        with self._stopping:
            if self._gone:
                return
            self._stopped.set()
            _shut_down(self._queries)
            helpers = list(_descendants(self.process.pid)) if self.process.poll() is None else []
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)  # a stopped process handles no signal
            self._wait()
            for target in (-self.process.pid, *helpers):  # its group holds those that it has orphaned
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(target, signal.SIGKILL)
            self._wait()
            # A process that is stuck in a driver outlives SIGKILL, and keeps its end of the pipe open.
            _shut_down(self._connection)
            self._gone = True

    def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(CLEAN_UP_SECONDS)

    def _watch(self, pulses: socket.socket, on_hang: Callable[[WorkerHangError], None]) -> None:
        with pulses:
            while not self._stopped.wait(TICK_SECONDS) and self.alive:
                received = b""
                with suppress(OSError):
                    received = pulses.recv(1 << 16, socket.MSG_DONTWAIT)
                # While something is left to read, it is the child that waits for the parent.
                self._watchdog.tick(received, answer_due=self.answering and not self.poll(0))
                if hang := self._watchdog.hang:
                    self._hang = f"The engine {hang}, so it was ended."
                    break
            self.stop()
        if self._hang:
            on_hang(WorkerHangError(self._hang))

    def _death(self) -> WorkerCrashError:
        if not self._stopped.is_set():
            self._wait()  # its own status, and not that of a signal from here
        self.stop()
        status = self.process.poll()
        if self._hang:
            return WorkerHangError(self._hang)
        if status is None:
            return WorkerCrashError("The engine is stuck in the kernel, and cannot be ended. See: sudo dmesg")
        if status == -signal.SIGKILL:
            cause = "The engine was killed, perhaps for lack of memory. A smaller model or context (-c) needs less."
        elif status < 0:
            cause = f"The engine crashed ({signal.strsignal(-status)}). {self._last_words()}"
        else:
            cause = f"The engine ended with status {status}. {self._last_words()}"
        return WorkerCrashError(cause.rstrip())

    def _last_words(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 1000))
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2]


def _descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):  # it has just ended
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield child
                yield from _descendants(child)


def _shut_down(connection: Connection) -> None:
    """Unlike closing, this wakes a thread that is blocked on it."""
    with socket.socket(fileno=os.dup(connection.fileno())) as same:
        same.shutdown(socket.SHUT_RDWR)
