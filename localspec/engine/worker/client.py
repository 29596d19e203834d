"""The engine in a process of its own, so that a native crash or a hang costs one reply and not the front end.

The parent sends a Load once, then a Request at a time and at most one Cancel for each. The child answers the
Load with Progress and then ModelInfo, and a request with events up to Finished. An exception ends either answer.
Queries have a pipe and a thread of their own, so that they need not wait for a reply to end. A third pipe
carries the child's pulses to the watchdog.
"""

import threading
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Self

from localspec.engine.events import Event, ModelInfo, Progress, TokenizedText
from localspec.engine.requests import EngineOptions, Query, Request
from localspec.engine.worker.child import Child
from localspec.engine.worker.child import WorkerCrashError as WorkerCrashError
from localspec.engine.worker.child import WorkerHangError as WorkerHangError
from localspec.engine.worker.process import Check as Check
from localspec.engine.worker.process import Load

_CANCEL_POLL_SECONDS = 0.05
_CHILD_CODE = "import sys; from localspec.engine.worker.process import serve; serve(*sys.argv[1:])"


class EngineWorker:
    """An Engine behind a process boundary. It serves one thread at a time, but any thread may ask or close it."""

    engine_factory: str = "localspec.engine.engine:Engine"  # the child imports it, and calls it as it would Engine

    def __init__(
        self,
        options: EngineOptions,
        progress: Callable[[Progress], None] | None = None,
        *,
        batch_seconds: float = 0.0,
        check: Check | None = None,
        on_hang: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        """Starts nothing yet. `progress` hears of every load, a reload after a crash included.

        Rounds cross in batches at least `batch_seconds` apart, as each waking of this process takes a core from a model
        on the CPU. `check` runs in the process before each load, so it must pickle. `on_hang` is called on the
        watchdog's thread, once that has ended a process.
        """
        self._batch_seconds = batch_seconds
        self._load = Load(options, check, self.engine_factory)
        self._progress, self._on_hang = progress, on_hang
        self._child: Child | None = None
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

    @property
    def info(self) -> ModelInfo | None:
        """Of the latest load, which a request may have caused."""
        return self._info

    @property
    def stall(self) -> str | None:
        """A sentence, while the process seems to hang, and from its end by the watchdog until the next start."""
        child = self._child
        return child.stall if child else None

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

    def ask(self, query: Query) -> TokenizedText:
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

    def _loaded_child(self) -> tuple[Child, ModelInfo]:
        if self._child and self._info and self._child.abandon_reply():
            return self._child, self._info
        try:
            child, info = self._start()
        except WorkerHangError as hang:  # one that hangs again is an error
            child, info = self._start()
            info = replace(info, warnings=(*info.warnings, f"{hang} The model was loaded at the second try."))
        self._info = info
        return child, info

    def _start(self) -> tuple[Child, ModelInfo]:
        if self._child:
            self._child.stop()  # the card must be free first
        with self._lock:
            if self._closed:
                raise WorkerCrashError("The engine has been shut down.")
            self._info = None
            child = self._child = Child(_CHILD_CODE, self._batch_seconds, self._on_hang)
        try:
            child.send(self._load)
            while isinstance(message := child.receive(), Progress):
                if self._progress:
                    self._progress(message)
        except BaseException:
            child.stop()
            raise
        assert isinstance(message, ModelInfo)
        return child, message
