"""What other programs answer: a localspec server to its clients, the hub to a download, and llama.cpp to `bench`."""

import asyncio
import hashlib
import io
import json
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path
from subprocess import CompletedProcess
from types import SimpleNamespace
from unittest.mock import patch

import httpx2

from localspec.bench.llama_server import LlamaServer
from localspec.bench.peer_runner import PeerRunner
from localspec.bench.plan import PLAIN
from localspec.bench.server import streams
from localspec.cli.served import served_models
from localspec.engine.events import ROUND_FIGURES, ModelInfo
from localspec.engine.requests import Chat, EngineOptions, Request, Sampling
from localspec.errors import LocalspecError
from localspec.harnesses.ask import served_model
from localspec.hub.cache import cache_folder
from localspec.hub.download import download, list_repo
from localspec.hub.sources import Repo
from localspec.server.discovery import properties
from localspec.tui.server_client import Server, ServerClient

IS_JSON = True

_URL, _CHAT = "http://localhost:1", Chat([{"role": "user", "content": "a"}])
_MODEL = ModelInfo("a", Path("/a.gguf"), "cpu", 1, 512, ("lookup",), 1, 1, 1)
_PROPS = properties(SimpleNamespace(pid=1), _MODEL, SimpleNamespace(current=_MODEL, pid=None))
_ROUND = dict.fromkeys(ROUND_FIGURES, 1) | {"tokens": [{"id": 1, "bytes": [97], "place": "content"}]}
_CHUNKS = [
    {"wait": "queued", "prompt_progress": {"total": 9, "cache": 1, "processed": 2, "time_ms": 0.5}},
    {"choices": [{"delta": {"content": "a", "reasoning_content": "b"}, "finish_reason": "stop"}], "round": _ROUND},
]
_ROUTES = {
    "/health": {},
    "/props": _PROPS,
    "/v1/models": {"data": [{"id": "a"}]},
    "/tokenize": {"tokens": [1]},
    "/v1/chat/completions/input_tokens": {"input_tokens": 1},
    "/v1/chat/completions": [
        {"model": "a", "choices": [{"delta": {}, "finish_reason": None}]} | each for each in _CHUNKS
    ],
}
_ERROR = {"code": "loading", "message": "a", "type": "b", "reason": "c", "n_prompt_tokens": 9, "n_ctx": 8}

_CONTENT = "GGUF and more"
_HASH = hashlib.sha256(_CONTENT.encode()).hexdigest()
_ABOUT = {"X-Repo-Commit": "1" * 40, "X-Linked-Etag": _HASH, "X-Linked-Size": "13"}
_LISTING = {"body": {"id": "a/b", "sha": "1" * 40, "siblings": [{"rfilename": "c/d.gguf"}]}}
_BUSY = {"Retry-After": "Fri, 01 Jan 2027 00:00:00 GMT", "RateLimit": '"api";r=0;t=5', "X-Error-Code": "a"}
_DOWNLOADS = [
    [_LISTING, {"status": 302, "headers": _ABOUT | {"Location": "https://b.invalid/c"}}, {"body": _CONTENT}],
    [
        {"status": 429, "headers": _BUSY | {"X-Error-Message": "b", "Content-Type": "text/html"}},
        _LISTING,
        {"headers": _ABOUT},
        {"status": 307, "headers": {"Location": "/e"}},
        {"status": 206, "headers": {"Content-Range": "bytes 0-3/13", "Content-Encoding": "identity"}, "body": "GGUF"},
        {"status": 206, "headers": {"Content-Length": "9", "ETag": _HASH}, "body": _CONTENT[4:]},
    ],
]

_TIMINGS = {"predicted_n": 9, "predicted_ms": 0.5, "draft_n": 4, "draft_n_accepted": 2, "cache_n": 0}
_LLAMA_CPP = {
    "bench": [{"model_type": "a", "n_prompt": 1, "avg_ts": 0.5, "avg_ns": 9, "samples_ts": [0.5]}] * 2,
    "server": {"build_info": "b1", "timings": _TIMINGS, "choices": [{"text": "a", "finish_reason": "stop"}]},
}


