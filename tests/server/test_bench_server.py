import json
from dataclasses import replace

import pytest

from localspec.bench.server import soak
from localspec.bench.server.clients import OWN, PEER, PLAIN, TURNS, Clients, mixed, summarize, waves_of
from localspec.bench.server.soak_requests import answer_in
from localspec.bench.server.streams import Timed


@pytest.fixture
def measured(localspec, synthetic_model):
    def measure(only, *options):
        status, out, errors = localspec("bench-server", synthetic_model, "-t", 1, "--json", "--only", only, *options)
        assert status == 0, out + errors
        return json.loads(out)[only]

    return measure


def test_the_follow_up_and_the_overhead_are_measured(measured):
    follow_up = measured("follow-up", "-c", 4096, "--history=2000")
    assert 2000 <= follow_up["history_tokens"] <= follow_up["least_cached_tokens"] + 5 < 3000
    assert follow_up["outside_ms"] > 0
    overhead = measured("overhead", "-c", 4096, "--pairs=1")
    assert overhead["cost"] == 1 - overhead["server_per_second"] / overhead["run_per_second"]


def test_a_restart_is_measured_in_a_folder_of_its_own(measured, monkeypatch, cache_folder):
    for name, value in {"restart._QUIET_SECONDS": 0.05, "disk_lookup.ENTRIES": 1000}.items():
        monkeypatch.setattr(f"localspec.bench.server.{name}", value)
    result = measured("restart", "-c", 16384, "--cached=12000", "--pairs=2")
    assert (result["cached_tokens"], result["same_answer"]) == (11999, True)
    assert result["turn_bytes"] / result["prompt_bytes"] == pytest.approx(2176 / 12000, rel=0.2)
    assert result["budget_bytes"] / 2 < result["most_bytes"] <= result["budget_bytes"]
    assert result["decoding"]["low"] < result["decoding"]["value"] < result["decoding"]["high"]
    assert list(cache_folder.parent.iterdir()) == []


def test_several_clients_are_measured_beside_llama_server(measured, llama_cpp):
    options = "-c", 16384, "-np", 2, "--clients=2,3", "-n", 6, "--temp=0.7", "--prefill=12000", "--against", llama_cpp
    result = measured("clients", *options)
    every = [(OWN, 2), (PLAIN, 2), (TURNS, 1), (PEER, 2)]
    expected = [(clients, *row, 8) for clients in (1, 2) for row in every]
    expected += [(3, server, 3, 9) for server in (OWN, PLAIN, PEER)]
    assert [(row["clients"], row["server"], row["slots"], row["replies"]) for row in result["rows"]] == expected
    assert all(row["same_as_alone"] == row["replies"] for row in result["rows"] if row["server"] != PEER)
    prefill = result["long_prefill"]
    assert (prefill["long_tokens"], prefill["arrivals"][0]["prefilled_tokens"]) == (12000, 0)
    worst = max(arrival["first_token_seconds"] for arrival in prefill["arrivals"])
    assert prefill["most_added_seconds"] == worst - prefill["alone_seconds"]


def test_a_wave_counts_from_its_first_request_to_its_last_reply():
    def reply(text, sent, ended):
        return Timed(text, 10, sent, sent + (ended - sent) / 4, ended)

    def alone(first, second):
        return [[{0: reply(first, 0, 1)}, {1: reply(second, 50, 53)}]]

    timed = {(1, OWN): alone("a", "b"), (1, PEER): alone("x", "y")}
    timed[2, OWN] = [[{0: reply("a", 0, 1), 1: reply("b", 1, 2)}], [{0: reply("a", 9, 15), 1: reply("b", 9, 10)}]]
    timed[2, PEER] = [[{0: reply("x", 0, 10), 1: reply("b", 0, 2)}]]
    rows = summarize(timed, 4)
    assert [(row.tokens_per_second, row.own_ratio, row.same_as_alone) for row in rows] == [
        *((5, 1, 2), (5, 1, 2)),
        *((5, 1, 4), (2, 2.5, 1)),
    ]
    assert (rows[2].each_repeat, rows[2].first_token_seconds) == ([10, 20 / 6], 0.25)
    result = Clients("model", "cpu", (), None, rows, None, [])
    assert result.faults == 0 and "2.50x" in result.describe()
    timed[2, PLAIN] = [[{0: reply("a", 0, 1), 1: reply("c", 0, 1)}]]
    assert replace(result, rows=summarize(timed, 4)).faults == 1


