"""The worker process. Its main thread steps the engine; others receive, prepare prompts and send pulses."""

import ctypes
import gc
import os
import pkgutil
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from localspec.backends.liveness import note_progress
from localspec.engine.embedding.messages import Embed
from localspec.engine.events import SAVE_SECONDS
from localspec.engine.requests import Query, Request
from localspec.engine.worker.heartbeat import send_pulses
from localspec.engine.worker.images import with_files
from localspec.engine.worker.messages import Abort, Forget, Keep, Load, Notice, Output, Queued
from localspec.engine.worker.outbox import Outbox
from localspec.errors import USER_ERRORS, DeviceLostError
from localspec.process import CLEAN_UP_SECONDS, Channel, ChannelClosedError, exit_after

_PR_SET_PDEATHSIG = 1
_PREPARERS = 3  # each may hold a huge prompt's tokens
_HEAD_START_SECONDS = 0.1  # after which a request that is slow to prepare may be overtaken
# A step takes the GIL back after each call into the kernels, and waits this long if a preparer has it.
_SWITCH_SECONDS = 0.0002


def serve(channel: Channel) -> None:
    # SystemExit unwinds a download or a conversion, which then removes what it had half written.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # A stopped process must wake when its parent dies, to see that and end.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    _start_thread(lambda: send_pulses(channel))
    _Worker(channel).run(*channel.receive())


class _Worker:
    _engine: Any  # an Engine or an Embedder. No message follows the Load until it is there

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._arrivals: queue.SimpleQueue[tuple[int, Request | Embed | Query]] = queue.SimpleQueue()
        self._next_in_line = threading.Lock()
        self._latest_prepared = threading.Event()
        self._latest_prepared.set()
        self._adding = threading.Lock()
        self._wake = threading.Event()
        self._stepping = self._ending = False

    def run(self, load_id: int, load: Load) -> None:
        def report(output: Output) -> None:
            note_progress()
            self._channel.send([(load_id, output)])

        _start_thread(self._receive)
        make_engine = pkgutil.resolve_name(load.engine_factory)  # only the worker pays for numpy and the kernels
        try:
            if load.check:
                load.check(load.options)
            self._engine = make_engine(load.options, report)
        except USER_ERRORS as error:
            report(_portable(error))
            return
        gc.freeze()  # the collector need not walk the vocabulary and the programs during a request
        sys.setswitchinterval(_SWITCH_SECONDS)
        for _ in range(_PREPARERS):
            _start_thread(self._prepare)
        self._engine.warn = lambda text: self._channel.send(Notice(text))
        if self._engine.info.cache_disk_bytes is not None:
            signal.signal(signal.SIGTERM, self._end_between_steps)
        with self._engine:
            report(self._engine.info)
            while self._wake.wait():
                self._wake.clear()
                self._step_until_idle(Outbox(self._channel.send, load.batch_seconds))

    def _end_between_steps(self, *_: object) -> None:
        """Closing the engine saves its prefix cache, which half a step would leave unfit for that."""
        at_once, self._ending = not (self._stepping or self._ending), True
        if at_once:
            sys.exit()

    def _step_until_idle(self, outbox: Outbox) -> None:
        while self._engine.has_work:
            try:
                self._stepping = True
                outputs, self._stepping = self._engine.step(), False
            except DeviceLostError as error:  # to the parent it is a crash, so the next request gets a new process
                print("", " ".join(str(error).splitlines()), sep="\n", file=sys.stderr, flush=True)
                os._exit(1)
            if outputs:
                note_progress()
            outbox.add([(request_id, _portable(output)) for request_id, output in outputs])
            if self._ending:
                sys.exit()

    def _prepare(self) -> NoReturn:
        """Requests reach the scheduler in the order in which they came, unless one is slow to prepare."""
        while True:
            with self._next_in_line:
                request_id, body = self._arrivals.get()
                self._latest_prepared.wait(_HEAD_START_SECONDS)
                prepared = self._latest_prepared = threading.Event()
            try:
                if isinstance(body, Request | Embed):
                    self._add_request(request_id, body)
                else:
                    self._channel.send([(request_id, self._engine.answer(body))])
            except USER_ERRORS as error:
                self._channel.send([(request_id, _portable(error))])
            del body  # an idle thread would keep it
            prepared.set()

    def _add_request(self, request_id: int, request: Request | Embed) -> None:
        sequence = self._engine.prepare(request)
        with self._adding:  # Queued must precede Started, and the Abort that it allows must find the request
            self._channel.send([(request_id, Queued())])
            self._engine.add_request(request_id, sequence)
        self._wake.set()

    def _receive(self) -> None:
        """It also ends the process once the parent is gone."""
        files: dict[int, bytes] = {}
        with suppress(ChannelClosedError):
            while True:
                request_id, body = self._channel.receive()
                if isinstance(body, Abort):
                    with self._adding:
                        self._engine.abort(request_id)
                    self._wake.set()
                elif isinstance(body, Keep):
                    files[request_id] = self._channel.receive_bytes()
                elif isinstance(body, Forget):
                    del files[request_id]
                else:
                    self._arrivals.put((request_id, with_files(body, files)))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(CLEAN_UP_SECONDS)
        time.sleep(SAVE_SECONDS * self._ending)


def _start_thread(function: Callable[[], object]) -> None:
    """The process ends with it, so that a fault in it leaves no request waiting."""
    threading.Thread(target=exit_after, args=(function,), daemon=True).start()


def _portable(output: Output) -> Output:
    """An error in a form that unpickles: libraries' subclasses often do not."""
    if isinstance(output, MemoryError):
        return MemoryError(str(output))
    if isinstance(output, OSError):
        return OSError(output.errno, output.strerror, output.filename) if output.errno else OSError(str(output))
    return output
