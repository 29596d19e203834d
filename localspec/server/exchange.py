"""Carries one reply from the scheduler to its client, whatever the API."""

import asyncio
import time
from collections.abc import Iterable

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from localspec.engine.events import Finished, ModelInfo, Progress, Round, Started
from localspec.server.body import JsonAnswer
from localspec.server.errors import ApiError, api_error
from localspec.server.protocols.common import Writer
from localspec.server.refusals import log_refusal, refuse
from localspec.server.scheduler import Job, News, Scheduler

KEEP_ALIVE_SECONDS = 5.0
# How long a stream may stay unopened while its model is not loaded. Harnesses hang up after 300 s of silence.
PATIENCE_SECONDS = 120.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """A stream opens only once its request is known to be good, as harnesses need an overflow to be an HTTP 400."""

    def __init__(self, scheduler: Scheduler, job: Job, writer: Writer, *, stream: bool) -> None:
        super().__init__()
        self._scheduler, self._job, self._writer, self._stream = scheduler, job, writer, stream
        self._opened = self._over = False
        writer.model = scheduler.models.name_of(job.model)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scheduler.submit(self._job)
        relay = asyncio.create_task(self._relay(scope, receive, send))
        tasks = [relay, asyncio.create_task(_hang_up(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
        finally:
            self._scheduler.cancel(self._job)
            for task in tasks:
                task.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await (self._send_stream(scope, send) if self._stream else self._gather())
        except ApiError as error:
            answer = refuse(scope, error)
        if answer:
            await answer(scope, receive, send)

    async def _gather(self) -> Response:
        rounds = []
        while True:
            for news in await self._job.hear():
                if isinstance(news, ApiError):
                    raise news
                if isinstance(news, ModelInfo):
                    self._writer.model = news.name
                elif isinstance(news, Round):
                    rounds.append(news)
                elif isinstance(news, Finished):
                    return JsonAnswer(self._writer.whole(rounds, news))

    async def _send_stream(self, scope: Scope, send: Send) -> None:
        began = wrote = time.monotonic()
        headers_sent = False
        while not self._over:
            frames: list[str] = []
            for news in await self._job.hear(wrote + KEEP_ALIVE_SECONDS - time.monotonic()):
                if isinstance(news, ApiError) and not self._over:
                    if not headers_sent and not frames:
                        raise news
                    log_refusal(scope, news)
                frames += self._frames(news)
            if not frames and time.monotonic() >= wrote + KEEP_ALIVE_SECONDS:
                wrote = time.monotonic()
                if self._opened:
                    frames = [self._writer.keep_alive()]
                elif await self._passes_check() or wrote >= began + PATIENCE_SECONDS:
                    frames = list(self._open(None))
            if frames:
                if not headers_sent:
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                body = "".join(frames).encode()
                await send({"type": "http.response.body", "body": body, "more_body": not self._over})
                headers_sent, wrote = True, time.monotonic()

    async def _passes_check(self) -> bool:
        assert self._job.request
        try:
            return await self._scheduler.ask_if_loaded(self._job.model, self._job.request) is not None
        except Exception as error:
            raise api_error(error) from None

    def _open(self, started: Started | None) -> Iterable[str]:
        opened, self._opened = self._opened, True
        return () if opened else self._writer.opening(started)

    def _frames(self, news: News) -> Iterable[str]:
        if self._over:
            return ()
        self._over = isinstance(news, Finished | ApiError)
        match news:
            case ModelInfo():
                self._writer.model = news.name
            case Started():
                return [*self._open(news), *self._writer.prefill(news)]
            case Progress():
                return self._writer.prefill(news)
            case Round():
                return self._writer.round(news)
            case Finished():
                return self._writer.closing(news)
            case ApiError():
                return self._writer.failure(news)
        return ()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
