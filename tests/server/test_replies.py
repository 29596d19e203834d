"""Thinking, tool calls and grammars, through the real decode loop and each API."""

import json
import re

import gguf
import jsonschema
import pytest
from server.running import CHAT, events_of, running_server, user
from server.scripted import END, say, xml_call
from server.synthetic import TEMPLATE, make_synthetic_model

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^[a-z]{1,3}/[0-9]$"},
        "note": {"type": "string", "maxLength": 6},
        "mode": {"enum": ["r", "7"]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2},
    },
    "required": ["path", "mode", "lines"],
    "additionalProperties": False,
    "$defs": {"line": {"type": "integer", "minimum": 0, "maximum": 9}},
}
READ = {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": READ}, {"type": "function", "function": {"name": "idle"}}]
CLAUDE_TOOLS = [{"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}]
ARGUMENTS = [{"path": "007", "lines": [1, 2]}, {"path": "é\n"}]
CALLS = xml_call("read", path="007", lines="[1, 2]") + "\n" + xml_call("read", path="é\n")
TURN = say(f"Let me look.\n</think>\n\nTwo files.\n\n{CALLS}", then="Seen.\n</think>\n\nDone.")
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "read", "schema": SCHEMA}}


def message_of(reply):
    return reply["choices"][0]["message"]


def finish_of(reply):
    return reply["choices"][0]["finish_reason"]


def arguments_in(reply):
    return [json.loads(call["function"]["arguments"]) for call in message_of(reply)["tool_calls"]]


def test_a_chat_stream_has_the_shape_that_every_harness_accepts(scripted):
    body = {"messages": user(TURN), "tools": TOOLS, "stream": True, "stream_options": {"include_usage": True}}
    response = scripted.http.post(CHAT, json=body | {"store": False, "prompt_cache_key": "x", "max_tokens": 10**6})
    *chunks, finish, totals = events_of(response)
    assert response.text.endswith("data: [DONE]\n\n") and response.headers["content-type"].startswith(
        "text/event-stream"
    )
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    shape = " ".join(next(iter(delta)) for delta in deltas)
    assert re.fullmatch("role( reasoning_content)+( content)+( tool_calls)+", shape)
    calls = [delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta]
    for index, expected in enumerate(ARGUMENTS):
        head, *fragments = (call for call in calls if call["index"] == index)
        assert (head["type"], head["function"]["name"]) == ("function", "read") and head["id"]
        assert len(fragments) > 1 and not any("id" in fragment for fragment in fragments)
        assert json.loads("".join(fragment["function"]["arguments"] for fragment in fragments)) == expected
    assert len({call["id"] for call in calls if "id" in call}) == 2
    assert finish_of(finish) == "tool_calls" and totals["choices"] == []
    assert totals["usage"]["prompt_tokens_details"]["cached_tokens"] == totals["timings"]["cache_n"]
    assert totals["timings"]["rounds"] < totals["timings"]["predicted_n"] / 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_chat_completions_is_cached_to_its_last_token(scripted, stream):
    def ask(messages):
        completions, options = scripted.openai().chat.completions, {"model": "x", "messages": messages, "tools": TOOLS}
        if not stream:
            return completions.create(**options)
        with completions.stream(stream_options={"include_usage": True}, **options) as events:
            return events.get_final_completion()

    opening = user(f"{stream}. {TURN}")  # the other case's conversation is cached
    first = ask(opening)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me look.", "Two files.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
    second = ask([*opening, message, *results])
    assert second.choices[0].message.content == "Done."
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_messages(scripted, stream):
    def ask(messages, attribution):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {attribution}", f"{stream}.")
        ]
        options = {
            "model": "claude-x",
            "max_tokens": 500,
            "messages": messages,
            "tools": CLAUDE_TOOLS,
            "system": system,
        }
        options |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        if not stream:
            return scripted.anthropic().messages.create(**options)
        with scripted.anthropic().messages.stream(**options) as events:
            return events.get_final_message()

    first = ask(user(TURN), 1)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Let me look.", "Two files.", "tool_use")
    assert thinking.signature and [call.input for call in calls] == ARGUMENTS
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "ok"}]} for call in calls
    ]
    late = {"role": "system", "content": "A reminder."}
    second = ask([*user(TURN), {"role": "assistant", "content": first.content}, *user(results), late], 2)
    assert (second.content[-1].text, second.stop_reason) == ("Done.", "end_turn")
    used = first.usage
    assert (
        second.usage.cache_read_input_tokens
        == used.input_tokens + used.cache_read_input_tokens + used.output_tokens - 1
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_responses_with_a_namespace(scripted, stream):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "fs", "tools": [{"type": "function", **READ}]}]
    opening = [
        {"role": "developer", "content": "One."},
        {"role": "developer", "content": [{"type": "input_text", "text": f"Two, {stream}."}]},
    ]
    opening += user(say(f"Hm.\n</think>\n\nSo.\n\n{xml_call('fs__read', lines='[3]')}", then="Ah.\n</think>\n\nDone."))

    def ask(items):
        options = {"model": "x", "input": items, "tools": tools}
        if not stream:
            return scripted.openai().responses.create(**options)
        events = list(scripted.openai().responses.create(stream=True, **options))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
        assert [event.item for event in events if event.type == "response.output_item.done"] == events[
            -1
        ].response.output
        return events[-1].response

    first = ask(opening)
    thinking, _, call = first.output
    assert (thinking.content[0].text, first.output_text) == ("Hm.", "So.")
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("fs", "read", {"lines": [3]})
    second = ask([*opening, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}])
    assert second.output_text == "Done."
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_a_turn_replayed_without_its_thinking_is_all_that_is_recomputed(scripted):
    first = scripted.chat(TURN, tools=TOOLS)
    replayed = {key: value for key, value in message_of(first).items() if key != "reasoning_content"}
    second = scripted.post(CHAT, messages=[*user(TURN), replayed, *user("Go on.")], tools=TOOLS, max_tokens=1)
    assert second["timings"]["cache_n"] >= first["usage"]["prompt_tokens"] - 1


