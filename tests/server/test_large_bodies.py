"""Bodies above the limit on text: what they may hold, and the memory that they take."""

import asyncio
import gzip
import json
import tracemalloc
import zlib

import pytest
from fastapi import Request
from server.running import CHAT, user, wait_until
from support.vision_models import data_url, picture

from localspec.bench.server.soak import _resident_mib
from localspec.engine.requests import Chat, Image, Render
from localspec.engine.requests import Request as EngineRequest
from localspec.engine.worker.images import SentImages, with_files
from localspec.engine.worker.messages import Forget, Keep
from localspec.engine.worker.watchdog import HANG_SECONDS, IMAGE_SECONDS, TICK_SECONDS, Watchdog
from localspec.server import body as reading
from localspec.server import large_bodies
from localspec.server.body import parse_json, read_body_and
from localspec.server.errors import ApiError
from localspec.server.protocols.chat import ChatCompletion
from localspec.server.protocols.completions import Completion
from localspec.server.protocols.messages import Messages
from localspec.server.protocols.responses import Responses
from localspec.server.settings import MAX_BODY_BYTES, MAX_HELD_BYTES, MAX_TEXT_BYTES

FILE = bytes(range(256)) * 4096  # a MiB
IMAGES = [{"type": "image_url", "image_url": {"url": data_url(FILE)}}] * 15  # 20 MiB
LONG = "a" * (MAX_TEXT_BYTES + 1)


def read(data, api=ChatCompletion, *, headers=(), stalls=False):
    chunks = iter([*(memoryview(data)[start : start + 65536] for start in range(0, len(data), 65536))])

    async def receive():
        if not (chunk := bytes(next(chunks, b""))) and stalls:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    request = Request({"type": "http", "headers": [*headers]}, receive)
    return asyncio.run(read_body_and(request, api, api.translate))


def encoded(**body):
    return json.dumps(body, ensure_ascii=False).encode()


def refusal(*arguments, **options):
    with pytest.raises(ApiError) as caught:
        read(*arguments, **options)
    return caught.value.status


@pytest.fixture
def peak():
    def measure(work):
        tracemalloc.start()
        return work(), tracemalloc.get_traced_memory()[1]

    yield measure
    tracemalloc.stop()


@pytest.mark.parametrize(("old", "new"), [(b"/", b"\\/"), (b"+", b"\\u002B"), (b'": ', b'"  : '), (b"cut", b"\\ud83d")])
def test_a_large_body_reads_as_it_would_whole(old, new):
    odd = [{"data": each * 2000} for each in ("a", "é", "😀", '"', "\\", '"url": "', "NaN")]
    data = encoded(messages=user([*IMAGES, {"type": "text", "text": "cut"}]), odd=odd).replace(old, new)
    rest, files = large_bodies.lift_files(data)
    assert len(rest) < 100_000 and parse_json(rest, None, files) == parse_json(data)


def test_a_clients_own_nan_takes_no_files_place():
    assert refusal(encoded(seed=float("nan"), messages=user(IMAGES))) == 400


def test_an_emoji_does_not_widen_the_images_and_only_their_bytes_are_kept(peak):
    data = encoded(messages=user([*IMAGES, {"type": "text", "text": "😀"}]))
    (request, _writer), most = peak(lambda: read(data))
    assert most < 2.5 * len(data) and tracemalloc.get_traced_memory()[0] < 0.8 * len(data)
    assert [part.data for part in request.prompt.messages[0]["content"][:-1]] == [FILE] * 15


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (ChatCompletion, lambda: {"messages": user(LONG)}),
        (ChatCompletion, lambda: {"messages": user("a"), "chat_template_kwargs": {"data": LONG}}),
        (
            ChatCompletion,
            lambda: {"messages": user([{"type": "file", "file_data": data_url(LONG.encode(), "text/x")}])},
        ),
        (Messages, lambda: {"messages": user([{"type": "document", "source": {"type": "text", "data": LONG}}])}),
        (Messages, lambda: {"messages": user([{"type": "tool_use", "input": {"url": LONG}}])}),
        (Responses, lambda: {"input": "a", "tools": [{"type": "function", "name": "a", "data": LONG}]}),  # is echoed
        (Completion, lambda: {"prompt": "a", "data": LONG}),
    ],
)
def test_what_is_no_image_stays_limited(api, body):
    assert refusal(encoded(**body()), api) == 413