def test_each_client_of_a_wave_has_its_own_prompt():
    assert mixed({"code": ["a", "b"], "prose": ["c"]}) == ["a", "c", "b"]
    assert waves_of(5, 3) == [[0, 1, 2], [3, 4, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--clients=2,0"], "not a list of numbers"),
        (["--only=clients", "--clients=9"], "there are 8"),
        (["--only=soak", "--repeats=2"], "--only soak leaves out"),
        (["--against-args=-fa off"], "needs --against"),
    ],
)
def test_options_that_cannot_be_met_are_refused(localspec, options, message):
    status, out, errors = localspec("bench-server", "unread.gguf", *options)
    assert status and not out and message in errors


def test_a_short_soak_swaps_and_finds_a_wrong_reply(localspec, synthetic_model, monkeypatch):
    """One long case's answer alone is spoilt, so that finding must be the only one."""
    for name, value in {"KILLS": 1, "_STAGES": 3, "_WINDOW": 1, "MOST_GROWTH_MIB": 1000}.items():
        monkeypatch.setattr(soak, name, value)
    answers, answer_alone = [], soak._answer_alone

    def spoil_the_last(server, case):
        answers.append(answer_alone(server, case))
        return answers[-1] + "!" * (len(answers) == 96 // 8 + 3)

    monkeypatch.setattr(soak, "_answer_alone", spoil_the_last)
    status, out, errors = localspec("bench-server", synthetic_model, "-t", 1, "--only=soak", "--requests=96", "--json")
    result = json.loads(out)["soak"]
    wrong = result["outcomes"]["not the same as alone"]
    assert (status, errors) == (1, f"The soak failed: {wrong} not the same as alone.\n")
    assert wrong in (2, 3)  # once a stage, unless it fell with the worker
    assert result["swaps"] and result["cached_tokens"] and sum(result["outcomes"].values()) == 96
    assert len(set(answers)) > 10


def test_a_soak_names_what_should_not_happen():
    outcomes = {"answered": 900, "hung up": 60, "failed with its worker": 40}
    sound = soak.Soak(outcomes, 10, 4, 5, True, 100, 0, (50, 53), (9, 9), (500, 512), 1)
    assert sound.findings == replace(sound, swaps=0, must_swap=False).findings == []
    for change, words in [
        ({"outcomes": {"cut short": 2}}, "2 cut short"),
        ({"slots": 3}, "more requests failed"),
        ({"left_in_queue": 1}, "/slots"),
        ({"swaps": 0}, "nothing was swapped"),
        ({"server_mib": (50, 55)}, "server's memory"),
        ({"server_descriptors": (9, 10)}, "descriptors"),
        ({"worker_growth_mib": 5}, "worker's memory"),
    ]:
        [finding] = replace(sound, **change).findings
        assert words in finding and finding in replace(sound, **change).describe()


def test_a_leak_is_steady_and_a_new_peak_is_not():
    assert soak.steady_growth([380, 386, 392, 392, 392, 392]) == 0
    assert soak.steady_growth([380, 381, 382, 376, 377, 378]) == 5


def test_a_reply_is_compared_by_what_the_model_said():
    def said(*chunks):
        return answer_in("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())

    def chunk(text, *logprobs, **more):
        entries = [{"logprob": logprob} for logprob in logprobs]
        return {"choices": [{"delta": {"content": text}, "logprobs": {"content": entries}}], **more}

    whole = said(chunk("ab", -1.5, -2.5, id="one"))
    assert whole == said(chunk("a", -1.5, id="two"), chunk("b", -2.5, timings={"cache_n": 3}))
    assert whole not in (said(chunk("ac", -1.5, -2.5)), said(chunk("ab", -1.5, -2.5000001)))
