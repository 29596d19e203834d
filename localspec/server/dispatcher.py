"""Hands requests to the worker, in the order in which they came. Only those that need a load wait here."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

from localspec.engine.embedding.messages import Vectors
from localspec.engine.events import Finished, ModelInfo, TokenizedText
from localspec.engine.requests import Query, Request, Tokenize
from localspec.engine.worker.client import Dropped, WorkerHangError
from localspec.engine.worker.messages import Output, Queued
from localspec.errors import USER_ERRORS
from localspec.server.errors import ApiError, api_error, model_in_use, queue_full, shutting_down
from localspec.server.metrics import Metrics
from localspec.server.models import Models
from localspec.server.settings import MAX_WAITING
from localspec.server.tickets import Job, Ticket

log = logging.getLogger(__name__)

_LOAD_ONLY = Tokenize("")  # its sender reports a failure


class Dispatcher:
    def __init__(self, models: Models, metrics: Metrics, idle_unload: float | None) -> None:
        self.models, self._metrics, self._idle_unload = models, metrics, idle_unload
        self._tickets: list[Ticket] = []  # all that are not over, the oldest first
        self._changed = asyncio.Event()
        self._last_used = time.monotonic()
        self._last_failure: Exception | None = None
        self._closed = False
        self._unloads: list[asyncio.Future[None]] = []  # that clients wait for
        models.on_hang = self._note_hang
        metrics.loaded.set_function(lambda: models.ready_worker(None) is not None)
        metrics.slots.set_function(lambda: models.slots)

    def replies(self) -> Iterator[Job]:
        """All that are under way or wait."""
        return (job for ticket in self._tickets if ticket.generates for job in ticket.jobs)

    def submit(self, model: str | None, bodies: Sequence[Request] | Sequence[Query]) -> Ticket:
        """`bodies` are a request's choices, or one query."""
        if self._closed:
            raise shutting_down()
        ticket = Ticket(model, bodies, self._route)
        waits = ticket.generates or not self.models.ready_worker(model)
        if waits and self._in_line() + len(bodies) > self.models.slots + MAX_WAITING:
            self._metrics.requests.labels("queue_full").inc(len(bodies))
            raise queue_full()
        ticket.served_by = self.models.name_of(model)
        self._tickets.append(ticket)
        self._dispatch()
        self._count_states()
        self._changed.set()
        return ticket

    def cancel(self, ticket: Ticket, outcome: str = "cancelled") -> None:
        """Harmless once the ticket is over. A running reply is over when its Finished has come."""
        for job in list(ticket.jobs):
            if job.call.state != "running":
                self._end(job, outcome)
            if self.models.worker:
                self.models.worker.abort(job.call)

    async def ask(self, model: str | None, query: Query) -> TokenizedText:
        ticket = self.submit(model, [query])
        try:
            return (await ticket.results(TokenizedText))[0]
        finally:
            self.cancel(ticket)

    async def load_default(self) -> None:
        await self.ask(None, _LOAD_ONLY)

    async def unload(self, *, force: bool) -> None:
        """The next request loads the model again. Without `force`, it is refused while any is under way."""
        if self._tickets and not force:
            raise model_in_use()
        self._unloads.append(unloaded := asyncio.get_running_loop().create_future())
        for ticket in list(self._tickets):
            self.cancel(ticket)
            ticket.send(ApiError(400, "The model was unloaded on request, which ended this reply.", code="unloaded"))
        self._changed.set()
        await asyncio.shield(unloaded)

    async def run(self) -> NoReturn:
        """Loads and unloads. A model is switched when the oldest ticket needs another, and no reply is under way."""
        while True:
            self._changed.clear()
            if self._unloads and not any(ticket.in_worker for ticket in self._tickets):
                await self.models.unload()
                log.info("Unloaded the model on request")
                while self._unloads:
                    self._unloads.pop().set_result(None)
            self._dispatch()
            oldest = self._tickets[0] if self._tickets else None
            busy = any(ticket.in_worker for ticket in self._tickets if ticket.generates or ticket is oldest)
            ended_by_watchdog = self.models.stall and not self.models.pid
            if not (busy or self._unloads) and (oldest or ended_by_watchdog):
                await self._load_for(oldest)
                continue
            idle_unload = self._idle_unload if self.models.pid and not oldest else None
            try:
                async with asyncio.timeout(self._last_used + idle_unload - time.monotonic() if idle_unload else None):
                    await self._changed.wait()
            except TimeoutError:
                if not self._changed.is_set():
                    await self.models.unload()
                    log.info("Unloaded the model after %g s without a request", idle_unload)

    def close(self) -> None:
        """Fails every request."""
        self._closed = True
        while self._tickets:
            ticket = self._tickets.pop()
            ticket.jobs.clear()
            ticket.send(shutting_down())

    def _in_line(self) -> int:
        """A query that the worker has is not in line, as it waits for no reply."""
        return sum(len(ticket.jobs) for ticket in self._tickets if ticket.generates or not ticket.in_worker)

    def _count_states(self) -> None:
        self._metrics.set_states(job.state for job in self.replies())

    def _dispatch(self) -> None:
        """Sends what the loaded model can serve. A ticket that waits for another model holds back later requests."""
        blocked = False
        for ticket in () if self._unloads else self._tickets:
            if job := ticket.next_job:
                worker = self.models.ready_worker(ticket.model)
                if worker and (ticket.has_turn or not (blocked and ticket.generates)):
                    if ticket.generates:  # all its choices come from this model, even after a crash
                        ticket.model, ticket.has_turn = self.models.key, True
                    ticket.served_by = self.models.name_of(None)
                    worker.submit(job.call)
                else:
                    blocked = True

    async def _load_for(self, ticket: Ticket | None) -> None:
        """A failure costs that ticket alone, and the next tries again."""
        only_loads = bool(ticket and ticket.jobs[0].call.body is _LOAD_ONLY)
        try:
            await self.models.load(ticket.model if ticket else None)
        except Exception as error:
            if not (only_loads and isinstance(error, USER_ERRORS)):
                _log_failure(error)
            if ticket:
                self.cancel(ticket, "failed")
                ticket.send(ApiError(api_error(error).status, str(error), code="model_not_loaded"))
        else:  # all that wait for it go together, or clients of two models would cause a load for each request
            for waiting in self._tickets:
                waiting.has_turn |= waiting.model == self.models.key
        self._last_used = time.monotonic()

    def _route(self, job: Job, output: Output | Dropped) -> None:
        ticket = job.ticket
        if job not in ticket.jobs:
            return
        assert not isinstance(output, ModelInfo | Vectors)
        if isinstance(output, Dropped):
            self._changed.set()
        elif isinstance(output, Exception):
            self._fail(job, output)
        elif isinstance(output, Finished):
            self._metrics.add_drafts(reply := job.reply(output))
            _log_reply(ticket.served_by, output)
            self._end(job, output.finish_reason)
            ticket.send(reply, job.index)
        elif isinstance(output, TokenizedText):
            self._end(job, None)
            ticket.send(output)
        else:
            state = job.state
            self._metrics.follow(job, output)
            if job.state != state:
                self._count_states()
            if isinstance(output, Queued):
                ticket.checked = True
                self._dispatch()
            ticket.send(output, job.index)

    def _fail(self, job: Job, error: Exception) -> None:
        """One choice's error ends the others."""
        failure = api_error(error)
        # Why a request was refused may quote it, so that stays out of the log. A crash fails several with one error.
        if failure.status != 400 and error is not self._last_failure:
            _log_failure(error)
            self._last_failure = error
        outcome = "refused" if failure.status == 400 else "failed"
        self._end(job, outcome)
        self.cancel(job.ticket, outcome)
        job.ticket.send(failure)

    def _end(self, job: Job, outcome: str | None) -> None:
        ticket = job.ticket
        if outcome and (ticket.generates or job.call.state == "unsent"):
            self._metrics.requests.labels(outcome).inc()
        ticket.jobs.remove(job)
        job.call.receive = lambda _: None  # it made a cycle, which would keep the request's images
        if not ticket.jobs:
            self._tickets.remove(ticket)
        self._count_states()
        self._last_used = time.monotonic()
        self._changed.set()

    def _note_hang(self, error: Exception) -> None:
        log.error("%s", error)
        self._changed.set()


def _log_failure(error: Exception) -> None:
    if not isinstance(error, USER_ERRORS):
        log.error("A fault in the server", exc_info=error)
    elif not isinstance(error, WorkerHangError):  # _note_hang logs that
        log.error("%s", error)


def _log_reply(model: str, reply: Finished) -> None:
    timings = reply.timings
    log.info(
        "%s: %d prompt tokens (%d cached), %d generated at %.1f tok/s, %d of %d drafts kept, %s",
        model,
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
