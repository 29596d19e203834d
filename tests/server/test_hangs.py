"""The server around a worker that has stopped."""

import os
import signal
from contextlib import ExitStack

import pytest
from server.running import CHAT, is_running, read_until, running_server, user, wait_until

HUGE = "many words " * 400_000  # far more than a pipe holds

# The limit on a hang is low only while a file exists, since a busy machine may take seconds to start a worker.
LIMITS = """
import os, signal, sys
if sys.argv[0] == "-m":
    from localspec.engine.worker import watchdog as module
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits SIG_IGN
    module.Watchdog.stall = property(lambda self: self.fault(1))
    module.Watchdog.hang = property(lambda self: self.fault(1 if os.path.exists(os.environ["IMPATIENT"]) else 600))
"""


@pytest.fixture
def server(tiny_llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIMITS)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": paths, "IMPATIENT": str(tmp_path / "impatient")}
    with running_server(tiny_llama, "-c", 256, environment=variables) as running:
        yield running


def health(server):
    answer = server.http.get("/health")
    return answer.status_code, answer.json().get("error", {}).get("code")


@pytest.mark.parametrize("asked", [False, True])
def test_a_stopped_worker_shows_in_health_and_is_replaced_unasked(server, tmp_path, asked):
    os.kill(first := server.worker_pid(), signal.SIGSTOP)
    with ExitStack() as stack:
        if asked:
            running = stack.enter_context(server.send(CHAT, messages=user(HUGE)))
            server.wait_for_queue(0, 1)
        wait_until(lambda: health(server) == (503, "engine_stalled"))
        (tmp_path / "impatient").touch()
        wait_until(lambda: not is_running(first))
        (tmp_path / "impatient").unlink()
        if asked:
            answer = read_until(running, "engine_crashed")
            assert " 500 " in answer and "made no progress" in answer
    wait_until(lambda: health(server) == (200, None))
    assert server.worker_pid() not in (first, None) and server.metric("localspec_loads_total") == 2
    assert server.log.count("made no progress") == 1
    assert server.chat("Hello", max_tokens=2)["usage"]["completion_tokens"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_with_a_stopped_worker_and_many_calls_waiting(server, number):
    os.kill(worker := server.worker_pid(), signal.SIGSTOP)
    with ExitStack() as stack:
        running = stack.enter_context(server.send(CHAT, messages=user(HUGE)))
        for _ in range(40):  # more than asyncio has threads
            stack.enter_context(server.send("/tokenize", content=HUGE[:400_000]))
        wait_until(lambda: health(server) == (503, "engine_stalled"))
        server.process.send_signal(number)
        assert " 503 " in read_until(running, "shutting_down")
        assert server.process.wait(30) == 0 and not is_running(worker)