def seeds():
    servers = [_ROUTES, _ROUTES | {"/health": {"error": _ERROR}}]
    answers = [*({"server": each} for each in servers), *({"hub": each} for each in _DOWNLOADS)]
    return [json.dumps(each).encode() for each in (*answers, {"llama.cpp": _LLAMA_CPP})]


def _events(chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


@contextmanager
def _answering(answer):
    def transport(**_):
        return httpx2.MockTransport(answer)

    with (
        patch("httpx2.HTTPTransport", transport),
        patch.multiple("httpx2._client", HTTPTransport=transport, AsyncHTTPTransport=transport),
        patch("httpx2.create_ssl_context"),
    ):
        yield


def _server(routes):
    """Each client is tried, though an earlier one refuses."""

    def answer(request):
        body = routes.get(request.url.path)
        status = 503 if isinstance(body, dict) and "error" in body else 200
        return httpx2.Response(status, content=_events(body) if isinstance(body, list) else json.dumps(body))

    async def chat():
        client, refusals = ServerClient(Server(_URL), "a"), []
        for work in (
            lambda: client.load(lambda _: None),
            client.models,
            lambda: client.count_tokens("a"),
            lambda: client.count_prompt(_CHAT),
            lambda: client.generate(Request(_CHAT), lambda _: None, asyncio.Event()),
            lambda: asyncio.to_thread(served_model, _URL, None),
        ):
            try:
                await work()
            except LocalspecError as refusal:
                refusals.append(str(refusal))
        return refusals

    with _answering(answer):
        Server(_URL).is_running()
        refusals = asyncio.run(chat())
        served_models(_URL, None)
    if refusals:
        raise LocalspecError(refusals[0].replace("\n", " "))  # a server's message is passed on as it is


def _hub(responses):
    """In order, and then the connection fails. A file that arrives lies in the cache, and has its blob's hash."""
    left = iter(responses)

    def answer(request):
        match next(left, None):
            case dict(each) if type(status := each.get("status", 200)) is int and 200 <= status < 600:
                headers = each["headers"] if isinstance(each.get("headers"), dict) else {}
                text = body if isinstance(body := each.get("body", ""), str) else json.dumps(body)
                sent = [(ascii(name)[1:-1], ascii(str(value))[1:-1]) for name, value in headers.items()]
                stream = httpx2.ByteStream(text.encode(errors="replace"))
                return httpx2.Response(status, headers=sent, stream=stream)
        raise httpx2.ConnectError("refused", request=request)

    shutil.rmtree(cache_folder(), ignore_errors=True)
    with (
        _answering(answer),
        patch("localspec.hub.faults.sleep"),
        patch("huggingface_hub.constants.is_offline_mode", return_value=False),
    ):
        listing = list_repo(Repo("a/b"))
        download(listing, names := sorted(listing.names), lambda *_: None)
    for blob in ((listing.snapshot / name).resolve() for name in names):
        assert blob.is_relative_to(cache_folder())
        assert blob.name != _HASH or blob.read_text() == _CONTENT


def _llama_cpp(bench, server):
    peer, response = PeerRunner(Path(), _MODEL, EngineOptions("a")), io.BytesIO(_events([server]))
    response.status = 200
    with (
        patch("subprocess.run", return_value=CompletedProcess([], 0, json.dumps(bench))),
        patch.object(PeerRunner, "_server", return_value=nullcontext(LlamaServer(1, None))),
        patch.multiple(LlamaServer, _exchange=lambda *_: (200, json.dumps(server)), log=lambda _: ""),
        patch("http.client.HTTPConnection", **{"return_value.getresponse.return_value": response}),
    ):
        peer.build(), peer.reply(PLAIN, [1], Sampling(), 9), streams.complete(1, {})
        peer.prefill_per_second(1), peer.decode_per_second(), peer.at_depth(1, 1), peer.pass_seconds()


@contextmanager
def target(folder):
    def run(data):
        match json.loads(data or "{}"):
            case {"server": dict(routes)}:
                _server(routes)
            case {"hub": list(responses)}:
                _hub(responses)
            case {"llama.cpp": {"bench": bench, "server": server}}:
                _llama_cpp(bench, server)

    yield run