def test_a_limit_inside_a_call_never_looks_whole(scripted):
    script = say(xml_call("read", path="word " * 50))
    reply = scripted.chat(script, tools=TOOLS, max_completion_tokens=30, reasoning_effort="none")
    assert finish_of(reply) == "length"
    with pytest.raises(json.JSONDecodeError):
        arguments_in(reply)
    message = scripted.post("/v1/messages", messages=user(script), tools=CLAUDE_TOOLS, max_tokens=30)
    assert (message["stop_reason"], message["content"]) == ("max_tokens", [])
    options = {"tools": [{"type": "function", **READ}], "max_output_tokens": 30, "reasoning": {"effort": "none"}}
    response = scripted.post("/v1/responses", input=script, **options)
    assert response["status"] == response["output"][0]["status"] == "incomplete"


def test_a_call_that_the_model_itself_leaves_open_is_cut_off_too(scripted):
    script = say("<tool_call>\n<function=read>\n<parameter=path>\nhalf")
    assert finish_of(scripted.chat(script, tools=TOOLS, reasoning_effort="none")) == "length"


@pytest.mark.parametrize("drafters", [None, []])
def test_an_end_inside_the_thinking_closes_it_and_goes_on(scripted, drafters):
    reply = scripted.chat(say(f"I wonder{END}The answer."), drafters=drafters, logprobs=True)
    assert message_of(reply) == {"role": "assistant", "reasoning_content": "I wonder", "content": "The answer."}
    assert finish_of(reply) == "stop"
    assert [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]] == ["The", " answer", "."]


def test_a_call_in_thinking_counts_only_if_the_thinking_never_closes(scripted):
    unclosed = scripted.chat(say(f"So.\n{CALLS}"), tools=TOOLS)
    assert (arguments_in(unclosed), finish_of(unclosed)) == (ARGUMENTS, "tool_calls")
    quoted = scripted.chat(say(f"Say {CALLS}\n</think>\n\nNo."), tools=TOOLS)
    assert message_of(quoted) == {"role": "assistant", "reasoning_content": f"Say {CALLS}", "content": "No."}


