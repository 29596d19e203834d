"""`n` above 1, through OpenAI's own client, on a server with fewer slots than choices."""

import json
import os
import signal
from dataclasses import fields, replace

import pytest
from server.running import CHAT, events_of, read_until, running_server, user
from server.scripted import FAIL_THIRD, SLOWLY, say, xml_call

from localspec.engine.events import Finished, Timings
from localspec.server.protocols.chunks import joint_timings
from localspec.server.tickets import Reply

SAMPLED = {"model": "any", "temperature": 1.5, "max_tokens": 6}
ENDLESS = {"messages": user(SLOWLY), "ignore_eos": True, "n": 3}


@pytest.fixture(scope="module")
def server(synthetic_model):
    with running_server(synthetic_model, "-c", 4096, "-np", 2, scripted=True) as running:
        yield running


@pytest.mark.parametrize("seed", [7, 2**64 - 2])
def test_each_choice_is_the_reply_that_its_seed_gets_alone(server, seed):
    create = server.openai().chat.completions.create
    asked = SAMPLED | {"messages": user(f"Hello {seed}"), "logprobs": True, "reasoning_effort": "none"}
    together = create(n=3, seed=seed, **asked)
    alone = [create(seed=(seed + index) % 2**64, **asked) for index in range(3)]
    assert together.choices == [each.choices[0].model_copy(update={"index": at}) for at, each in enumerate(alone)]
    assert len({choice.message.content for choice in together.choices}) == 3
    usage = together.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (alone[0].usage.prompt_tokens, 18)
    assert (usage.total_tokens, together.timings["predicted_n"]) == (usage.prompt_tokens + 18, 18)

    with server.openai().chat.completions.stream(
        n=3, seed=seed, stream_options={"include_usage": True}, **asked
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    for one, other in zip(streamed.choices, together.choices, strict=True):
        assert (one.index, one.message.role, one.finish_reason) == (other.index, "assistant", "length")
        assert (one.message.content, one.logprobs.content) == (other.message.content, other.logprobs.content)
    assert [chunk.usage.completion_tokens for chunk in chunks if chunk.usage] == [18] and not chunks[-1].choices
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of the whole route
def test_text_choices_keep_their_own_offsets_and_finish_reasons(server):
    create, asked = server.openai().completions.create, SAMPLED | {"prompt": "Once", "logprobs": 1}
    asked["stop"] = create(seed=2, **asked).choices[0].logprobs.tokens[3]
    alone = [create(seed=seed, **asked).choices[0] for seed in (1, 2, 3)]
    assert [choice.finish_reason for choice in alone] == ["length", "stop", "length"]
    together = create(seed=1, extra_body={"n_cmpl": 3}, best_of=3, **asked)
    assert together.choices == [choice.model_copy(update={"index": at}) for at, choice in enumerate(alone)]

    chunks = list(create(seed=1, n=3, stream=True, **asked))
    for index, expected in enumerate(alone):
        *texts, last = (choice for chunk in chunks for choice in chunk.choices if choice.index == index)
        assert ("".join(each.text for each in texts), last.finish_reason) == (expected.text, expected.finish_reason)
        assert [
            at for each in texts if each.logprobs for at in each.logprobs.text_offset
        ] == expected.logprobs.text_offset
    assert [chunk.usage for chunk in chunks if chunk.usage] == [chunks[-1].usage]
    assert chunks[-1].usage.completion_tokens == together.usage.completion_tokens < 18


def test_each_choice_numbers_its_own_calls(server):
    script = say("a</think>" + xml_call("read", path="x") + "\n" + xml_call("read", path="y"))
    tool = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
    asked = {"model": "any", "messages": user(script), "tools": [{"type": "function", "function": tool}], "n": 3}
    with server.openai().chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, server.openai().chat.completions.create(**asked)):
        assert [choice.finish_reason for choice in reply.choices] == ["tool_calls"] * 3
        calls = [call for choice in reply.choices for call in choice.message.tool_calls]
        assert [json.loads(call.function.arguments)["path"] for call in calls] == ["x", "y"] * 3
        assert len({call.id for call in calls}) == 6


