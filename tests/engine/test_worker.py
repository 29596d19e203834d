import asyncio
import os
import signal
import subprocess
import sys

import pytest
from server.running import is_running, wait_until
from support.workers import Driver

from localspec.engine.engine import Engine
from localspec.engine.events import Progress, PromptTooLongError, Round, Started, Swapped
from localspec.engine.requests import EngineOptions, Request, Sampling, Tokenize
from localspec.engine.worker import outbox
from localspec.engine.worker.client import Dropped, EngineWorker, WorkerCrashError
from localspec.engine.worker.messages import Queued
from localspec.errors import ContextOverflowError, LocalspecError

SHORT = Request("Hello world", Sampling(temperature=0), max_tokens=8, ignore_eos=True, cache_prompt=False)
# Its rounds overfill the channel, so it cannot end while the event loop stands still.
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
    with Driver(EngineWorker(options)) as worker:
        yield worker


def short_ids(worker):
    return worker.reply(SHORT).ids


def long_reply(worker):
    worker.load()
    call = worker.submit(LONG)
    worker.until(lambda: call.state == "running")
    return call


def test_it_answers_as_the_engine_does_and_prints_nothing(options, expected, capfd):
    info, reply = expected
    progress, events = [], []
    with Driver(EngineWorker(options, progress.append)) as worker:
        assert worker.load() == info
        last = worker.reply(SHORT, events.append)
        pid = worker.pid
    assert (last.ids, last.logprobs) == (reply.ids, reply.logprobs)
    assert "".join(event.text for event in events if isinstance(event, Round)) == reply.text
    assert "load" in {event.stage for event in progress}
    assert pid != os.getpid()
    assert not is_running(pid)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(WorkerCrashError, match="shut down"):
        worker.client.load_once()


def test_a_cancel_ends_one_reply_only(worker, expected):
    assert worker.reply(LONG, lambda _: True).finish_reason == "cancelled"
    assert short_ids(worker) == expected[1].ids


def test_an_abandoned_reply_does_not_leak_into_the_next(worker, expected):
    async def abandon():
        task = asyncio.create_task(worker.client.generate(LONG, lambda _: task.cancel(), asyncio.Event()))
        await asyncio.wait([task])
        assert task.cancelled()

    worker.run(abandon())
    pid = worker.pid
    assert short_ids(worker) == expected[1].ids
    assert worker.pid == pid


def test_a_request_that_is_aborted_before_it_is_prepared_ends_alone(worker, expected):
    worker.load()
    first, aborted, last = (worker.submit(each) for each in (SHORT, LONG, SHORT))
    worker.client.abort(aborted)
    assert worker.last_output(aborted).finish_reason == "cancelled"
    assert worker.last_output(first).ids == worker.last_output(last).ids == expected[1].ids
    assert [type(output) for output in last.outputs[:2]] == [Queued, Started]


def test_an_error_keeps_its_type_and_the_process(worker, expected):
    worker.load()
    pid = worker.pid
    with pytest.raises(ContextOverflowError):
        worker.reply(Request([5] * 3000))
    assert short_ids(worker) == expected[1].ids
    assert worker.pid == pid


def test_an_error_in_loading_is_carried_across(tmp_path):
    (tmp_path / "page.gguf").write_text("<!doctype html><html></html>")
    with Driver(EngineWorker(EngineOptions(str(tmp_path / "page.gguf")))) as worker:
        with pytest.raises(LocalspecError, match=r"page\.gguf") as caught:
            worker.load()
        assert not isinstance(caught.value, WorkerCrashError)
        assert worker.pid is None


def test_a_native_crash_costs_the_running_reply_and_not_those_that_wait(worker, expected):
    running, waiting = long_reply(worker), worker.submit(SHORT)
    os.kill(worker.pid, signal.SIGSEGV)
    error = worker.last_output(running)
    assert isinstance(error, WorkerCrashError) and "Segmentation fault" in str(error)
    assert isinstance(worker.last_output(waiting), Dropped)
    worker.load()
    worker.client.submit(waiting)
    assert worker.last_output(waiting).ids == expected[1].ids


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
        "worker.load_once()\n"
    )
    folders = {"XDG_DATA_HOME": str(tmp_path / "data")}
    parent = subprocess.run([sys.executable, "-c", script], env=os.environ | folders, capture_output=True, text=True)
    assert parent.returncode == -signal.SIGKILL, parent.stderr
    wait_until(lambda: not is_running(int(parent.stdout)))
    assert [path for path in (tmp_path / "data").rglob("*") if path.is_file() and path.stat().st_size] == []


def test_queries_and_refusals_do_not_wait_for_a_reply(worker, expected):
    worker.load()
    running, query, too_long = (worker.submit(each) for each in (LONG, Tokenize("Hello world"), Request([5] * 3000)))
    assert worker.last_output(query).ids == expected[1].prompt_ids
    error = worker.last_output(too_long)
    assert isinstance(error, PromptTooLongError) and (error.tokens, error.context) == (3000, 2048)
    worker.client.abort(running)
    assert worker.last_output(running).finish_reason == "cancelled"


def test_batches_hold_back_only_rounds_after_the_first_and_lose_none(options):
    with Driver(EngineWorker(options, batch_seconds=3600)) as worker:
        call = long_reply(worker)
        worker.until(lambda: any(isinstance(output, Round) for output in call.outputs))
        worker.last_output(worker.submit(Tokenize("time for more rounds")))
        assert sum(isinstance(output, Round) for output in call.outputs) == 1 or call.state == "over"
        finished = worker.last_output(call)
    assert tuple(token for each in call.outputs if isinstance(each, Round) for token in each.ids) == finished.ids


def test_no_first_round_is_held_back_nor_any_round_during_a_prefill(monkeypatch):
    now, sent, done = 0.0, [], Round("", (1,), None, 0, 0, 0.0)
    monkeypatch.setattr(outbox, "monotonic", lambda: now)
    box = outbox.Outbox(sent.append, 10)

    def step(outputs):
        sent.clear()
        box.add(list(outputs.items()))
        return "".join(name for batch in sent for name, _ in batch)

    assert [step({"a": each}) for each in (Started(9, 8, 0), done, done)] == ["a", "a", ""]
    assert step({"b": Started(99, 0, 0)}) == "ab"
    assert [step({"a": done}), step({"b": Progress("prefill", "", 98, 98)}), step({"a": done})] == ["a", "b", "a"]
    assert [step({"b": done, "a": done}), step({"a": done, "b": done})] == ["ba", ""]
    assert [step({"b": Swapped(out=True)}), step({"a": done}), step({})] == ["abb", "", ""]
    now = 10
    assert [step({}), step({"a": done, "c": OSError()})] == ["a", "ac"]


def test_of_several_running_replies_an_abort_ends_one_and_a_crash_all(tiny_llama):
    with Driver(EngineWorker(EngineOptions(str(tiny_llama), threads=1, context=2048, parallel=3))) as worker:
        worker.load()
        aborted, *others = calls = [worker.submit(LONG) for _ in range(3)]
        worker.until(lambda: all(call.state == "running" for call in calls))
        worker.client.abort(aborted)
        assert worker.last_output(aborted).finish_reason == "cancelled"
        os.kill(worker.pid, signal.SIGSEGV)
        assert [type(worker.last_output(call)) for call in others] == [WorkerCrashError] * 2
