"""What ordinary clients send, idle connections, and the log of refusals."""

import asyncio
import gzip
import http.client
import json
import logging
import socket
import zlib
from contextlib import ExitStack, closing, suppress

import pytest
import uvicorn
from server.running import CHAT, read_until, running_server, user, wait_until
from server.scripted import SLOWLY, say
from starlette.responses import PlainTextResponse
from uvicorn.server import ServerState

from localspec.server import connections, refusals
from localspec.server.settings import MAX_BODY_BYTES, MAX_HEADER_BYTES

TEXT = json.dumps({"messages": user("Café €")}, ensure_ascii=False)
BODY = TEXT.encode()
KEY = "x-api-key: sesame"
DESCRIPTORS = 128


@pytest.fixture(scope="module")
def server(synthetic_model, tmp_path_factory):
    """With packages that uvicorn would prefer, and that fail if it uses them."""
    folder = tmp_path_factory.mktemp("optional")
    for name in ("httptools", "uvloop", "websockets", "wsproto"):
        (folder / f"{name}.py").write_text("raise SystemExit('An optional package was imported.')")
    options = {"scripted": True, "descriptors": DESCRIPTORS, "first_on_path": folder}
    with running_server(synthetic_model, "-c", 8192, "--api-key=sesame", **options) as running:
        running.http.headers["x-api-key"] = "sesame"
        yield running


def message(*headers, line="POST /apply-template HTTP/1.1", body=BODY, usual=("Host: localhost", KEY)):
    return "\r\n".join([line, *usual, *headers, f"Content-Length: {len(body)}", "", ""]).encode() + body


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def answer(connection, method="POST"):
    response = http.client.HTTPResponse(connection, method=method)
    response.begin()
    return response.status, response.read().decode(), response.headers


def exchange(server, data):
    with connect(server, data) as connection:
        return answer(connection, data.split()[0].decode("latin-1"))