def test_too_much_text_is_refused_before_it_is_parsed(peak):
    data = encoded(messages=user("😀" + LONG * 2))
    status, most = peak(lambda: refusal(data))
    assert status == 413 and most < 1.3 * len(data)


@pytest.mark.parametrize(("coding", "compress"), [(b"gzip", gzip.compress), (b"deflate", zlib.compress)])
def test_compression_does_not_move_the_limit(peak, coding, compress):
    headers, too_large = [(b"content-encoding", coding)], compress(bytes(MAX_BODY_BYTES + 1), 1)
    assert read(compress(encoded(messages=user(IMAGES)), 1), headers=headers)[0].prompt.messages[0]["content"][14]
    status, most = peak(lambda: refusal(too_large, headers=headers))
    assert status == 413 and most < 8 << 20


def test_large_requests_share_a_budget_for_as_long_as_their_images_live(monkeypatch):
    monkeypatch.setattr(large_bodies, "MAX_HELD_BYTES", 50 << 20)
    monkeypatch.setattr(reading, "SILENCE_SECONDS", 0.2)
    data = encoded(messages=user(IMAGES))
    held = [read(data)[0].prompt, read(data)[0].prompt]
    assert refusal(data) == refusal(b"", headers=[(b"content-length", b"%d" % len(data))]) == 429
    assert refusal(gzip.compress(data, 1), headers=[(b"content-encoding", b"gzip")]) == 429
    assert read(encoded(messages=user(IMAGES[:5])))
    held.pop()
    assert (refusal(data[:-1]), refusal(data[:-1], stalls=True)) == (400, 408) and read(data)


def test_requests_that_are_over_leave_the_budget_however_they_ended(seeing_server):
    size = MAX_HELD_BYTES // 5
    part = {"type": "image_url", "image_url": data_url(picture() + bytes(size * 3 // 4))}
    data = encoded(messages=user([part]), max_tokens=1, n=2)[:-1]
    ends = [
        (CHAT, b"}", 200),
        (CHAT, b', "drafters": ["x"]}', 400),
        ("/apply-template", b', "reasoning_effort": "x"}', 400),
    ]
    for path, end, status in [*ends, *ends]:
        assert seeing_server.http.post(path, content=data + end).status_code == status
    for pid in (seeing_server.process.pid, seeing_server.worker_pid()):
        wait_until(lambda pid=pid: _resident_mib(pid) < 3 * size >> 20, 20)


def test_an_image_crosses_the_channel_once_while_any_call_has_it():
    class Channel(list):
        send = send_bytes = list.append

    chat, images = Chat(user(["a", Image(FILE, name="b")])), SentImages(channel := Channel())
    bodies = [EngineRequest(chat), Render(chat)]
    sent = [images.send(*each) for each in enumerate(bodies)]
    images.release(0)
    [(key, keep), data] = channel
    assert isinstance(keep, Keep) and data is FILE and len(sent[0].prompt.messages[0]["content"][1].data) < 99
    assert [with_files(each, {key: data}) for each in sent] == bodies
    images.release(1)
    assert [(each, type(kind)) for each, kind in channel[2:]] == [(key, Forget)]


def test_a_request_has_longer_to_prepare_for_each_image():
    watchdog, seconds = Watchdog(), 0
    while not watchdog.hang:
        watchdog.tick(1, images=50)
        watchdog.note_progress()
        seconds += TICK_SECONDS
    assert seconds == HANG_SECONDS + 50 * IMAGE_SECONDS + TICK_SECONDS