def test_the_prompt_is_prefilled_once_and_rounds_name_their_choice(server):
    before = server.metric("localspec_prompt_tokens_total")
    reply = server.chat("once only " * 500, n=4, max_tokens=2, ignore_eos=True, return_rounds=True)
    assert 1000 < reply["timings"]["prompt_n"] <= server.metric("localspec_prompt_tokens_total") - before < 1300
    assert [each["index"] for each in reply["rounds"] for _ in each["tokens"]] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_seed_in_the_catalogue_gives_different_choices_too(tiny_llama, tmp_path):
    (tmp_path / "localspec").mkdir()
    (tmp_path / "localspec/models.toml").write_text(f'[models.a]\npath = "{tiny_llama}"\nsampling.seed = 5\n')
    with running_server("a", "-c", 256, environment={"XDG_CONFIG_HOME": str(tmp_path)}) as own:

        def texts(**body):
            reply = own.post("/v1/completions", prompt="a", temperature=5, max_tokens=12, ignore_eos=True, **body)
            return [choice["text"] for choice in reply["choices"]]

        first, second = texts(n=2)
        assert [first, second] == texts(seed=5) + texts(seed=6) and first != second


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_every_choice(server, stream):
    before = server.metric("localspec_requests_total", outcome="cancelled")
    with server.send(CHAT, stream=stream, **ENDLESS):
        server.wait_for_queue(2, 1)
    server.wait_for_queue(0, 0)
    assert server.metric("localspec_requests_total", outcome="cancelled") == before + 3


def test_a_bad_request_is_one_refusal_before_the_stream_opens(server):
    before = server.log
    refused = server.http.post(CHAT, json={"messages": user("word " * 5000), "n": 32, "stream": True})
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert len(server.log.removeprefix(before).splitlines()) == 1
    server.wait_for_queue(0, 0)


def test_each_choice_takes_a_place_in_the_queue(server):
    with server.send(CHAT, **ENDLESS | {"n": 32}), server.send(CHAT, **ENDLESS | {"n": 32}):
        server.wait_for_queue(2, 62)
        assert server.http.post(CHAT, json=ENDLESS).status_code == 429
        with server.send(CHAT, **ENDLESS | {"n": 2}):
            server.wait_for_queue(2, 64)
    server.wait_for_queue(0, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_one_choice_ends_those_that_run(server, stream):
    before = server.log
    answer = server.http.post(CHAT, json=ENDLESS | {"messages": user(SLOWLY + FAIL_THIRD), "n": 4, "stream": stream})
    error = events_of(answer)[-1] if stream else answer.json()
    assert error["error"]["message"] == "The third choice fails." and "[DONE]" not in answer.text
    server.wait_for_queue(0, 0)
    assert server.log.removeprefix(before).count("cancelled") == 2
    assert server.chat(say("a</think>b"), n=2)["choices"][1]["message"]["content"] == "b"


def test_the_failure_of_running_choices_ends_the_one_that_waits(server):
    before = server.log
    with server.send(CHAT, stream=True, **ENDLESS) as running:
        server.wait_for_queue(2, 1)
        os.kill(server.worker_pid(), signal.SIGSEGV)
        assert read_until(running, "0\r\n\r\n").count("engine_crashed") == 1
    server.wait_for_queue(0, 0)
    assert server.log.removeprefix(before).count("Segmentation fault") == 1
    assert server.metric("localspec_requests_total", outcome="failed") == 3
    assert events_of(server.http.post(CHAT, json=ENDLESS | {"stream": True, "max_tokens": 1}))[-1]["usage"]


def test_time_in_which_choices_overlap_counts_once():
    def reply(start, end):
        timings = replace(Timings(*[1] * len(fields(Timings))), predicted_n=10, predicted_ms=1000 * (end - start))
        return Reply(0, (), Finished("", (), (), (), "stop", timings), end)

    joint = joint_timings([reply(2, 6), reply(9, 11), reply(3, 4), reply(1, 3), reply(5, 7)])
    assert (joint.predicted_ms, joint.predicted_per_second, joint.predicted_per_token_ms) == (8000, 6.25, 160)
    assert (joint.prompt_n, joint.rounds, joint.draft_n, joint.draft_n_accepted) == (1, 5, 5, 5)
