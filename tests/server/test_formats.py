"""A format with headers and several messages, through the real decode loop and each API."""

import json

import pytest
from server.running import CHAT, events_of, running_server, user
from server.scripted import say
from server.synthetic import make_synthetic_model
from text.formats.player import TEMPLATES
from text.forms import call_text

NEXT = "<|end|><|start|>assistant"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"], "additionalProperties": False}
READ = {"name": "read", "parameters": SCHEMA}
TURN = say(
    f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
    f"<|channel|>analysis<|message|>So.{NEXT}{call_text('harmony', 'read', {'n': 1})}"
)


@pytest.fixture(scope="module")
def server(smollm_gguf, tmp_path_factory):
    path = tmp_path_factory.mktemp("harmony") / "harmony.gguf"
    model = make_synthetic_model(smollm_gguf("Q8_0"), path, TEMPLATES["harmony"], None)
    with running_server(model, "-c", 2048, scripted=True) as server:
        yield server


def test_chat_completions(server):
    reply = server.chat(TURN, tools=[{"type": "function", "function": READ}], logprobs=True)["choices"][0]
    message = reply["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.\n\nSo.", "Wait.")
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "read", "arguments": '{"n": 1}'}]
    assert "".join(token["token"] for token in reply["logprobs"]["content"]) == "Wait."
    assert reply["finish_reason"] == "tool_calls"


def test_messages(server):
    body = {"model": "m", "max_tokens": 400, "thinking": {"type": "enabled", "budget_tokens": 300}}
    tools = [{"name": "read", "input_schema": SCHEMA}]
    with server.anthropic().messages.stream(messages=user(TURN), tools=tools, **body) as stream:
        first, text, second, call = stream.get_final_message().content
    assert (first.thinking, text.text, second.thinking.strip(), call.input) == ("Hm.", "Wait.", "So.", {"n": 1})


def test_responses(server):
    body = {"input": TURN, "tools": [{"type": "function", **READ}], "stream": True}
    *texts, call = events_of(server.http.post("/v1/responses", json=body))[-1]["response"]["output"]
    read = [(item["type"], item["content"][0]["text"].strip()) for item in texts]
    assert read == [("reasoning", "Hm."), ("message", "Wait."), ("reasoning", "So.")]
    assert json.loads(call["arguments"]) == {"n": 1}


def test_a_named_tool_is_called_after_the_budget(server):
    tool = {"type": "function", "function": READ}
    body = {"messages": user("Hi"), "tools": [tool], "tool_choice": tool, "thinking_budget_tokens": 5}
    message = server.post(CHAT, **body)["choices"][0]["message"]
    assert message["reasoning_content"] and json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"n": 7}
