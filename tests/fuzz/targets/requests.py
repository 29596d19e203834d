"""The body of a request to any route, through the real application to a real engine with a tiny model."""

import asyncio
import json
import pickle
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import httpx2
from support.vision_models import data_url, picture

from fuzz.invented import Invention, family_keys, talking_vocabulary_keys
from fuzz.mutation import Choices
from localspec.engine.engine import Engine
from localspec.engine.requests import EngineOptions, Request
from localspec.engine.worker.messages import Queued
from localspec.errors import LocalspecError
from localspec.server.app import build_app
from localspec.server.dispatcher import Dispatcher
from localspec.server.embeddings import Embeddings
from localspec.server.metrics import Metrics
from localspec.server.models import Models
from localspec.server.settings import Settings

IS_JSON = True

_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^a/", "minLength": 1, "maxLength": 9},
        "mode": {"anyOf": [{"enum": ["r", 1]}, {"const": None}, {"type": ["string", "integer"], "minimum": 0}]},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}, "maxItems": 2},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"edit": {"type": "number", "multipleOf": 2}},
}
_FUNCTION = {"name": "write", "description": "Writes.", "parameters": _SCHEMA, "strict": True}
_CALL = {"name": "write", "arguments": '{"path": "a"}'}
_TEXT = [{"type": "text", "text": "a"}]
_URL = data_url(picture(8, 8, kind="GIF"), "image/gif")
_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": _URL.partition(",")[2]}}
_IMAGES = [{"type": "image_url", "image_url": {"url": _URL}}, {"type": "file", "file": {"file_data": _URL}}]
_SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "repeat_last_n": 8, "n": 2}
_SAMPLING |= {"presence_penalty": 1, "logit_bias": {"5": -1}, "stop": ["x"], "drafters": ["lookup"], "max_tokens": 2}
_CHAT = {
    "messages": [
        {"role": "developer", "content": _TEXT},
        {"role": "assistant", "reasoning_content": "b", "tool_calls": [{"id": "1", "function": _CALL}]},
        {"role": "tool", "content": [*_TEXT, *_IMAGES], "tool_call_id": "1"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "reasoning_effort": "none",
    "chat_template_kwargs": {"preserve_thinking": False},
}
_MESSAGES = {
    "system": _TEXT,
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking"}, {"type": "tool_use", "name": "write", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [*_TEXT, _IMAGE]}, *_TEXT]},
        {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [_IMAGE]}}]},
        {"role": "user", "content": "d"},
    ],
    "tools": [{"name": "write", "input_schema": _SCHEMA}],
    "tool_choice": {"type": "tool", "name": "write"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "stop_sequences": ["x"],
}
_RESPONSES = {
    "instructions": "a",
    "input": [
        {"type": "reasoning", "summary": _TEXT},
        {"type": "function_call", "namespace": "files", **_CALL},
        {"type": "function_call_output", "output": "b"},
        {"type": "custom_tool_call_output", "output": [{"type": "input_image", "image_url": _URL, "detail": "low"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "c"}]},
    ],
    "tools": [{"type": "namespace", "name": "files", "tools": [{"type": "function", **_FUNCTION}]}],
    "tool_choice": "required",
    "top_logprobs": 2,
}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True, "return_rounds": True}
_STREAM |= {"return_waits": True, "n_cmpl": 2}
_BODIES = {
    "/v1/chat/completions": [_CHAT, {"messages": [{"role": "user", "content": "a"}], "logprobs": True} | _STREAM],
    "/v1/completions": [
        {"prompt": [[1, 2]], "logprobs": 2, "model": "model"} | _SAMPLING,
        {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    ],
    "/v1/responses": [_RESPONSES, {"input": "a", "stream": True, "text": {"format": {"type": "json_object"}}}],
    "/v1/messages": [_MESSAGES, {"messages": [{"role": "assistant", "content": "a"}], "stream": True}],
    "/v1/messages/count_tokens": [_MESSAGES],
    "/completion": [
        {"prompt": [["a", 1], "b"], "n_probs": 2, "n_indent": 1, "response_fields": ["timings/prompt_n"]} | _SAMPLING,
        {"prompt": "a", "grammar": 'root ::= [^a-c\\x20]{1,3} ("\\u00e9" | . root)? # c', "samplers": "top_k"}
        | _STREAM,
    ],
    "/infill": [{"input_prefix": "a", "input_suffix": "b", "input_extra": _TEXT, "samplers": ["infill"]}],
    "/v1/responses/input_tokens": [_RESPONSES],
    "/apply-template": [_CHAT],
    "/tokenize": [{"content": "é<|im_end|>", "with_pieces": True, "add_special": True}],
    "/detokenize": [{"tokens": [1, 599]}],
}


def seeds():
    return [json.dumps({path: body}).encode() for path, bodies in _BODIES.items() for body in bodies]


class _Worker:
    """Stands in for the process boundary. Whatever model is asked for, it has the one engine, so it fetches nothing."""

    pid, ready, stall = 1, True, None

    def __init__(self, engine):
        self._engine, self.info, self.faults = engine, engine.info, []

    async def load(self):
        return self.info

    def submit(self, call):
        call.state = "sent"
        asyncio.get_running_loop().call_soon(self._answer, call, pickle.loads(pickle.dumps(call.body)))

    def abort(self, call):
        pass

    def close(self):
        pass

    def _answer(self, call, body):
        try:
            if isinstance(body, Request):
                short = replace(body, max_tokens=3 if body.max_tokens is None else min(body.max_tokens, 3))
                outputs = [Queued(), *self._engine.generate(short)]
            else:
                outputs = [self._engine.answer(body)]
        except LocalspecError as error:
            outputs = [error]
        except BaseException as fault:
            self.faults.append(fault)
            outputs = [LocalspecError("The engine would have crashed.")]
        call.state = "queued"
        for output in outputs:
            call.receive(output)


@contextmanager
def target(folder):
    keys = family_keys(Choices(b""), "llama", 32) | talking_vocabulary_keys() | {"llama.block_count": 1}
    keys |= {f"tokenizer.ggml.fim_{role}_token_id": token for token, role in enumerate(["pre", "suf", "mid"], 5)}
    model = Invention(Choices(b""), keys)
    model.as_model()
    options = EngineOptions(str(model.write(folder / "model.gguf")), device="cpu", threads=1, cache_ram=16)

    async def post(path, body):
        response = await client.post(path, content=json.dumps(body))
        if worker.faults:
            raise worker.faults.pop()
        assert response.status_code < 500, response.text
        if response.status_code != 200:
            raise LocalspecError(response.json()["error"]["message"].replace("\n", " "))  # JSON has no lines

    def run(data):
        bodies = json.loads(data or "{}")
        for path in bodies.keys() & _BODIES:
            runner.run(post(path, bodies[path]))

    with (
        Engine(options) as engine,
        patch("localspec.server.models.EngineWorker", return_value=(worker := _Worker(engine))),
        asyncio.Runner() as runner,
    ):
        metrics = Metrics()
        dispatcher = Dispatcher(Models(options, metrics, lambda _: None), metrics, None)
        embeddings = Embeddings(options, Settings(), lambda _: None)
        app = build_app(Settings(), dispatcher, embeddings, metrics, asyncio.Event())
        client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost", trust_env=False)
        dispatching = runner.get_loop().create_task(dispatcher.run())
        try:
            yield run
        finally:
            dispatching.cancel()
