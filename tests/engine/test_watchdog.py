"""A worker that hangs is ended and replaced, and one that is only slow is not."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from server import faults
from server.running import is_running, wait_until
from support.workers import Driver

from localspec.engine.requests import EngineOptions, Request, Sampling, Tokenize
from localspec.engine.worker import watchdog
from localspec.engine.worker.client import Dropped, EngineWorker, WorkerCrashError, WorkerHangError
from localspec.engine.worker.heartbeat import TICK_SECONDS
from localspec.engine.worker.watchdog import HANG_SECONDS, Watchdog
from localspec.process import CLEAN_UP_SECONDS

SHORT = Request("Hello world", Sampling(temperature=0), max_tokens=8, ignore_eos=True)
HUGE = "many words " * 400_000  # far more than a pipe holds


class FaultyWorker(EngineWorker):
    engine_factory = "server.faults:FaultyEngine"


class Limit:
    """The watchdog's. It is low only around a fault, since a busy machine may take seconds to start a worker."""

    def __init__(self, patch):
        self._patch = patch

    def lower(self):
        self._patch.setattr(watchdog, "HANG_SECONDS", faults.LIMIT_SECONDS)

    def restore(self, *_):
        self._patch.setattr(watchdog, "HANG_SECONDS", HANG_SECONDS)


@pytest.fixture
def limit(monkeypatch):
    return Limit(monkeypatch)


@pytest.fixture
def worker(tiny_llama, limit, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT_IN_LOAD", str(tmp_path / "faults"))
    monkeypatch.setenv("FAULT_HELPER", str(tmp_path / "helper"))
    options = EngineOptions(str(tiny_llama), threads=1, context=2048)
    client = FaultyWorker(options, lambda step: step.subject == "fault" and limit.lower(), on_hang=limit.restore)
    with Driver(client) as made:
        yield made


def reply(worker, prompt=SHORT.prompt, on_event=lambda _: False, **changes):
    return worker.reply(replace(SHORT, prompt=prompt, **changes), on_event)


def test_the_default_limit_leaves_time_to_replace_a_worker_within_a_minute():
    watchdog, seconds = Watchdog(), 0
    while not watchdog.hang:
        watchdog.tick()
        seconds += TICK_SECONDS
    assert 30 < seconds < 60 - 2 * CLEAN_UP_SECONDS


def test_a_cancel_may_wait_for_one_pass_of_any_length_but_not_for_more():
    watchdog = Watchdog()
    watchdog.note_abort(1)
    watchdog.note_report(1)  # it was in the pipe
    for _ in range(int(3600 / TICK_SECONDS)):
        watchdog.tick()
        watchdog.note_progress()
    watchdog.note_report(1)
    assert (watchdog.stall, watchdog.hang) == (None, None)
    watchdog.note_report(1)
    assert watchdog.hang == "ignored a cancel for 3600 s"


@pytest.mark.parametrize(
    "fault",
    [
        "stop in decode",
        "spin in prefill",
        "spin-with-the-gil in decode",
        *(
            pytest.param(fault, marks=pytest.mark.full)
            for fault in ("stop in prefill", "deadlock in prefill", "deadlock in decode", "spin in decode")
        ),
    ],
)
def test_a_hang_costs_one_reply_and_leaves_no_process(worker, limit, fault, tmp_path):
    expected, pid = reply(worker).ids, worker.pid
    limit.lower()
    with pytest.raises(WorkerHangError, match="made no progress"):
        reply(worker, fault)
    assert not is_running(pid) and "was ended" in worker.client.stall
    if "gil" in fault:
        wait_until(lambda: not is_running(int((tmp_path / "helper").read_text())))
    assert reply(worker).ids == expected and worker.client.stall is None


def test_a_stopped_worker_holds_up_neither_a_large_request_nor_a_large_query(worker, limit):
    worker.load()
    os.kill(worker.pid, signal.SIGSTOP)
    limit.lower()
    request, query = worker.submit(Request(HUGE)), worker.submit(Tokenize(HUGE))
    assert isinstance(worker.last_output(request), WorkerHangError)
    assert isinstance(worker.last_output(query), Dropped)


def test_closing_ends_a_stopped_worker_and_the_send_to_it(worker):
    worker.load()
    os.kill(pid := worker.pid, signal.SIGSTOP)
    call = worker.submit(Request(HUGE))
    worker.client.close()
    assert type(worker.last_output(call)) is WorkerCrashError and not is_running(pid)


def test_a_process_that_outlives_sigkill_holds_up_nobody(worker, limit, monkeypatch):
    worker.load()
    os.kill(pid := worker.pid, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(os, "kill", lambda *_: None)
            patch.setattr("localspec.process.CLEAN_UP_SECONDS", 0.1)
            limit.lower()
            with pytest.raises(WorkerHangError):
                reply(worker, HUGE)
            worker.client.close()
        assert is_running(pid)
    finally:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))


