"""The child's end of the pipes that worker.py describes."""

import ctypes
import gc
import os
import pkgutil
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

from localspec.backends.liveness import note_progress
from localspec.engine.events import Event, ModelInfo, Round, TokenizedText
from localspec.engine.requests import EngineOptions, Query, Request
from localspec.engine.worker.heartbeat import send_pulses
from localspec.errors import USER_ERRORS, DeviceLostError, LocalspecError

CLEAN_UP_SECONDS = 3.0  # what a child gets to remove half-written files before it is ended by force
_PR_SET_PDEATHSIG = 1

Message = Event | ModelInfo | Exception
Check = Callable[[EngineOptions], None]  # raises to refuse a load


@dataclass(frozen=True)
class Load:
    options: EngineOptions
    check: Check | None
    engine_factory: str


class Cancel:
    """Asks the child to end the reply under way."""


def serve(descriptor: str, query_descriptor: str, pulse_descriptor: str, batch_seconds: str) -> NoReturn:
    """The child's whole life."""
    try:
        # SystemExit unwinds a download or a conversion, which then removes what it had half written.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        # A stopped process must wake when its parent dies, to see that and end.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
        threading.Thread(target=_pulse, args=(int(pulse_descriptor),), daemon=True).start()
        _answer_requests(Connection(int(descriptor)), Connection(int(query_descriptor)), float(batch_seconds))
    except Exception:
        _die()
    finally:
        os._exit(0)  # a library's download threads must not keep the process alive


def _die() -> NoReturn:
    traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)


def _pulse(descriptor: int) -> None:
    try:
        send_pulses(descriptor)
    except OSError:
        pass  # _listen ends the process once the parent is gone
    except BaseException:
        _die()


def _answer_requests(connection: Connection, queries: Connection, batch_seconds: float) -> None:
    load: Load = connection.recv()
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    cancel = threading.Event()
    threading.Thread(target=_listen, args=(connection, requests, cancel), daemon=True).start()
    sending = threading.Lock()  # a download reports progress from several threads

    def send(*batch: Message) -> None:
        note_progress()
        with sending, suppress(OSError):  # _listen ends the process once the parent is gone
            connection.send(batch)

    make_engine = pkgutil.resolve_name(load.engine_factory)  # only the child pays for numpy and the kernels

    try:
        if load.check:
            load.check(load.options)
        engine = make_engine(load.options, send)
    except USER_ERRORS as error:
        send(_portable(error))
        return
    gc.freeze()  # the collector need not walk the vocabulary and the programs during a request
    threading.Thread(target=_answer_queries, args=(queries, engine.answer), daemon=True).start()
    with engine:
        send(engine.info)
        while True:
            for batch in _batches(engine.generate(requests.get(), cancel.is_set), batch_seconds):
                send(*batch)


def _batches(events: Iterable[Event], seconds: float) -> Iterator[list[Message]]:
    """Only a round that follows closely on another is held back."""
    batch: list[Message] = []
    due = 0.0
    try:
        for event in events:
            batch.append(event)
            if not isinstance(event, Round) or time.monotonic() >= due:
                yield batch
                batch, due = [], time.monotonic() + seconds if isinstance(event, Round) else 0.0
    except DeviceLostError as error:  # to the parent it is a crash, so the next request gets a new process
        print("", " ".join(str(error).splitlines()), sep="\n", file=sys.stderr, flush=True)
        os._exit(1)
    except USER_ERRORS as error:
        yield [*batch, _portable(error)]


def _answer_queries(queries: Connection, answer: Callable[[Query], TokenizedText]) -> None:
    try:
        while True:
            query = queries.recv()
            try:
                queries.send(answer(query))
            except USER_ERRORS as error:
                queries.send(_portable(error))
    except (EOFError, OSError):
        pass  # _listen ends the process once the parent is gone
    except BaseException:  # a Rust library's panic is no Exception, and the parent must not be left waiting
        _die()


def _listen(connection: Connection, requests: queue.SimpleQueue[Request], cancel: threading.Event) -> NoReturn:
    """Reads the parent's messages while the main thread works, and ends the process when the parent is gone."""
    with suppress(EOFError, OSError):
        while True:
            message = connection.recv()
            if isinstance(message, Cancel):
                cancel.set()
            else:
                cancel.clear()  # messages keep their order, so a late cancel cannot hit this request
                requests.put(message)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(CLEAN_UP_SECONDS)
    os._exit(1)


def _portable(error: LocalspecError | OSError | MemoryError) -> Exception:
    """The same error in a form that unpickles: libraries' subclasses often do not."""
    if isinstance(error, MemoryError):
        return MemoryError(str(error))
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror, error.filename) if error.errno else OSError(str(error))
    return error
