"""Large bodies cost little, and nothing of them is lost."""

import asyncio
import json
import pickle
import threading
import tracemalloc

import pytest
from fastapi import Request
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from localspec.errors import LocalspecError
from localspec.server import body as module
from localspec.server.body import parse_json, read_body_and
from localspec.server.errors import ApiError
from localspec.server.protocols.chat import ChatCompletion
from localspec.server.protocols.completions import Completion
from localspec.server.protocols.messages import Messages
from localspec.server.protocols.responses import Responses

MANY = [0.5] * 1000
HELLO = {"messages": [{"role": "user", "content": "a"}], "input": "a", "prompt": "a"}


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Completion, {"prompt": MANY}),
        (Completion, {"prompt": [MANY] * 10}),
        (ChatCompletion, {"messages": MANY}),
        (ChatCompletion, {"messages": [{"role": "user", "content": MANY}]}),
        (ChatCompletion, {"tools": MANY}),
        (ChatCompletion, {"stop": MANY}),
        (ChatCompletion, {"logit_bias": MANY}),
        (ChatCompletion, {"logit_bias": {f"a{index}": "b" for index in range(1000)}}),
        (Messages, {"messages": [{"role": "user", "content": MANY}]}),
        (Responses, {"input": MANY}),
        (Responses, {"tools": [{"type": "namespace", "tools": MANY}]}),
    ],
)
def test_validation_ends_at_the_first_bad_item(api, fields):
    with pytest.raises(ValidationError) as caught:
        api.model_validate(HELLO | fields)
    assert caught.value.error_count() < 10


def test_null_is_the_same_as_absent():
    block = {"type": "text", "text": "a"}
    plain, with_nulls = (
        {"messages": [{"role": "user", "content": [each]}]} for each in (block, block | {"name": None})
    )
    assert Messages.model_validate(with_nulls).chat() == Messages.model_validate(plain).chat()


@pytest.mark.parametrize("item", [b"{},", b"[],", b"0.5,", b'"ab",'])
def test_millions_of_values_are_refused_before_they_are_made(item):
    data = b'{"a":[' + item * 2_000_000 + b"0]}"
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="has more than"):
            parse_json(data)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(data)
    finally:
        tracemalloc.stop()


@given(st.lists(st.text('\\",:[{a', max_size=8), min_size=3, max_size=8), st.integers(1, 9))
def test_punctuation_in_strings_is_not_counted_wherever_a_slice_ends(texts, size):
    data = json.dumps({"a": texts}).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_SLICE", size)
        patch.setattr(module, "MAX_CONTAINERS", 2)
        patch.setattr(module, "MAX_VALUES", len(texts))
        assert parse_json(data) == {"a": texts}
        patch.setattr(module, "MAX_VALUES", len(texts) - 1)
        with pytest.raises(ApiError, match="keys and values"):
            parse_json(data)


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "a"]), max_size=5).map("".join))
def test_half_a_surrogate_pair_is_replaced_and_a_whole_one_kept(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(json.dumps({"a": text}).encode()) == {"a": expected}


def test_a_large_body_is_not_worked_on_in_the_event_loop():
    async def receive():
        return {"type": "http.request", "body": json.dumps({"prompt": [1] * 100_000}).encode()}

    request = Request({"type": "http", "headers": []}, receive)
    count, thread = asyncio.run(read_body_and(request, Completion, lambda b: (len(b.prompt), threading.get_ident())))
    assert count == 100_000 and thread != threading.get_ident()


def test_an_errors_gist_has_its_own_words_alone_and_crosses_processes():
    def refusal(name, value):
        return LocalspecError(f"The tool {name} cannot take {value!r}. Leave it out.")

    error = pickle.loads(pickle.dumps(refusal("my", "secret")))
    assert error.gist == "The tool … cannot take …. Leave it out."
