"""Several clients at once, on a server with its default slots."""

import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families
from server.running import CHAT, post_of, read_until, running_server, user, wait_until
from server.scripted import FILLER, SLOWLY, say

from localspec.server import metrics

TEXT = "/v1/completions"
CONTEXT = 32768


@pytest.fixture(scope="module")
def server(synthetic_model, tiny_llama, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("config") / "localspec").mkdir()
    (folder / "models.toml").write_text(f'[models.other]\npath = "{tiny_llama}"\ncontext = 2048\n')
    variables = {"XDG_CONFIG_HOME": str(folder.parent)}
    with running_server(synthetic_model, "-c", CONTEXT, scripted=True, environment=variables) as running:
        yield running


@pytest.fixture(scope="module")
def cramped(synthetic_model):
    with running_server(synthetic_model, "-c", 1024, "--draft-len=15", scripted=True) as running:
        yield running


def slots(server):
    return server.http.get("/slots").json()


def states(server):
    return sorted(slot["state"] for slot in slots(server))


def endless(server, prompt="", **body):
    return server.send(TEXT, prompt=prompt + SLOWLY, ignore_eos=True, stream=True, **body)


def test_four_are_served_together_and_the_fifth_takes_the_slot_that_is_left(server):
    assert "slots 4" in server.log and server.http.get("/props").json()["total_slots"] == 4
    idle = {"n_ctx": CONTEXT, "speculative": True, "is_processing": False, "state": "idle"}
    assert slots(server) == [{"id": slot} | idle for slot in range(4)]
    with ExitStack() as stack:
        clients = []
        for number in range(4):
            assert server.http.get("/slots?fail_on_no_slot=1").status_code == 200
            clients.append(stack.enter_context(endless(server, "secret", max_tokens=5000 + number, stop="secrets")))
            read_until(clients[-1], '"text"')
        fifth = stack.enter_context(endless(server, drafters=[], temperature=0.5))
        server.wait_for_queue(4, 1)
        assert server.http.get("/slots?fail_on_no_slot=1").json()["error"]["code"] == "no_slot"
        before = slots(server)
        assert states(server) == ["decode"] * 4 and "secret" not in str(before)
        assert len({slot["id_task"] for slot in before}) == 4
        for slot in before:
            [counts] = slot["next_token"]
            assert counts["n_decoded"] > 0 and counts["n_decoded"] + counts["n_remain"] == slot["params"]["n_predict"]
            assert slot["n_prompt_tokens"] == slot["n_prompt_tokens_cache"] + slot["n_prompt_tokens_processed"]

        clients[1].close()
        read_until(fifth, '"text"')
        for then, now in zip(before, slots(server), strict=True):
            if then["params"]["n_predict"] == 5001:
                assert now["params"] == {"temperature": 0.5, "n_predict": -1, "max_tokens": -1}
                assert (now["speculative"], now["next_token"][0]["n_remain"]) == (False, -1)
            else:
                assert now["id_task"] == then["id_task"]
    server.wait_for_queue(0, 0)
    assert states(server) == ["idle"] * 4


def test_a_prefill_shows_its_progress_and_a_short_request_passes_it(server):
    with endless(server, "long prompt " * 14_000):
        [slot] = wait_until(lambda: [each for each in slots(server) if each.get("n_prompt_tokens_processed")])
        assert slot["state"] == "prefill" and slot["n_prompt_tokens_processed"] < slot["n_prompt_tokens"]
        assert server.post(TEXT, prompt=say("b"))["choices"][0]["text"] == "b"
        assert "prefill" in states(server)
    server.wait_for_queue(0, 0)


@pytest.mark.parametrize(
    ("path", "keep_alive", "end"),
    [
        (CHAT, ": keep-alive", "[DONE]"),
        ("/v1/responses", "response.in_progress", "response.incomplete"),
        ("/v1/messages", "ping", "message_stop"),
    ],
)
def test_a_swapped_reply_is_shown_kept_alive_and_resumed(cramped, path, keep_alive, end):
    preemptions = cramped.metric("localspec_preemptions_total")
    body = {"messages": user("Hi"), "input": "Hi", "stream": True, "return_waits": True, "logit_bias": {FILLER: 100}}
    with endless(cramped, drafters=[]) as older, ExitStack() as stack:
        read_until(older, '"text"')
        younger = stack.enter_context(cramped.send(path, max_tokens=900, **body))
        wait_until(lambda: states(cramped) == ["decode", "idle", "idle", "swapped"])
        assert [cramped.metric(f"localspec_requests_{name}") for name in ("running", "swapped", "waiting")] == [1, 1, 0]
        seen = younger.recv(1 << 22).decode()
        seen += read_until(younger, keep_alive)
        older.close()
        seen += read_until(younger, end)
    assert '"predicted_n":900' in seen and cramped.metric("localspec_preemptions_total") == preemptions + 1
    assert re.findall(r'"wait":"(\w+)', seen) == ["queued", "swapped", "resumed"] * (path == CHAT)
    cramped.wait_for_queue(0, 0)


