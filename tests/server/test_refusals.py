"""Bad requests, foreign callers, and what the server says about itself."""

import json
import re
import socket

import pytest
from server.running import CHAT, read_until, running_server, user
from server.scripted import say
from server.synthetic import make_synthetic_model
from starlette.datastructures import Headers

from localspec.server.guard import BrowserGuard
from localspec.server.settings import MAX_BODY_BYTES, MAX_NESTING, Settings

HELLO = {"messages": user("Hello"), "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SEARCH = user("Perform a web search for the query: the news")
TOOL = {"type": "function", "function": {"name": "a"}}
TAKEN_FOR_AN_OVERFLOW = re.compile("max_tokens|context size|context window|token limit", re.IGNORECASE)


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"n": 33}, "less than or equal to 32"),
        (CHAT, {"n": 0}, "n is not valid"),
        (CHAT, {"n": 2, "n_cmpl": 3}, "cannot differ"),
        (CHAT, {"n": 2, "best_of": 3}, "best_of is not supported"),
        (CHAT, {"n": 2, "seed": -2}, "seed must be at least -1"),
        ("/v1/messages", {"n": 2}, "n is not supported"),
        (CHAT, {"messages": user([IMAGE])}, "image at messages.0.content cannot be read"),
        (CHAT, {"messages": user([{"type": "input_audio"}])}, "input_audio"),
        (CHAT, {"messages": user([{"type": "text", "text": 5}])}, "must be a string"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages.0.role"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"grammar": "root ::= 'a'"}, "grammar"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"samplers": ["temperature", "top_k"]}, "samplers"),
        (CHAT, {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        (CHAT, {"continue_final_message": True}, "last message from the assistant"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools.0.function"),
        (CHAT, {"max_tokens": 0}, "at least 1"),
        (CHAT, {"max_tokens": "many"}, "output cap"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"seed": 10**30}, "seed"),
        (CHAT, {"top_logprobs": 21}, "from 0 to 20"),
        (CHAT, {"logit_bias": {"99999999": 1}}, "logit bias"),
        (CHAT, {"stop": [""]}, "stop string"),
        (CHAT, {"stop": ["a"] * 300}, "stop strings"),
        (CHAT, {"drafters": ["mtp"]}, "No drafter named"),
        (CHAT, {"reasoning_effort": "extreme"}, "effort"),
        (CHAT, {"thinking_budget_tokens": -5}, "budget"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "set by localspec"),
        (CHAT, {"tool_choice": "required"}, "not among"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "b"}}}, "not among"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "a>b"}}]}, "tools.0.function.name"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, schema({"properties": {"a": {"contains": {}}}}), "at a: it has the keyword contains"),
        (CHAT, schema({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
        (CHAT, schema({"$ref": "#/nowhere"}), "cannot be enforced"),
        (CHAT, schema({}) | {"ignore_eos": True}, "ignore_eos"),
        ("/v1/completions", {"prompt": ["a", "b"]}, "several prompts"),
        ("/v1/completions", {"prompt": "a", "echo": True}, "echo"),
        ("/v1/completions", {"prompt": []}, "empty"),
        ("/v1/completions", {"prompt": [10**20]}, "token ids"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": user([{"type": "input_image"}])}, "inline base64 data only"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("/v1/responses", {"input": "a", "tool_choice": {"type": "file_search"}}, "file_search"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "function"}]}, "tools.0.name"),
        ("/v1/messages", {"messages": user([{"type": "image"}])}, "process image"),
        ("/v1/messages", {"messages": SEARCH, "tools": [{"type": "web_search_20250305"}]}, "cannot search"),
        ("/v1/messages", {"tools": [{"input_schema": {}}]}, "tools.0.name"),
        ("/detokenize", {"tokens": [-1]}, "token ids"),
        ("/tokenize", {}, "content"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(scripted, path, fields, named, stream):
    response = scripted.http.post(path, json=HELLO | fields | {"stream": stream})
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert not TAKEN_FOR_AN_OVERFLOW.search(response.text)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b"[" * 10**6, b'{"a":' + b"9" * 10**5 + b"}"], ids=len
)
def test_what_is_not_a_json_object_gets_a_400(scripted, body):
    assert scripted.http.post(CHAT, content=body).status_code == 400


def test_nesting_is_limited(scripted):
    def status(levels):
        return scripted.http.post(CHAT, json=HELLO | {"x": json.loads("[" * levels + "]" * levels)}).status_code

    assert (status(MAX_NESTING - 1), status(MAX_NESTING)) == (200, 400)


def test_a_large_body_is_refused_before_it_is_sent(scripted):
    with socket.create_connection(("127.0.0.1", scripted.port), timeout=60) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n"
        connection.sendall(head.encode())
        assert " 413 " in read_until(connection, "MiB")
    assert scripted.http.post(CHAT, content=iter([b" " * MAX_BODY_BYTES, b" "])).status_code == 413


def test_odd_but_valid_content_is_served(scripted):
    messages = [{"role": "system", "content": None}, {"role": "user", "content": []}, {"role": "assistant"}]
    messages += user([{"type": "text", "text": "cut \ud83d"}, {"type": "text", "text": "\0 😀"}])
    body = json.dumps({"messages": messages, "n": 1, "stop": None, "mirostat": 0, "tools": [], "max_tokens": 1})
    assert "cut \ufffd\n\0 😀" in scripted.http.post("/apply-template", content=body).json()["prompt"]
    assert scripted.http.post(CHAT, content=body).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_an_overflow_is_the_400_that_harnesses_recognise(scripted, path):
    messages = user("word " * 9000)
    tokens = scripted.post("/v1/messages/count_tokens", messages=messages, thinking={"type": "adaptive"})[
        "input_tokens"
    ]
    body = {"messages": messages, "input": messages, "stream": True, "thinking": {"type": "adaptive"}}
    response = scripted.http.post(path, json=body)
    assert response.status_code == 400
    assert response.json()["error"] == {
        "code": "context_length_exceeded",
        "type": "invalid_request_error",
        "param": "messages",
        "n_prompt_tokens": tokens,
        "n_ctx": 8192,
        "message": f"prompt is too long: {tokens} tokens > 8192 maximum. This model's maximum context length is 8192 "
        "tokens; the request exceeds the available context size.",
    }


def test_the_cap_is_clamped_to_the_room_left(scripted):
    reply = scripted.post("/v1/completions", prompt=[100] * 8189, max_tokens=8192, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


def test_discovery(scripted):
    listed = scripted.http.get("/v1/models").json()
    assert scripted.http.get("/models").json() == listed
    entry = listed["data"][0]
    assert (entry["id"], entry["status"]["value"]) == ("synthetic", "loaded")
    assert {entry["context_length"], entry["context_window"], entry["max_model_len"], entry["meta"]["n_ctx"]} == {8192}
    assert scripted.openai().models.retrieve("synthetic").id == "synthetic"
    properties = scripted.http.get("/props").json()
    assert (properties["model_alias"], properties["default_generation_settings"]["n_ctx"]) == ("synthetic", 8192)
    assert "<tool_call>" in properties["chat_template"]
    for path in ("/", "/api/tags", "/api/v1/models", "/version", "/docs", "/openapi.json", "/v1/models/other"):
        assert scripted.http.get(path).status_code == 404


def test_tokenize_and_detokenize(scripted):
    text = "<|im_start|>Hello 😀"
    tokens = scripted.post("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [token["piece"] for token in tokens[:2]] == ["<|im_start|>", "Hello"] and isinstance(
        tokens[-1]["piece"], list
    )
    assert scripted.post("/detokenize", tokens=[token["id"] for token in tokens]) == {"content": text}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "other.test"}, 403),
        ({"host": "localhost.other.test:9931"}, 403),
        ({"host": "other.test@localhost"}, 403),
        ({"host": "[bad"}, 403),
        ({"host": "192.0.2.1"}, 403),
        ({"origin": "http://other.test"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "LOCALHOST:1"}, 200),
        ({"host": "[::1]:9931"}, 200),
        ({"host": "desk.test:9931"}, 200),
        ({"origin": "http://ui.test"}, 200),
        ({"sec-fetch-mode": "cors"}, 200),
    ],
)
def test_host_and_origin_are_checked(scripted, headers, status):
    response = scripted.http.post(CHAT, content=json.dumps(HELLO), headers=headers | {"content-type": "text/plain"})
    assert response.status_code == status
    assert status == 200 or "--allow-" in response.text
    assert response.headers.get("access-control-allow-origin") == (headers.get("origin") if status == 200 else None)


