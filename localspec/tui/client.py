"""Where replies come from: an engine of the chat's own, or a server."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, Protocol, TypeVar

from localspec.engine.events import Finished, ModelSummary, Progress, Round, Started
from localspec.engine.requests import EngineOptions, Request
from localspec.engine.worker.client import EngineWorker

Receive = Callable[[Started | Progress | Round], None]
FinishReason = Literal["stop", "length", "cancelled"]

T = TypeVar("T")


class Client(Protocol):
    model: str  # the name that loads it; empty until a server has said what it serves

    @property
    def stall(self) -> str | None:
        """A sentence, while the engine seems to hang."""

    async def load(self, report: Callable[[Progress], None]) -> ModelSummary: ...

    async def generate(self, request: Request, receive: Receive, stop: asyncio.Event) -> FinishReason: ...

    def close(self) -> None: ...


class LocalClient:
    def __init__(self, options: EngineOptions) -> None:
        self.model = options.model
        self.options = options
        self.worker = EngineWorker(options, lambda progress: self._report(progress))
        self._report: Callable[[Progress], None] = lambda _: None
        self._thread = ThreadPoolExecutor(max_workers=1)  # so calls reach the engine one by one, in order

    @property
    def stall(self) -> str | None:
        return self.worker.stall if self.worker.pid else None

    async def load(self, report: Callable[[Progress], None]) -> ModelSummary:
        self._report = report
        return await self._call(self.worker.load)

    async def generate(self, request: Request, receive: Receive, stop: asyncio.Event) -> FinishReason:
        def relay() -> FinishReason:
            for event in self.worker.generate(request, stop.is_set):
                if isinstance(event, Finished):
                    return event.finish_reason
                receive(event)
            return "cancelled"

        return await self._call(relay)

    def close(self) -> None:
        self.worker.close()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _call(self, call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(call))