ORDINARY = {
    "h2c": message("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA"),
    "websocket": message("Connection: Upgrade", "Upgrade: websocket"),
    "expect": message("Expect: 100-continue"),
    "chunked": message("Transfer-Encoding: chunked", body=b"").replace(b"Content-Length: 0\r\n", b"")
    + b"".join(b"1\r\n%c\r\n" % byte for byte in BODY)
    + b"0\r\n\r\n",
    "1.0 without a host": message(line="POST /apply-template HTTP/1.0", usual=[KEY]),
    "gzip": message("Content-Encoding: GZIP", body=gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
    "deflate": message("Content-Encoding: deflate", body=zlib.compress(BODY)),
    "mislabelled": message("Content-Type: text/plain; charset=ISO-8859-1"),
    "windows-1252": message('Content-Type: application/json; charset="Windows-1252"', body=TEXT.encode("cp1252")),
    **{name: message(body=TEXT.encode(name)) for name in ("utf-8-sig", "utf-16", "utf-16-be")},
    "empty lines": b"\r\n" + message() + b"\n",
    "slashes": message(line="POST //apply-template/?api-version=1 HTTP/1.1"),
    "whole URL": message(line="POST http://localhost:1/apply-template HTTP/1.1"),
    "large header": message("Cookie: " + "a" * (MAX_HEADER_BYTES - 1000)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_what_ordinary_clients_send_gives_the_plain_result_and_no_log(server, name):
    expected, before = exchange(server, message())[:2], server.log
    assert expected[0] == 200 and "Café €" in json.loads(expected[1])["prompt"]
    with connect(server) as connection:
        for _ in range(1 if "1.0" in name else 2):
            for start in range(0, len(ORDINARY[name]), 1400):
                connection.sendall(ORDINARY[name][start : start + 1400])
            assert answer(connection)[:2] == expected
    assert server.log == before


UNREADABLE = {
    "another encoding": (400, message(body=TEXT.encode("cp1252"))),
    "zstd is not supported": (415, message("Content-Encoding: zstd")),
    "Content-Encoding says": (400, message("Content-Encoding: gzip", body=gzip.compress(BODY)[:-9])),
    "128 MiB": (413, message("Content-Encoding: gzip", body=gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1))),
    "128 KiB": (431, message("Cookie: " + "a" * 8 * MAX_HEADER_BYTES)),
    "TLS": (400, b"\x16\x03\x01\x02\x00\x01"),
    "not valid HTTP": (400, message("Transfer-Encoding: chunked", body=b"no size\r\n", usual=["Host: localhost"])),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_what_cannot_be_read_is_refused_with_its_cause(server, cause):
    status, text, _ = exchange(server, UNREADABLE[cause][1])
    assert status == UNREADABLE[cause][0] and cause in json.loads(text)["error"]["message"]


def test_head_and_options(server):
    assert server.http.head("/health").status_code == server.http.head("/v1/models").status_code == 200
    for method, status in (("OPTIONS", 204), ("GET", 405)):
        response = server.http.request(method, CHAT)
        assert (response.status_code, response.headers["allow"]) == (status, "POST, OPTIONS")


def test_a_body_is_asked_for_only_if_it_is_wanted(server):
    with connect(server, message("Expect: 100-continue").removesuffix(BODY)) as connection:
        read_until(connection, "100 Continue")
        connection.sendall(BODY)
        assert answer(connection)[0] == 200
    status, _, headers = exchange(server, message("Expect: 100-continue", usual=["Host: localhost"])[: -len(BODY)])
    assert (status, headers["connection"]) == (401, "close")


@pytest.mark.parametrize("manner", ["close", "keep-alive"])
@pytest.mark.parametrize(("key", "status"), [(KEY, 413), ("x-api-key: wrong", 401)])
def test_a_client_that_sends_all_before_it_reads_gets_an_early_refusal(server, manner, key, status):
    data = message(f"Connection: {manner}", body=b" " * (MAX_BODY_BYTES + 1), usual=["Host: localhost", key])
    assert exchange(server, data)[0] == status


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize(("stream", "late"), [(False, False), (True, False), (True, True)])
def test_a_client_that_closes_its_sending_half_gets_its_reply(server, version, stream, late):
    body = json.dumps({"messages": user(SLOWLY + say("one two three four five six</think>seven")), "stream": stream})
    with connect(server, message(line=f"POST {CHAT} HTTP/{version}", body=body.encode())) as connection:
        if late:
            connection.recv(1, socket.MSG_PEEK)
        connection.shutdown(socket.SHUT_WR)
        status, text, _ = answer(connection)
        assert status == 200 and "seven" in text and "timings" in text
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "opening",
    [b"", b"POST /tok", message(line="GET /health HTTP/1.1", body=b"", usual=["Host: localhost"]), message()[:-1]],
    ids=["silent", "slow head", "idle", "slow body"],
)
def test_more_connections_than_descriptors_harm_nobody(server, opening):
    endless = json.dumps({"messages": user(SLOWLY), "ignore_eos": True, "stream": True}).encode()
    with ExitStack() as stack:
        running = stack.enter_context(connect(server, message(line=f"POST {CHAT} HTTP/1.1", body=endless)))
        read_until(running, "reasoning_content")
        kept = stack.enter_context(connect(server, message()))
        assert answer(kept)[0] == 200
        before = server.log
        for _ in range(4 * DESCRIPTORS):
            with suppress(ConnectionError):
                stack.enter_context(connect(server, opening))
        assert exchange(server, message())[0] == 200
        if b"sesame" not in opening:
            kept.sendall(message())
            assert answer(kept)[0] == 200
        assert server.metric("localspec_requests_running") == 1
        assert len(server.log.removeprefix(before).splitlines()) <= 14
    server.wait_for_queue(0, 0)


@pytest.mark.parametrize(
    ("opening", "answered"), [(b"", False), (b"POST /tok", False), (message("Connection: close"), True)]
)
def test_a_connection_must_ask_in_time_but_its_reply_may_take_longer(monkeypatch, opening, answered):
    monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 0.05)

    async def slow(scope, receive, send):
        await asyncio.sleep(0.2)
        await PlainTextResponse("late")(scope, receive, send)

    async def received():
        config = uvicorn.Config(slow, log_config=None, http="h11", ws="none", proxy_headers=False)
        connection = connections.Connection(None, config=config, server_state=ServerState(), app_state={})
        ours, theirs = socket.socketpair()
        theirs.sendall(opening)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, ours)
        reader, writer = await asyncio.open_connection(sock=theirs)
        with closing(writer):
            return await asyncio.wait_for(reader.read(), 60)

    assert asyncio.run(received()).rpartition(b"\n")[2] == b"late" * answered


