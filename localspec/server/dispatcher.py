"""Hands requests to the worker, in the order in which they came. Only those that need a load wait here."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeVar

from localspec.engine.events import Event, Finished, ModelInfo, Round, TokenizedText
from localspec.engine.requests import Query, Request, Tokenize
from localspec.engine.worker.client import Call, Dropped, WorkerHangError
from localspec.engine.worker.messages import Output, Queued
from localspec.errors import USER_ERRORS
from localspec.server.errors import ApiError, api_error
from localspec.server.metrics import Metrics
from localspec.server.models import Models
from localspec.server.settings import MAX_WAITING

log = logging.getLogger(__name__)

Update = Queued | Event | ModelInfo | TokenizedText | ApiError
Result = TypeVar("Result", Finished, TokenizedText)

_LOAD_ONLY = Tokenize("")  # its sender reports a failure


class Ticket:
    """One client's request or query. A slow client never holds up the engine: what waits here is one reply at most."""

    def __init__(self, model: str | None, body: Request | Query, route: Callable[["Ticket", Output | Dropped], None]):
        self.model, self.generates = model, isinstance(body, Request)
        self.call = Call(body, partial(route, self))
        self.served_by = ""  # the name of the model that has it, or else of the one that it asks for
        self.rounds: list[Round] = []
        self._updates: list[Update] = []
        self._arrived = asyncio.Event()

    def send(self, update: Update) -> None:
        self._updates.append(update)
        self._arrived.set()

    async def receive(self, seconds: float | None = None) -> list[Update]:
        """All that has come, which is nothing if the time ran out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._arrived.wait()
        self._arrived.clear()
        updates, self._updates = self._updates, []
        return updates

    async def result(self, kind: type[Result]) -> Result:
        while True:
            for update in await self.receive():
                if isinstance(update, ApiError):
                    raise update
                if isinstance(update, kind):
                    return update


class Dispatcher:
    def __init__(self, models: Models, metrics: Metrics, idle_unload: float | None) -> None:
        self.models, self._metrics, self._idle_unload = models, metrics, idle_unload
        self._tickets: list[Ticket] = []  # all that are not over, the oldest first
        self._changed = asyncio.Event()
        self._last_used = time.monotonic()
        self._closed = False
        models.on_hang = self._note_hang
        metrics.waiting.set_function(self._waiting)
        metrics.running.set_function(lambda: self._in_line() > 0)
        metrics.loaded.set_function(lambda: models.ready_worker(None) is not None)

    def submit(self, model: str | None, body: Request | Query) -> Ticket:
        if self._closed:
            raise _shutting_down()
        ticket = Ticket(model, body, self._route)
        if (ticket.generates or not self.models.ready_worker(model)) and self._waiting() >= MAX_WAITING:
            self._metrics.requests.labels("queue_full").inc()
            raise ApiError(429, f"{MAX_WAITING} requests are already waiting. Try again later.", code="queue_full")
        ticket.served_by = self.models.name_of(model)
        self._tickets.append(ticket)
        self._dispatch()
        self._changed.set()
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Harmless once the ticket is over. A running reply is over when its Finished has come."""
        if ticket.call.state != "running":
            self._end(ticket, "cancelled")
        if self.models.worker:
            self.models.worker.abort(ticket.call)

    async def ask(self, model: str | None, query: Query) -> TokenizedText:
        ticket = self.submit(model, query)
        try:
            return await ticket.result(TokenizedText)
        finally:
            self.cancel(ticket)

    async def load_default(self) -> None:
        await self.ask(None, _LOAD_ONLY)

    async def run(self) -> NoReturn:
        """Loads and unloads. A model is switched when the oldest ticket needs another, so no reply is cut off."""
        while True:
            self._changed.clear()
            self._dispatch()
            oldest = self._tickets[0] if self._tickets else None
            ended_by_watchdog = self.models.stall and not self.models.pid
            if oldest.call.state == "unsent" if oldest else ended_by_watchdog:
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
            self._tickets.pop().send(_shutting_down())

    def _in_line(self) -> int:
        """A query that the worker has is not in line, as it waits for no reply."""
        return sum(ticket.generates or ticket.call.state == "unsent" for ticket in self._tickets)

    def _waiting(self) -> int:
        return max(self._in_line() - 1, 0)

    def _dispatch(self) -> None:
        """Sends what the loaded model can serve. Only a query may overtake a ticket that waits for another model."""
        blocked = False
        for ticket in self._tickets:
            if ticket.call.state == "unsent":
                worker = self.models.ready_worker(ticket.model)
                if worker and not (blocked and ticket.generates):
                    ticket.served_by = self.models.name_of(None)
                    worker.submit(ticket.call)
                else:
                    blocked = True

    async def _load_for(self, ticket: Ticket | None) -> None:
        """A failure costs that ticket alone, and the next tries again."""
        try:
            await self.models.load(ticket.model if ticket else None)
        except Exception as error:
            if not (ticket and ticket.call.body is _LOAD_ONLY and isinstance(error, USER_ERRORS)):
                _log_failure(error)
            if ticket:
                self._end(ticket, "failed")
                ticket.send(ApiError(api_error(error).status, str(error), code="model_not_loaded"))
        self._last_used = time.monotonic()

    def _route(self, ticket: Ticket, output: Output | Dropped) -> None:
        if ticket not in self._tickets:
            return
        if isinstance(output, Dropped):
            self._changed.set()
        elif isinstance(output, Exception):
            failure = api_error(output)
            if failure.status != 400:  # why a request was refused may quote it, so that stays out of the log
                _log_failure(output)
            self._end(ticket, "refused" if failure.status == 400 else "failed")
            ticket.send(failure)
        else:
            if isinstance(output, Round):
                ticket.rounds.append(output)
            elif isinstance(output, Finished):
                self._metrics.add_reply(ticket.rounds, output.timings)
                _log_reply(ticket.served_by, output)
                self._end(ticket, output.finish_reason)
            elif isinstance(output, TokenizedText):
                self._end(ticket, None)
            ticket.send(output)

    def _end(self, ticket: Ticket, outcome: str | None) -> None:
        if ticket in self._tickets:
            if outcome and (ticket.generates or ticket.call.state == "unsent"):
                self._metrics.requests.labels(outcome).inc()
            self._tickets.remove(ticket)
            self._last_used = time.monotonic()
            self._changed.set()

    def _note_hang(self, error: Exception) -> None:
        log.error("%s", error)
        self._changed.set()


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again once it is back.", code="shutting_down")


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
