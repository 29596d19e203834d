"""Requests as agents and SDKs really send them: continued answers, foreign blocks and tools, and idle fields."""

import base64
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from server.running import CHAT, events_of, running_server, user
from server.scripted import say, xml_call
from support.gguf_edit import edited
from support.tiny_models import CHAT_TEMPLATE

from localspec.server.protocols.responses import Responses

PATH = {"type": "object", "properties": {"path": {"type": "string", "maxLength": 3}}, "required": ["path"]}
READ = {"name": "read", "parameters": PATH}
TOOLS = [{"type": "function", "function": READ}]
STRICT = [{"type": "function", "function": READ | {"strict": True}}]
CALL = xml_call("read", path="a")
QUIET = {"reasoning_effort": "none"}


def assistant(text, **fields):
    return [{"role": "assistant", "content": text, **fields}]


def prompt_of(server, messages, **fields):
    return server.post("/apply-template", messages=messages, **fields)["prompt"]


def arguments_in(reply):
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    return [json.loads(call["function"]["arguments"]) for call in reply["choices"][0]["message"]["tool_calls"]]


NEW_TURN = "19,<|im_end|>\n<|im_start|>assistant\n<think>\n"


@pytest.mark.parametrize(
    ("last", "fields", "ending"),
    [
        (assistant("17, 18, 19,"), {}, "assistant\n<think>\n\n</think>\n\n17, 18, 19,"),
        (assistant("19, "), {"continue_final_message": True, "add_generation_prompt": False}, "</think>\n\n19, "),
        (assistant("19,"), {"continue_final_message": False}, NEW_TURN),
        (assistant("19,"), {"add_generation_prompt": True}, NEW_TURN),
        (assistant("19,"), {"continue_final_message": False, "add_generation_prompt": False}, "19,<|im_end|>\n"),
        ([], {"add_generation_prompt": False}, "Count.<|im_end|>\n"),
        (assistant("19,", reasoning_content="Hm."), {}, "assistant\n<think>\nHm.\n</think>\n\n19,"),
        (assistant("<think>Hm.</think>19,"), QUIET, "assistant\n<think>\nHm.\n</think>\n\n19,"),
        (assistant("", reasoning_content="First,"), {}, "assistant\n<think>\nFirst,"),
        (assistant("<think>\nFirst,"), {}, "assistant\n<think>\nFirst,"),
        (assistant("<think>\n\n</think>\n\n"), {}, "Count.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        (assistant(""), {}, "Count.<|im_end|>\n<|im_start|>assistant\n<think>\n"),
    ],
)
def test_a_last_message_from_the_assistant_is_continued(scripted, last, fields, ending):
    assert prompt_of(scripted, user("Count.") + last, **fields).endswith(ending)


def test_a_continued_reply_is_read_from_where_it_stands(scripted):
    def message(script, begun, **fields):
        return scripted.post(CHAT, messages=user(say(script)) + assistant(begun), **fields)["choices"][0]["message"]

    assert message(" 20", "19,") == {"role": "assistant", "content": " 20"}
    assert message(" b</think>c", "<think>a") == {"role": "assistant", "reasoning_content": " b", "content": "c"}
    begun, _, rest = CALL.partition("<parameter")
    [call] = message("<parameter" + rest, "So. " + begun, tools=TOOLS)["tool_calls"]
    assert call["function"] == {"name": "read", "arguments": '{"path": "a"}'}
    assert message(" is a tag.", "So <tool_call>", tools=TOOLS)["content"] == " is a tag."


@pytest.mark.parametrize(("begun", "is_json"), [('{"path": "', True), ("Here it is:", False)])
def test_a_continued_reply_obeys_its_schema(scripted, begun, is_json):
    schema = PATH | {"additionalProperties": False}
    [choice] = scripted.post(CHAT, messages=user("Hi") + assistant(begun), json_schema=schema, seed=0)["choices"]
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(begun * is_json + choice["message"]["content"]), schema)


