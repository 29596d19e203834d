"""Serves requests one at a time, in the order in which they came, on a thread of its own."""

import asyncio
import logging
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from localspec.engine.events import Event, Finished, ModelInfo, Round, TokenizedText
from localspec.engine.requests import Query, Request
from localspec.engine.worker.client import EngineWorker, WorkerCrashError, WorkerHangError
from localspec.errors import USER_ERRORS
from localspec.server.errors import ApiError, api_error
from localspec.server.metrics import Metrics
from localspec.server.models import Models
from localspec.server.settings import MAX_WAITING

log = logging.getLogger(__name__)

# A job hears which model serves it, and then its events or its answer. An error may end that at any point.
News = ModelInfo | Event | TokenizedText | ApiError


class Job:
    """Made and read on the event loop. With neither a request nor a query, it only loads its model."""

    def __init__(self, model: str | None, *, request: Request | None = None, query: Query | None = None) -> None:
        self.model, self.request, self.query = model, request, query
        self.cancelled = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._news: deque[News] = deque()
        self._arrived = asyncio.Event()
        self._waking = False

    def tell(self, news: News) -> None:
        """From any thread. A slow client never holds up the engine: what waits here is one reply at most."""
        self._news.append(news)
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._arrived.set)

    async def hear(self, seconds: float | None = None) -> list[News]:
        """All that has come, which is nothing if the time ran out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._arrived.wait()
        self._arrived.clear()
        self._waking = False
        return [self._news.popleft() for _ in range(len(self._news))]


class Scheduler:
    def __init__(self, models: Models, metrics: Metrics, idle_unload: float | None) -> None:
        self.models, self._metrics, self._idle_unload = models, metrics, idle_unload
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self._changed = threading.Condition()
        self._last_used = time.monotonic()
        self._closed = False
        # Not the loop's own executor, which queries to a stalled worker would fill. They go one at a time anyway.
        self._asker = ThreadPoolExecutor(max_workers=1)
        models.on_hang = self._note_hang
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: self._running is not None)
        metrics.loaded.set_function(lambda: models.ready_worker(None) is not None)
        threading.Thread(target=self._serve, name="scheduler", daemon=True).start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise _shutting_down()
            if len(self._waiting) >= MAX_WAITING:
                self._metrics.requests.labels("queue_full").inc()
                raise ApiError(429, f"{MAX_WAITING} requests are already waiting. Try again later.", code="queue_full")
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """Harmless once the job is over."""
        job.cancelled.set()
        with self._changed:
            if job in self._waiting:
                self._waiting.remove(job)
                self._metrics.requests.labels("cancelled").inc()

    async def ask_if_loaded(self, model: str | None, query: Query) -> TokenizedText | None:
        """Past the queue. None if the model would have to be loaded first."""
        if worker := self.models.ready_worker(model):
            self._last_used = time.monotonic()
            with suppress(WorkerCrashError):  # it may have been unloaded meanwhile
                return await asyncio.wrap_future(self._asker.submit(worker.ask, query))
        return None

    async def ask(self, model: str | None, query: Query) -> TokenizedText:
        return await self.ask_if_loaded(model, query) or await self._answer(Job(model, query=query))

    async def load_default(self) -> None:
        await self._answer(Job(None))

    def close(self) -> None:
        """Fails every request, and ends the worker."""
        with self._changed:
            self._closed = True
            jobs = [*filter(None, [self._running]), *self._waiting]
            self._waiting.clear()
            self._changed.notify()
        for job in jobs:
            job.tell(_shutting_down())
            job.cancelled.set()
        self.models.close()

    async def _answer(self, job: Job) -> TokenizedText:
        self.submit(job)
        try:
            while True:
                for news in await job.hear():
                    if isinstance(news, ApiError):
                        raise news
                    if isinstance(news, TokenizedText):
                        return news
        finally:
            self.cancel(job)

    def _serve(self) -> None:
        while not self._closed:
            if job := self._next_job():
                self._run(job)
                self._running, self._last_used = None, time.monotonic()
            elif self.models.hung and not self._closed:
                self._reload()
            elif self.models.pid and not self._closed:
                self.models.unload()
                log.info("Unloaded the model after %g s without a request", self._idle_unload)

    def _note_hang(self, error: Exception) -> None:
        log.error("%s", error)
        with self._changed:
            self._changed.notify()

    def _reload(self) -> None:
        try:
            self.models.load(None)
        except Exception as error:  # the next request tries again
            self._log_failure(error)
        self._last_used = time.monotonic()

    def _log_failure(self, error: Exception) -> None:
        if not isinstance(error, USER_ERRORS):
            log.error("A fault in the server", exc_info=error)
        elif not (self._closed or isinstance(error, WorkerHangError)):  # _note_hang tells of that
            log.error("%s", error)

    def _next_job(self) -> Job | None:
        """None when it is time to replace a hung worker, to unload, or to stop."""
        with self._changed:
            while not (self._waiting or self._closed or self.models.hung):
                left = None
                if self._idle_unload and self.models.pid:
                    left = min(self._last_used + self._idle_unload - time.monotonic(), threading.TIMEOUT_MAX)
                    if left <= 0:
                        break
                self._changed.wait(left)
            self._running = self._waiting.popleft() if self._waiting else None
            return self._running

    def _run(self, job: Job) -> None:
        worker = None
        try:
            worker, info = self.models.load(job.model)
            job.tell(info)
            if job.request:
                self._generate(job, job.request, worker, info)
            else:
                job.tell(worker.ask(job.query) if job.query else TokenizedText(()))
        except Exception as error:  # whatever happens to one request, the next must be served
            if self._closed:
                return
            failure = api_error(error)
            # Why a request was refused may quote it, so that stays out of the log.
            refused = worker is not None and failure.status == 400
            self._metrics.requests.labels("refused" if refused else "failed").inc()
            only_loads = not (job.request or job.query)  # its sender tells of the failure
            if not isinstance(error, USER_ERRORS) or not (refused or only_loads):
                self._log_failure(error)
            job.tell(failure if worker else ApiError(failure.status, str(error), code="model_not_loaded"))

    def _generate(self, job: Job, request: Request, worker: EngineWorker, info: ModelInfo) -> None:
        rounds = []
        for event in worker.generate(request, job.cancelled.is_set):
            if isinstance(event, Round):
                rounds.append(event)
            elif isinstance(event, Finished):
                self._metrics.add_reply(rounds, event.timings)
                self._metrics.requests.labels(event.finish_reason).inc()
                _log_reply(info, event)
            job.tell(event)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again once it is back.", code="shutting_down")


def _log_reply(info: ModelInfo, reply: Finished) -> None:
    timings = reply.timings
    log.info(
        "%s: %d prompt tokens (%d cached), %d generated at %.1f tok/s, %d of %d drafts kept, %s",
        info.name,
        len(reply.prompt_ids),
        timings.cache_n,
        timings.predicted_n,
        timings.predicted_per_second,
        timings.draft_n_accepted,
        timings.draft_n,
        reply.finish_reason,
    )
    if reply.violation:  # its first word is the keyword, and the rest may hold the reply's own keys
        log.warning(
            "The reply broke its schema (%s), so it is reported as cut off", reply.violation.partition(" at ")[0]
        )