HELLO = {"messages": user("secret words")}
SECRET_TOOL = {"type": "function", "function": {"name": "secret words"}}


@pytest.mark.parametrize(
    ("asked", "headers", "body", "line"),
    [
        ("GET /props?secret", {"x-api-key": "secret"}, None, "GET /props (401, invalid_api_key): The API key is"),
        ("GET /props", {"origin": "http://secret"}, None, "GET /props (403): This Origin is not allowed"),
        ("GET /secret", {}, None, "GET to an unknown route (404): There is no such route"),
        ("GET /v1/models/secret", {}, None, "GET /v1/models/{name} (404, model_not_found, model): No such model"),
        ("SECRET /props", {}, None, "a request /props (405): This route takes GET"),
        (f"POST {CHAT}", {"content-encoding": "secret"}, HELLO, "(415): The Content-Encoding … is not supported"),
        (f"POST {CHAT}", {}, HELLO | {"logit_bias": {"secret": 1}}, "logit_bias.*): The field is not valid (int_"),
        (f"POST {CHAT}", {}, HELLO | {"tools": [SECRET_TOOL]}, "(400, tools.*.function.name): The field is not"),
        (f"POST {CHAT}", {}, HELLO | {"mirostat": "secret"}, "(400, unsupported_parameter, mirostat): … is not sup"),
        (f"POST {CHAT}", {}, HELLO | {"drafters": ["secret"]}, f"POST {CHAT} (400): No drafter named … is loaded"),
        ("POST /detokenize", {}, {"tokens": [-1]}, "POST /detokenize (400): The prompt's token ids must be from"),
        ("POST /v1/completions", {}, {"prompt": "secret " * 9000, "stream": True}, "The prompt is too long"),
    ],
)
def test_a_refusal_logs_its_route_and_cause_and_nothing_of_the_request(server, asked, headers, body, line):
    before = server.log
    server.http.request(*asked.split(), headers=headers, json=body)
    [logged] = server.log.removeprefix(before).splitlines()
    assert logged.startswith("Refused ") and line in logged and "secret" not in logged.lower()


def test_an_error_in_an_open_stream_is_logged_with_its_route(synthetic_model):
    with running_server(synthetic_model, "-c", 8192, scripted=True) as own:
        with own.send(CHAT, messages=user(SLOWLY), ignore_eos=True, stream=True) as running:
            read_until(running, "reasoning_content")
            own.process.terminate()
            read_until(running, "shutting_down")
        wait_until(lambda: own.process.poll() is not None)
        assert f"Failed POST {CHAT} (503, shutting_down): The server is shutting down" in own.log


def test_repeated_lines_are_counted_and_hide_no_other(monkeypatch):
    repeats, now = refusals.Repeats(), 1000.0
    monkeypatch.setattr(refusals, "monotonic", lambda: now)

    def passed(line, times):
        records = [logging.makeLogRecord({"msg": line}) for _ in range(times)]
        return [record.getMessage() for record in records if repeats.filter(record)]

    assert passed("a", 2000) == ["a"] * 4 + [f"a ({count} times within a minute)" for count in (5, 10, 100, 1000)]
    assert passed("b", 1) == ["b"]
    now += 60
    assert passed("a", 1) == ["a"]
