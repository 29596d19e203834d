"""Images in each API: how they are read, and what a real worker makes of them."""

import base64
import json
import socket

import pytest
from server.running import CHAT, user
from support.vision_models import data_url, picture

from localspec.engine.requests import Image
from localspec.server.errors import ApiError
from localspec.server.protocols import inline
from localspec.server.protocols.chat import ChatCompletion
from localspec.server.protocols.messages import Messages
from localspec.server.protocols.responses import Responses

PNG = picture(20, 20) + b"\xfb\xff\xfe" * 4
PNG += b"\0" * ((1 - len(PNG)) % 3)  # so that its base64 has +, / and padding
DIGITS = base64.b64encode(PNG).decode()
URL = data_url(PNG)
TEXT = {"type": "text", "text": "What is it?"}
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read"}}]}
USED = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
BEGUN, SYSTEM = {"role": "assistant", "content": "It is"}, {"role": "system", "content": "Be brief."}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def input_image(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def result(*parts):
    return {"type": "tool_result", "tool_use_id": "1", "content": [*parts]}


def chat_of(api, messages):
    return api.model_validate({"messages": messages, "input": messages}).chat()


def images_of(api, messages):
    contents = [(each["role"], each["content"]) for each in chat_of(api, messages).messages]
    return [(role, part.data, part.is_new) for role, parts in contents for part in parts if isinstance(part, Image)]


@pytest.mark.parametrize(
    ("api", "part"),
    [
        (ChatCompletion, image_url(URL)),
        (ChatCompletion, {"type": "image_url", "image_url": URL}),
        (ChatCompletion, {"image_url": {"url": URL}}),
        (ChatCompletion, {"type": "file", "file": {"filename": "a.png", "file_data": URL}}),
        (ChatCompletion, {"type": "file", "file": {"file_data": data_url(PNG, "text/plain")}}),
        (Responses, input_image(URL)),
        (Responses, {"type": "input_file", "file_data": DIGITS}),
        (Responses, {"type": "input_file", "file_data": data_url(PNG, "application/octet-stream")}),
        (Messages, block(PNG)),
        (Messages, {"type": "image", "source": {"type": "base64", "data": URL}}),
        (Messages, {"type": "image", "source": {"type": "url", "url": URL}}),
        (Messages, {"type": "document", "source": {"type": "content", "content": [TEXT, block(PNG)]}}),
    ],
)
def test_each_kind_of_part_gives_the_file(api, part):
    assert images_of(api, user([part, TEXT])) == [("user", PNG, True)]


@pytest.mark.parametrize("size", [7, 1 << 20])
@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        "data:image/png;base64, " + DIGITS.rstrip("="),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode(),
        *(f"{head},{DIGITS}" for head in ("data:;base64", "data:image/jpg;base64", " DATA:IMAGE/PNG;BASE64")),
        *(f"data:image/png;{rest},{DIGITS}" for rest in ("charset=utf-8; base64", "base64;name=a.png")),
        DIGITS + "\n",
    ],
    ids=lambda url: url[:30],
)
def test_base64_is_read_as_clients_write_it(url, size, monkeypatch):
    monkeypatch.setattr(inline, "_SLICE", size)
    assert images_of(ChatCompletion, user([image_url(url)])) == [("user", PNG, True)]


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF"])
def test_bare_base64_is_known_by_its_signature(kind):
    data = picture(20, 20, kind=kind)
    assert images_of(Responses, user([input_image(base64.b64encode(data).decode())])) == [("user", data, True)]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        *((image_url(url), "inline base64 data only") for url in ("http://a.test/b", "file:///a", "/tmp/shot", 5)),
        (image_url("data:image/png,%89PNG"), "inline base64 data only"),
        ({"type": "input_image", "file_id": "file-1"}, "inline base64 data only"),
        ({"type": "image", "source": {"type": "file", "file_id": "file_1"}}, "inline base64 data only"),
        *((image_url(URL[:42] + odd + URL[42:]), "not valid base64") for odd in ("%2B", "é", "QQ==", "AAA")),
        (image_url(f"data:image/png;base64,{PNG!r}"), "not valid base64"),
    ],
)
def test_what_is_not_inline_base64_is_refused_if_new_and_else_a_note(part, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        chat_of(ChatCompletion, user([part]))
    assert (caught.value.status, caught.value.param) == (400, "messages.0.content") and cause in caught.value.gist
    note = chat_of(ChatCompletion, user([part]) + user("Go on.")).messages[0]["content"]
    assert "was left out here" in note and cause in note


@pytest.mark.parametrize(
    ("api", "messages", "role", "is_new"),
    [
        (ChatCompletion, [*user([image_url(URL)]), SYSTEM], "user", True),
        (ChatCompletion, [*user([image_url(URL)]), BEGUN], "user", True),
        (ChatCompletion, [*user([image_url(URL)]), CALLED], "user", False),
        (ChatCompletion, [*user([image_url(URL)]), *user("Never mind.")], "user", False),
        (ChatCompletion, [CALLED, {"role": "tool", "content": [image_url(URL)]}], "tool", False),
        (ChatCompletion, [CALLED, {"role": "tool", "content": "Read."}, *user([image_url(URL)])], "user", False),
        (Messages, [*user([block(PNG)]), SYSTEM, BEGUN], "user", True),
        (Messages, [*user([block(PNG)]), USED], "user", False),
        (Messages, [USED, *user([result(TEXT, block(PNG))])], "tool", False),
        (Messages, [USED, *user([result(TEXT), block(PNG)])], "user", False),
        (Responses, [{"content": [input_image(URL)]}, {"role": "developer", "content": "a"}], "user", True),
        (Responses, [{"type": "function_call_output", "output": [input_image(URL)]}], "tool", False),
        (Responses, [{"type": "custom_tool_call_output", "output": [input_image(URL)]}], "tool", False),
        (Responses, [{"type": "function_call_output", "output": "a"}, *user([input_image(URL)])], "user", False),
    ],
)
def test_only_the_users_own_last_message_is_new(api, messages, role, is_new):
    assert images_of(api, messages) == [(role, PNG, is_new)]


@pytest.mark.parametrize("api", [ChatCompletion, Messages, Responses])
@pytest.mark.parametrize("role", ["system", "assistant"])
def test_an_image_that_is_not_a_users_or_a_tools_is_a_note(api, role):
    chat = chat_of(api, [*user("Hi"), {"role": role, "content": [block(PNG)]}])
    assert (chat.answer_start or chat.messages[-1]["content"]).startswith("[Content of type image was left out")


def test_every_api_gives_the_same_reply_to_the_same_image_and_another_to_another(seeing_server):
    openai, anthropic = seeing_server.openai(), seeing_server.anthropic()
    fixed = {"model": "m", "extra_body": {"temperature": 0, "max_tokens": 8, "ignore_eos": True}}

    def chat(data, **fields):
        return openai.chat.completions.create(messages=user([image_url(data_url(data)), TEXT]), **fixed, **fields)

    first, other = chat(picture(), logprobs=True), chat(picture(seed=1), logprobs=True)
    assert first.choices[0].logprobs != other.choices[0].logprobs
    expected = first.choices[0].message.content, first.usage.prompt_tokens
    assert expected[1] == 82 + seeing_server.chat(TEXT["text"], max_tokens=1)["usage"]["prompt_tokens"]
    assert [each.message.content for each in chat(picture(), n=5).choices] == [expected[0]] * 5
    items = user([input_image(data_url(picture())), TEXT | {"type": "input_text"}])
    response = openai.responses.create(input=items, **fixed)
    assert (response.output_text, openai.responses.input_tokens.count(input=items).input_tokens) == expected
    messages = user([block(picture()), TEXT])
    message = anthropic.messages.create(messages=messages, max_tokens=8, **fixed)
    assert (
        message.content[0].text,
        anthropic.messages.count_tokens(model="m", messages=messages).input_tokens,
    ) == expected
    assert message.usage.cache_read_input_tokens > 80


def test_a_template_shows_where_images_stand(seeing_server):
    messages = [*user([TEXT, image_url(URL), TEXT]), CALLED, {"role": "tool", "content": [image_url(URL)]}]
    prompt = seeing_server.post("/apply-template", messages=messages)["prompt"]
    assert "it?<|vision_start|><|image_pad|><|vision_end|>What" in prompt and prompt.count("<|image_pad|>") == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("server", "cause"), [("seeing_server", "damaged"), ("scripted", "image")])