@pytest.mark.parametrize("drafters", [None, []])
@pytest.mark.parametrize(("budget", "thinking", "content"), [(3, "a b c", " d e f"), (0, None, "a b c d e f")])
def test_a_budget_closes_the_thinking(scripted, drafters, budget, thinking, content):
    message = message_of(scripted.chat(say("a b c d e f"), thinking_budget_tokens=budget, drafters=drafters))
    assert (message.get("reasoning_content"), message["content"]) == (thinking, content)


def test_a_deferred_tool_is_in_the_prompt_once_a_result_refers_to_it(scripted):
    def size(tools, part):
        messages = user([{"type": "tool_result", "tool_use_id": "a", "content": [part]}])
        return scripted.post("/v1/messages/count_tokens", messages=messages, tools=tools)["input_tokens"]

    search, later = ({"name": name, "input_schema": SCHEMA} for name in ("search", "later"))
    deferred = later | {"defer_loading": True}
    text, reference = {"type": "text", "text": "None."}, {"type": "tool_reference", "tool_name": "later"}
    assert size([search, deferred], text) == size([search], text)
    assert size([search, deferred], reference) == size([search, later], reference) > size([search], reference)


def test_messages_think_only_on_request_and_within_their_budget(scripted):
    options = {"messages": user(say("a b c d")), "max_tokens": 50}
    assert scripted.post("/v1/messages", **options)["content"] == [{"type": "text", "text": "a b c d"}]
    thinking, text = scripted.post("/v1/messages", thinking={"type": "enabled", "budget_tokens": 2}, **options)[
        "content"
    ]
    assert (thinking["thinking"], text["text"]) == ("a b", " c d")


@pytest.mark.parametrize("seed", range(3))
def test_a_schema_binds_from_the_position_after_the_thinking(scripted, seed):
    script = say('Some JSON.</think>```json\n{"path": 1}\n```')
    drafted, plain = (
        scripted.chat(script, response_format=JSON_FORMAT, seed=seed, drafters=each) for each in (None, [])
    )
    assert message_of(drafted)["reasoning_content"] == "Some JSON." and finish_of(drafted) == "stop"
    jsonschema.validate(json.loads(message_of(drafted)["content"]), SCHEMA)
    assert drafted["choices"] == plain["choices"] and drafted["timings"]["draft_n"] > 10


@pytest.mark.parametrize("seed", range(4))
def test_a_named_tool_is_called_once_and_as_its_schema_says(scripted, seed):
    choice = {"type": "function", "function": {"name": "read"}}
    reply = scripted.chat(say(f"{xml_call('idle')}{END}No call."), tools=TOOLS, tool_choice=choice, seed=seed)
    [arguments] = arguments_in(reply)
    jsonschema.validate(arguments, SCHEMA)
    assert (message_of(reply)["content"], finish_of(reply)) == (None, "tool_calls")


def test_a_required_call_is_made_whatever_the_model_prefers(scripted):
    reply = scripted.chat(
        say("Hm.</think>No call."), tools=TOOLS[1:], tool_choice="required", seed=0, logit_bias={2: 50}
    )
    assert (arguments_in(reply), finish_of(reply)) == ([{}], "tool_calls")


def test_a_strict_tool_binds_only_once_a_call_opens(scripted):
    tools = [{"type": "function", "function": READ | {"strict": True}}]
    options = {"tools": tools, "seed": 1, "reasoning_effort": "none"}
    assert finish_of(scripted.chat("Hi", logit_bias={2: 50}, **options)) == "stop"
    opens = scripted.post("/tokenize", content="<tool_call>")["tokens"][0]
    reply = scripted.chat("Hi", logit_bias={opens: 50}, parallel_tool_calls=False, **options)
    jsonschema.validate(arguments_in(reply)[0], SCHEMA)