@pytest.mark.parametrize("call", [CALL, CALL.removeprefix("<tool_call>")], ids=["tagged", "untagged"])
@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 2),
        ({"tools": STRICT}, 2),
        ({"tool_choice": "required"}, 2),
        ({"tool_choice": {"type": "function", "function": {"name": "read"}}}, 1),
        ({"parallel_tool_calls": False}, 1),
        ({"response_format": {"type": "json_object"}}, 2),
    ],
)
def test_calls_that_end_an_open_thinking_count_whatever_the_settings(scripted, call, fields, count):
    reply = scripted.chat(say(f"So.\n{call}\n{call}"), max_tokens=200, **{"tools": TOOLS} | fields)
    assert arguments_in(reply) == [{"path": "a"}] * count
    assert reply["choices"][0]["message"]["reasoning_content"] == "So."


def test_a_call_in_the_thinking_that_breaks_its_schema_is_made_again(scripted):
    wrong = xml_call("read", path="too long")
    reply = scripted.chat(say(wrong), tools=STRICT, tool_choice="required", parallel_tool_calls=False, seed=0)
    jsonschema.validate(*arguments_in(reply), PATH)
    assert reply["choices"][0]["message"]["reasoning_content"] == wrong


def test_what_breaks_its_schema_past_the_grammar_is_reported_as_cut_off(scripted):
    never = {"oneOf": [{"const": 1}, {"const": 1}]}
    tool = {"name": "t", "strict": True, "parameters": {"properties": {"a": never}, "required": ["a"]}}
    tools = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
    answer, call = (scripted.chat("Hi", **QUIET, **each)["choices"][0] for each in ({"json_schema": never}, tools))
    assert (answer["finish_reason"], call["finish_reason"]) == ("length", "length")
    assert call["message"]["tool_calls"][0]["function"]["arguments"] == '{"a": 1'
    assert "broke its schema (oneOf)" in scripted.log


def test_an_answers_set_has_no_repeats_and_its_log_probabilities_follow(scripted):
    class Flags(pydantic.BaseModel):
        flags: pydantic.conset(Literal["a", "b"], min_length=1, max_length=9)

    [closes] = scripted.post("/tokenize", content='",')["tokens"]
    options = {"model": "x", "messages": user("Hi"), "seed": 0, "logit_bias": {closes: 50}, "logprobs": True}
    reply = scripted.openai().chat.completions.parse(response_format=Flags, **options, **QUIET)
    [choice] = reply.choices
    assert sorted(json.loads(choice.message.content)["flags"]) == sorted(choice.message.parsed.flags)
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content
    assert reply.usage.completion_tokens > len(choice.logprobs.content) + 7  # seven repeats or more were left out


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "fields", "text"),
    [
        ("Hm.</think>\n\nOne 😀 wonderful END more", {"stop": ["derful E"]}, "One 😀 won"),
        (f"Hm.</think>Look.\n\n{CALL}\nThen <|im_start|>this.", {"tools": TOOLS}, "Look.\nThen this."),
        (f"Hm.</think>{CALL}", {"tools": TOOLS}, ""),
    ],
)
def test_log_probabilities_describe_exactly_the_content(scripted, stream, script, fields, text):
    body = {"messages": user(say(script)), "logprobs": True, "top_logprobs": 2, "stream": stream} | fields
    response = scripted.http.post(CHAT, json=body)
    choices = [each["choices"][0] for each in (events_of(response) if stream else [response.json()])]
    contents = [each["delta" if stream else "message"].get("content") or "" for each in choices]
    assert "".join(contents) == text
    for choice, content in zip(choices, contents, strict=True):
        entries = (choice.get("logprobs") or {"content": []})["content"]
        assert "".join(each["token"] for each in entries) == content
        assert bytes(byte for each in entries for byte in each["bytes"]) == content.encode()


