import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from localspec.engine.engine import Engine
from localspec.engine.events import Finished, PromptTooLongError, Round, Started
from localspec.engine.requests import EngineOptions, Request, Sampling, Tokenize
from localspec.engine.worker.client import EngineWorker, WorkerCrashError
from localspec.engine.worker.process import _batches
from localspec.errors import ContextOverflowError, LocalspecError

SHORT = Request("Hello world", Sampling(temperature=0), max_tokens=8, ignore_eos=True, cache_prompt=False)
# Its rounds overfill the pipe, so it cannot end before its reader has gone well into it.
LONG = Request("Hello world", Sampling(temperature=0), ignore_eos=True, drafters=())


@pytest.fixture(scope="module")
def options(tiny_llama):
    return EngineOptions(str(tiny_llama), threads=1, context=2048)


@pytest.fixture(scope="module")
def expected(options):
    with Engine(options) as engine:
        return engine.info, list(engine.generate(SHORT))[-1]


@pytest.fixture(scope="module")
def worker(options):
    with EngineWorker(options) as worker:
        yield worker


def short_ids(worker):
    return list(worker.generate(SHORT))[-1].ids


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_it_answers_as_the_engine_does_and_prints_nothing(options, expected, capfd):
    info, reply = expected
    progress = []
    with EngineWorker(options, progress.append) as worker:
        assert worker.load() == info
        *events, last = worker.generate(SHORT)
        pid = worker.pid
    assert (last.ids, last.logprobs) == (reply.ids, reply.logprobs)
    assert "".join(event.text for event in events if isinstance(event, Round)) == reply.text
    assert "load" in {event.stage for event in progress}
    assert pid != os.getpid()
    assert not is_running(pid)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(WorkerCrashError, match="shut down"):
        worker.load()


def test_a_cancel_ends_one_reply_only(worker, expected):
    last = list(worker.generate(LONG, lambda: True))[-1]
    assert isinstance(last, Finished)
    assert last.finish_reason == "cancelled"
    assert short_ids(worker) == expected[1].ids


def test_an_abandoned_reply_does_not_leak_into_the_next(worker, expected):
    events = worker.generate(LONG)
    next(events)
    pid = worker.pid
    events.close()
    assert short_ids(worker) == expected[1].ids
    assert worker.pid == pid


def test_an_error_keeps_its_type_and_the_process(worker, expected):
    worker.load()
    pid = worker.pid
    with pytest.raises(ContextOverflowError):
        list(worker.generate(Request([5] * 3000)))
    assert short_ids(worker) == expected[1].ids
    assert worker.pid == pid


def test_an_error_in_loading_is_carried_across(tmp_path):
    (tmp_path / "page.gguf").write_text("<!doctype html><html></html>")
    with EngineWorker(EngineOptions(str(tmp_path / "page.gguf"))) as worker:
        with pytest.raises(LocalspecError, match=r"page\.gguf") as caught:
            worker.load()
        assert not isinstance(caught.value, WorkerCrashError)
        assert worker.pid is None


def test_a_native_crash_costs_one_reply(worker, expected):
    events = worker.generate(LONG)
    next(events)
    os.kill(worker.pid, signal.SIGSEGV)
    with pytest.raises(WorkerCrashError, match="Segmentation fault"):
        list(events)
    assert short_ids(worker) == expected[1].ids


def test_a_death_between_replies_costs_none(worker, expected):
    worker.load()
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: worker.pid is None)
    assert short_ids(worker) == expected[1].ids


def test_a_parent_killed_in_mid_conversion_leaves_no_process_and_no_half_file(smollm_checkpoint, tmp_path):
    script = (
        "import os\n"
        "from localspec.engine.requests import EngineOptions\n"
        "from localspec.engine.worker.client import EngineWorker\n"
        "def die(progress):\n"
        "    if progress.stage == 'convert' and progress.done:\n"
        "        print(worker.pid, flush=True)\n"
        "        os.kill(os.getpid(), 9)\n"
        "worker = EngineWorker(EngineOptions('smollm2-135m'), die)\n"
        "worker.load()\n"
    )
    folders = {"XDG_DATA_HOME": str(tmp_path / "data")}
    parent = subprocess.run([sys.executable, "-c", script], env=os.environ | folders, capture_output=True, text=True)
    assert parent.returncode == -signal.SIGKILL, parent.stderr
    wait_until(lambda: not is_running(int(parent.stdout)))
    assert [path for path in (tmp_path / "data").rglob("*") if path.is_file() and path.stat().st_size] == []


def test_a_query_is_answered_while_a_reply_is_under_way(worker, expected):
    events = worker.generate(LONG)
    next(events)
    assert worker.ask(Tokenize("Hello world")).ids == worker.ask(SHORT).ids == expected[1].prompt_ids
    with pytest.raises(PromptTooLongError) as caught:
        worker.ask(Request([5] * 3000))
    assert (caught.value.tokens, caught.value.context) == (3000, 2048)
    events.close()


def test_a_query_loads_nothing(options):
    with EngineWorker(options) as worker:
        with pytest.raises(WorkerCrashError, match="not running"):
            worker.ask(Tokenize("Hello"))
        assert worker.pid is None


def test_batches_hold_back_only_rounds_after_the_first_and_lose_none_to_an_error():
    started, done, error = Started(1, 0, 0.0), Round("a", (1,), None, 0, 0, 0.0), LocalspecError("No.")

    def events():
        yield from (started, done, done, done)
        raise error

    assert list(_batches(events(), 3600)) == [[started], [done], [done, done, error]]
    assert list(_batches(events(), 0)) == [[started], [done], [done], [done], [error]]