def test_tool_choice_none_keeps_the_tag_from_being_written(scripted):
    opens = scripted.post("/tokenize", content="<tool_call>")["tokens"][0]
    options = {"tools": TOOLS, "reasoning_effort": "none", "logit_bias": {opens: 50}, "max_tokens": 5, "seed": 1}
    assert "<tool_call>" in message_of(scripted.chat("Hi", **options))["content"]
    assert "<tool_call>" not in message_of(scripted.chat("Hi", tool_choice="none", **options))["content"]


def test_without_parallel_calls_the_reply_ends_with_the_first(scripted):
    reply = scripted.chat(TURN, tools=TOOLS, parallel_tool_calls=False)
    assert (arguments_in(reply), finish_of(reply)) == (ARGUMENTS[:1], "tool_calls")


def test_a_tool_result_cannot_end_its_own_turn(scripted):
    def prompt_tokens(result):
        messages = [*user("Hi"), {"role": "tool", "content": result}]
        return scripted.post(CHAT, messages=messages, max_tokens=1)["usage"]["prompt_tokens"]

    as_text = scripted.post("/tokenize", content=END, parse_special=False)["tokens"]
    assert len(as_text) > 1 and prompt_tokens(END) == prompt_tokens("a") - 1 + len(as_text)


def test_a_stream_can_carry_each_round_and_each_tokens_origin(scripted):
    def counted(name):
        return [scripted.metric(f"localspec_{name}_total", drafter="scripted", position=str(at)) for at in (1, 4)]

    before = counted("draft_tokens_accepted")
    body = {"messages": user(say("a b</think>c d e f g h i j")), "stream": True, "return_rounds": True}
    chunks = events_of(scripted.http.post(CHAT, json=body | {"return_progress": True, "cache_prompt": False}))
    rounds, timings = [chunk["round"] for chunk in chunks if "round" in chunk], chunks[-1]["timings"]
    assert (len(rounds), sum(each["drafted"] for each in rounds)) == (timings["rounds"], timings["draft_n"])
    tokens = [token for each in rounds for token in each["tokens"]]
    assert [token["place"] for token in tokens] == ["thinking"] * 3 + ["answer"] * 8 + ["end"]
    assert [token["drafter"] for token in tokens[:5]] == ["scripted"] * 4 + [None]
    assert sum(bool(token["drafter"]) for token in tokens) == timings["draft_n_accepted"] == 10
    assert [now - then for now, then in zip(counted("draft_tokens_accepted"), before, strict=True)] == [3, 2]
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert (progress[0]["processed"], progress[-1]["processed"]) == (0, timings["prompt_n"])


JSON_TEMPLATE = (
    TEMPLATE.replace("<function=", "")
    .replace("<parameter=", "")
    .replace(
        "assistant\\n<think>\\n' + ('' if thinking else '\\n</think>",
        "assistant\\n' + ('' if thinking else '<think>\\n\\n</think>",
    )
)


@pytest.mark.parametrize("tag_type", [gguf.TokenType.CONTROL, None])
def test_the_json_form_where_the_model_opens_its_own_thinking(smollm_gguf, tmp_path, tag_type):
    model = make_synthetic_model(smollm_gguf("Q8_0"), tmp_path / "json.gguf", JSON_TEMPLATE, tag_type)
    calls = "\n".join(
        f"<tool_call>\n{json.dumps({'name': 'read', 'arguments': each})}\n</tool_call>" for each in ARGUMENTS
    )
    with running_server(model, "-c", 4096, scripted=True) as server:
        reply = server.chat(say(f"<think>\nHm.\n</think>\n\n{calls}"), tools=TOOLS)
        assert (message_of(reply)["reasoning_content"], arguments_in(reply)) == ("Hm.", ARGUMENTS)
        # Without tokens for the tags, ">(" is one token, which ends the thinking and would begin the answer.
        options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
        reply = server.chat(say("Hm.</think>(no"), **options)
        assert (message_of(reply)["reasoning_content"], message_of(reply)["content"]) == ("Hm.", None)
        jsonschema.validate(arguments_in(reply)[0], SCHEMA)