def test_a_client_that_stops_reading_holds_up_nobody(server):
    done = server.metric("localspec_requests_total", outcome="length")
    with socket.socket() as stalled:
        stalled.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)  # else the kernel would buffer megabytes
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        stalled.settimeout(120)
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(post_of(TEXT, prompt="a", ignore_eos=True, stream=True, logprobs=20, max_tokens=600))
        assert server.post(TEXT, prompt=say("b"))["choices"][0]["text"] == "b"
        wait_until(lambda: server.metric("localspec_requests_total", outcome="length") > done)
        assert states(server) == ["idle"] * 4
        assert '"completion_tokens":600' in read_until(stalled, "[DONE]")


def test_a_crash_costs_the_replies_in_flight_and_not_the_one_that_waits(server):
    with ExitStack() as stack:
        running = [stack.enter_context(endless(server)) for _ in range(4)]
        server.wait_for_queue(4, 0)
        waiting = stack.enter_context(server.send(TEXT, prompt=say("b")))
        server.wait_for_queue(4, 1)
        os.kill(server.worker_pid(), signal.SIGSEGV)
        for connection in running:
            read_until(connection, "engine_crashed")
        assert '"text":"b"' in read_until(waiting, "timings")
    assert states(server) == ["idle"] * 4


def test_all_that_wait_for_a_model_share_one_load_and_no_reply_is_cut_off(server, synthetic_model):
    own, loads, before = synthetic_model.stem, server.metric("localspec_loads_total"), server.log
    with ExitStack() as stack:
        running, waiting = [stack.enter_context(endless(server)) for _ in range(2)], []
        server.wait_for_queue(2, 0)
        for model in ("other", own, "other", own, "other"):
            waiting.append(stack.enter_context(server.send(TEXT, prompt="a", max_tokens=20, model=model, n=2)))
            server.wait_for_queue(2, 2 * len(waiting))
        running[0].close()
        server.wait_for_queue(1, 10)
        read_until(running[1], '"text"')
        running[1].close()
        assert all(" 200 " in read_until(connection, "timings") for connection in waiting)
    log = server.log.removeprefix(before)
    assert [line.partition(":")[0] for line in log.splitlines() if "prompt tokens" in line] == [
        *[own] * 2,
        *["other"] * 6,
        *[own] * 4,
    ]
    assert server.metric("localspec_loads_total") == loads + 2 and log.count("slots 4") == 2


def test_a_steady_stream_for_one_model_starves_no_other(server, synthetic_model):
    def ask(model):
        assert server.post(TEXT, prompt=SLOWLY, max_tokens=3, ignore_eos=True, model=model)["model"] == model

    def keep_asking(model, stop):
        while not stop.is_set():
            ask(model)

    for busy, rare in [(synthetic_model.stem, "other"), ("other", synthetic_model.stem)]:
        with ThreadPoolExecutor(6) as pool:
            stop = threading.Event()
            streams = [pool.submit(keep_asking, busy, stop) for _ in range(6)]
            try:
                wait_until(lambda: server.metric("localspec_requests_running") == 4)
                ask(rare)
            finally:
                stop.set()
            for stream in streams:
                stream.result()


def test_overlapping_time_counts_once_and_a_scrape_sees_it_at_once(monkeypatch):
    now = 0.0
    monkeypatch.setattr(metrics, "monotonic", lambda: now)
    figures = metrics.Metrics()
    for seconds, held in [
        (1, ["prefill", "waiting"]),
        (2, ["decode", "prefill"]),
        (50, []),
        (4, ["decode"] * 3 + ["swapped"]),
    ]:
        figures.set_states(held)
        now += seconds
    samples = (
        sample for family in text_string_to_metric_families(figures.render().decode()) for sample in family.samples
    )
    values = {(each.name.removeprefix("localspec_"), *each.labels.values()): each.value for each in samples}
    assert (values["prompt_seconds_total",], values["predicted_seconds_total",]) == (3, 6)
    assert [values["request_seconds_total", state] for state in ("waiting", "prefill", "decode", "swapped")] == [
        1,
        3,
        14,
        4,
    ]
    assert [values[f"requests_{name}",] for name in ("waiting", "running", "swapped")] == [0, 3, 1]