def test_log_probabilities_on_the_other_routes(scripted):
    [choice] = scripted.post("/v1/completions", prompt=say("a 😀 wonderful"), logprobs=1, stop="derf")["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert "".join(tokens) == choice["text"] == "a 😀 won"
    assert offsets == [len("".join(tokens[:index])) for index in range(len(tokens))]
    options = {"tools": [{"type": "function", **READ}], "top_logprobs": 1}
    _, before, _, after = scripted.post("/v1/responses", input=say(f"Hm.</think>A.\n{CALL} B."), **options)["output"]
    for [part], text in ((before["content"], "A."), (after["content"], " B.")):
        assert "".join(each["token"] for each in part["logprobs"]) == part["text"] == text


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "?"}}
IMAGE_URL, INPUT_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "input_image", "image_url": ""}
USED = assistant([{"type": "tool_use", "id": "1", "name": "read", "input": {}}])
SEARCHED = [{"type": "server_tool_use", "id": "1"}, {"type": "web_search_tool_result", "content": {"error_code": "x"}}]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}


@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        (CHAT, {"messages": user([IMAGE_URL]) + assistant("No.") + user("Go on.")}, "image_url"),
        (CHAT, {"messages": user([{"type": "input_audio"}]) + user("Never mind.")}, "input_audio"),
        (CHAT, {"messages": [*user("Hi"), {"role": "tool", "content": "Seen."}, *user([IMAGE_URL])]}, "image_url"),
        (CHAT, {"messages": user("Hi"), "tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ("/v1/messages", {"messages": user("Hi") + USED + user([RESULT])}, "image"),
        ("/v1/messages", {"messages": user("Hi") + assistant(SEARCHED) + user("So?")}, "web_search_tool_result"),
        ("/v1/messages", {"messages": user("Hi"), "tools": [{"type": "web_search_2025", "name": "a"}]}, "web_search"),
        ("/v1/responses", {"input": [*user("Hi"), {"type": "function_call_output", "output": [INPUT_IMAGE]}]}, "image"),
        ("/v1/responses", {"input": [{"type": "computer_call_output", "output": {}}, *user("So?")]}, "computer_call"),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "image_generation"}]}, "image_generation"),
    ],
)
def test_what_localspec_lacks_is_left_out_and_logged(scripted, path, body, kind):
    before = len(scripted.log)
    scripted.post(path, max_tokens=1, **body)
    [line] = [line for line in scripted.log[before:].splitlines() if "Left out" in line]
    assert kind in line


def test_the_model_is_told_what_was_left_out_and_reads_what_is_text(scripted):
    data = "data:text/plain;base64," + base64.b64encode("café".encode()).decode()
    parts = [{"type": "input_audio"}, {"type": "file", "file": {"filename": "a.txt", "file_data": data}}]
    parts.append({"type": "document", "title": "Menu", "source": {"type": "text", "data": "soup"}})
    prompt = prompt_of(scripted, user(parts) + user("So?"), tools=[{"type": "file_search"}])
    assert "[Content of type input_audio was left out here: you cannot read it.]\na.txt\ncafé\nMenu\nsoup" in prompt
    assert prompt.index("not available here: file_search.") < prompt.index("<|im_start|>user")


def test_all_of_a_turns_reasoning_items_are_replayed():
    def thought(*texts):
        return {"type": "reasoning", "summary": [{"text": text} for text in texts]}

    call = {"type": "function_call", "name": "read", "arguments": "{}"}
    items = [*user("Hi"), thought("First."), call, thought("Second."), call, thought()]
    _, turn = Responses.model_validate({"input": items}).chat().messages
    assert (turn["reasoning_content"], len(turn["tool_calls"])) == ("First.\nSecond.", 2)