def test_a_new_image_that_cannot_be_seen_is_refused_and_an_old_one_is_not(request, server, cause, stream):
    server = request.getfixturevalue(server)
    messages = [*user("Hi"), BEGUN, *user([block(picture()[:3000])])]
    response = server.http.post("/v1/messages", json={"messages": messages, "stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "unsupported_content", "messages.2.content")
    assert cause in error["message"] and error["message"].endswith(" Could not process image.")
    assert error["reason"].startswith("The image cannot be read. ") and "Could not process" not in error["reason"]
    server.post("/v1/messages", messages=[*messages, *user("Go on.")], max_tokens=1)
    assert "only as a note" in server.log and "iVBOR" not in server.log and "PNG\\r" not in server.log


def test_no_url_is_fetched_and_no_path_is_read(seeing_server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            response = seeing_server.http.post(CHAT, json={"messages": user([image_url(url)])})
            assert (response.status_code, response.json()["error"]["code"]) == (400, "unsupported_content")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "inline base64 data only" in seeing_server.log and "a.png" not in seeing_server.log


def test_discovery_says_whether_the_model_sees(seeing_server, scripted):
    for server, inputs in ((seeing_server, ["text", "image"]), (scripted, ["text"])):
        assert server.http.get("/props").json()["modalities"]["vision"] == ("image" in inputs)
        assert server.http.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"] == inputs


def test_a_history_above_the_limit_on_text_is_served(seeing_server):
    def reply(padding):
        parts = [image_url(data_url(picture(seed=seed) + bytes(padding))) for seed in range(3)]
        body = {"messages": user([*parts, TEXT]), "n": 2, "temperature": 0, "max_tokens": 4, "logprobs": True}
        return seeing_server.http.post(CHAT, content=json.dumps(body)).json()["choices"]

    assert reply(6 << 20) == reply(0)