def test_a_stopped_worker_does_not_outlive_a_killed_parent(tiny_llama):
    script = (
        "import asyncio, os, signal, sys\n"
        "from localspec.engine.requests import EngineOptions\n"
        "from localspec.engine.worker.client import EngineWorker\n"
        "worker = EngineWorker(EngineOptions(sys.argv[1], threads=1, context=256))\n"
        "asyncio.run(worker.load())\n"
        "print(worker.pid, flush=True)\n"
        "os.kill(worker.pid, signal.SIGSTOP)\n"
        "os.waitpid(worker.pid, os.WUNTRACED)\n"
        "os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    parent = subprocess.run([sys.executable, "-c", script, tiny_llama], capture_output=True, text=True)
    assert parent.returncode == -signal.SIGKILL, parent.stderr
    wait_until(lambda: not is_running(int(parent.stdout)))


def test_a_worker_that_ignores_a_cancel_is_ended(worker, limit):
    worker.load()
    limit.lower()
    with pytest.raises(WorkerHangError, match="ignored a cancel"):
        reply(worker, "deaf", lambda _: True, max_tokens=None, drafters=())


def test_a_query_that_hangs_ends_the_worker_and_gets_one_more_try(worker, limit):
    worker.load()
    limit.lower()
    hanging, innocent = worker.submit(Tokenize("unanswerable")), worker.submit(Tokenize("Hello"))
    assert isinstance(worker.last_output(hanging), Dropped)
    assert worker.last_output(innocent).ids
    worker.load()
    limit.lower()
    worker.client.submit(hanging)
    error = worker.last_output(hanging)
    assert isinstance(error, WorkerHangError) and "left a query unanswered" in str(error)


def test_a_request_that_is_slow_to_prepare_holds_up_no_other(worker):
    worker.load()
    slow = worker.submit(replace(SHORT, prompt="unpreparable"))
    assert len(reply(worker).ids) == 8 and slow.state == "sent"


def test_a_request_that_waits_for_longer_than_the_limit_is_no_hang(worker, limit):
    worker.load()
    pid = worker.pid
    limit.lower()
    running, waiting = (
        worker.submit(replace(SHORT, prompt="slowly", max_tokens=None, drafters=())),
        worker.submit(SHORT),
    )
    worker.run(asyncio.sleep(faults.LONG_SECONDS))
    assert (running.state, waiting.state) == ("running", "queued")
    worker.client.abort(running)
    assert len(worker.last_output(waiting).ids) == 8 and worker.pid == pid


def test_a_hang_in_loading_gets_one_more_try(worker, tmp_path):
    (tmp_path / "faults").write_text("stop deadlock stop")
    with pytest.raises(WorkerHangError):
        worker.load()
    [warning] = worker.load().warnings
    assert "made no progress" in warning and "second try" in warning
    assert len(reply(worker).ids) == 8


@pytest.mark.parametrize("step", faults.SLOW_STEPS)
def test_a_slow_step_of_loading_is_no_hang(worker, tmp_path, step):
    (tmp_path / "faults").write_text(step)
    assert worker.load().warnings == ()
    assert watchdog.HANG_SECONDS == faults.LIMIT_SECONDS


def test_one_long_pass_is_no_hang_even_after_a_cancel(worker, limit):
    worker.load()
    pid = worker.pid
    limit.lower()
    call = worker.submit(replace(SHORT, prompt="long-pass " * 100))
    worker.until(lambda: call.state == "running")
    worker.run(asyncio.sleep(TICK_SECONDS))  # into the pass
    worker.client.abort(call)
    finished = worker.last_output(call)
    assert not isinstance(finished, Exception), finished
    assert (finished.finish_reason, worker.pid) == ("cancelled", pid)
    assert finished.timings.prompt_ms > 1000 * faults.LIMIT_SECONDS


def test_neither_idling_nor_a_slow_reader_is_a_hang(worker, limit):
    worker.load()
    pid = worker.pid
    limit.lower()
    worker.run(asyncio.sleep(faults.LONG_SECONDS))
    call = worker.submit(replace(SHORT, max_tokens=None, drafters=()))  # its rounds overfill the channel
    time.sleep(faults.LONG_SECONDS)
    assert worker.last_output(call).finish_reason == "length"
    assert len(reply(worker).ids) == 8 and worker.pid == pid