def test_a_server_on_every_address_takes_any_address_but_no_strange_name():
    guard = BrowserGuard(None, Settings(host="0.0.0.0", api_key="k"))
    assert [bool(guard._refusal(Headers({"host": host}))) for host in ("192.0.2.1:1", "other.test")] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--host=0.0.0.0"], "needs a key"),
        (["--host="], "needs a key"),
        (["--host=::"], "needs a key"),
        (["--api-key="], "one word"),
        (["--api-key-file=/nonexistent"], "No such file"),
        (["--idle-unload=0"], "above 0"),
        (["--allow-origin=*"], "a scheme and a host"),
        (["--allow-host=http://a"], "a name alone"),
    ],
)
def test_bad_options_are_refused_before_listening(localspec, arguments, named):
    status, _, errors = localspec("serve", "no-such-model", "--port=0", *arguments)
    assert status and named in errors and len(errors.splitlines()) <= 2


def test_a_port_in_use_is_named(localspec, scripted):
    status, _, errors = localspec("serve", "no-such-model", f"--port={scripted.port}")
    assert status and f"Port {scripted.port} is in use" in errors


def test_a_key_guards_all_but_health_and_a_looping_template_fails_one_request(smollm_gguf, tmp_path):
    loop = "{% if loops %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    model = make_synthetic_model(smollm_gguf("Q8_0"), tmp_path / "loop.gguf", loop + "{{ messages[0].content }}")
    (tmp_path / "key").write_text("sesame\n")
    with running_server(model, "-c", 256, "--api-key-file", tmp_path / "key") as server:
        assert [server.http.get(path).status_code for path in ("/health", "/api/tags")] == [200, 404]
        for headers in ({}, {"authorization": "Bearer wrong"}, {"x-api-key": "sésame".encode()}):
            responses = [
                server.http.get(path, headers=headers) for path in ("/props", "/v1/models", "/slots", "/metrics")
            ]
            responses += [server.http.post(path, json=HELLO, headers=headers) for path in (CHAT, "/tokenize")]
            assert {response.status_code for response in responses} == {401}
        body = HELLO | {"chat_template_kwargs": {"loops": True}}
        response = server.http.post(CHAT, json=body, headers={"x-api-key": "sesame"})
        assert response.status_code == 400 and "still running" in response.text
        assert server.openai("sesame").chat.completions.create(model="x", **HELLO).usage.completion_tokens == 1
        assert server.anthropic("sesame").messages.create(model="x", **HELLO).usage.output_tokens == 1
        assert "sesame" not in server.log


def test_prompts_and_replies_stay_out_of_the_log(scripted):
    before = len(scripted.log)
    scripted.chat("secret " + say("secret</think>secret"), model="secret")
    scripted.http.post(f"{CHAT}?secret", json=HELLO | {"drafters": ["secret"]})
    assert "generated at" in scripted.log[before:] and "secret" not in scripted.log