PATCH = '*** Begin Patch\n+"é"\n*** End Patch'


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_a_custom_tool_and_a_local_shell(scripted, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [{"type": "custom", "name": "patch", "format": grammar}, {"type": "local_shell"}]
    calls = f"{xml_call('patch', input=PATCH)}\n{xml_call('local_shell', command=json.dumps(['ls', '-l']))}"
    opening = user(f"{stream}. " + say(f"Hm.\n{calls}", then="Seen."))

    def ask(items, **options):
        answer = scripted.openai().responses.create(model="x", input=items, tools=tools, stream=stream, **options)
        return list(answer)[-1].response if stream else answer

    _, patch, shell = (first := ask(opening)).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
    assert (shell.type, shell.action.type, shell.action.command) == ("local_shell_call", "exec", ["ls", "-l"])
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in (patch, shell)]
    before = len(scripted.log)
    assert ask([*opening, *first.output, *results], max_output_tokens=2).output[0].content[0].text.startswith("Seen")
    assert "Left out" not in scripted.log[before:]


def test_half_a_custom_call_is_never_sent(scripted):
    script, custom = say(xml_call("patch", input="word " * 50)), {"name": "patch"}
    options = {"tools": [{"type": "custom", **custom}], "reasoning": {"effort": "none"}, "max_output_tokens": 30}
    response = scripted.post("/v1/responses", input=script, **options)
    assert (response["status"], response["output"]) == ("incomplete", [])
    options = {"tools": [{"type": "custom", "custom": custom}], **QUIET}
    assert "tool_calls" not in scripted.chat(script, max_tokens=30, **options)["choices"][0]["message"]
    message = scripted.chat(script, **options)["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": "word " * 50}
    assert xml_call("patch", input="word " * 50) in prompt_of(scripted, [*user("Hi"), message], **options)


def test_anthropics_editor_is_offered_with_its_schema(scripted):
    tools = [{"type": "text_editor_20250728", "name": "edit"}]
    script = say(xml_call("edit", command="view", path="7", view_range="[1, 2]"))
    [call] = scripted.post("/v1/messages", messages=user(script), tools=tools)["content"]
    assert call["input"] == {"command": "view", "path": "7", "view_range": [1, 2]}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}),
        (CHAT, {"lora": [{"id": 0, "scale": 0}], "typical_p": 1.0, "top_n_sigma": -1, "chat_template": "", "stop": ""}),
        (CHAT, {"audio": {"voice": "x"}, "modalities": ["text"], "functions": [], "function_call": "auto"}),
        (CHAT, {"temperature": 0, "mirostat": 2, "top_n_sigma": 1}),
        ("/v1/responses", {"truncation": "auto", "previous_response_id": "", "background": False}),
        ("/v1/completions", {"echo": False, "suffix": "", "logprobs": False, "best_of": 1}),
    ],
)
def test_a_field_that_changes_nothing_is_accepted(scripted, path, fields):
    reply = scripted.post(
        path, messages=user("Hi"), input="Hi", prompt="Hi" * ("echo" in fields), max_tokens=1, **fields
    )
    assert reply["timings"]["predicted_n"] == 1 and not reply.get("choices", [{}])[0].get("logprobs")


@pytest.mark.parametrize("fields", [{}, {"response_format": {"type": "json_object"}}], ids=["free", "schema"])
def test_apply_template_gives_the_real_prompt(tiny_llama, tmp_path, fields):
    """This template leaves it to the model to open its thinking, which a grammar would prevent."""
    template = CHAT_TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"
    model = edited(tiny_llama, tmp_path / "thinker.gguf", {"tokenizer.chat_template": template})
    with running_server(model, "-c", 256) as server:
        prompt = prompt_of(server, user("Hi"), **fields)
        assert prompt.endswith("<think>\n") == bool(fields)
        used = server.chat("Hi", max_tokens=1, **fields)["usage"]["prompt_tokens"]
        assert len(server.post("/tokenize", content=prompt)["tokens"]) == used
        body = {
            "messages": user("Hi"),
            "thinking": {"type": "adaptive"},
            "output_format": fields.get("response_format"),
        }
        assert server.post("/v1/messages/count_tokens", **body)["input_tokens"] == used
