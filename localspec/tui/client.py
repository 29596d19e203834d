"""Where replies come from: an engine of the chat's own, or a server."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, Protocol

from localspec.engine.events import ModelSummary, Progress, Round, Started, Swapped
from localspec.engine.requests import Chat, EngineOptions, Image, Render, Request, Tokenize
from localspec.engine.worker.client import EngineWorker
from localspec.engine.worker.messages import Queued
from localspec.errors import LocalspecError
from localspec.hub.resolve import portable_name
from localspec.hub.sources import looks_like_path

Update = Queued | Started | Progress | Swapped | Round
Receive = Callable[[Update], None]
FinishReason = Literal["stop", "length", "cancelled"]


class Client(Protocol):
    model: str  # the name that loads it; empty until a server has said what it serves

    @property
    def stall(self) -> str | None:
        """A sentence, while the engine seems to hang."""

    async def load(self, report: Callable[[Progress], None]) -> ModelSummary: ...

    async def generate(self, request: Request, receive: Receive, stop: asyncio.Event) -> FinishReason: ...

    async def count_tokens(self, text: str) -> int: ...

    async def count_prompt(self, chat: Chat) -> int: ...

    def close(self) -> None: ...


async def count_image(client: Client, image: Image) -> int:
    """What it adds to a prompt. It raises an ImageError if the model cannot see it."""
    seeing, bare = (Chat([{"role": "user", "content": content}]) for content in ([image, "?"], "?"))
    return await client.count_prompt(seeing) - await client.count_prompt(bare)


class LocalClient:
    def __init__(self, options: EngineOptions) -> None:
        self.model, self.options = options.model, options
        with suppress(LocalspecError):  # loading reports it
            self.model = portable_name(options.model) if looks_like_path(options.model) else options.model
        self.worker = EngineWorker(options)

    @property
    def stall(self) -> str | None:
        return self.worker.stall if self.worker.pid else None

    async def load(self, report: Callable[[Progress], None]) -> ModelSummary:
        self.worker.progress = report
        return await self.worker.load()

    async def generate(self, request: Request, receive: Receive, stop: asyncio.Event) -> FinishReason:
        return (await self.worker.generate(request, receive, stop)).finish_reason

    async def count_tokens(self, text: str) -> int:
        return len((await self.worker.ask(Tokenize(text, parse_special=False))).ids)

    async def count_prompt(self, chat: Chat) -> int:
        return len((await self.worker.ask(Render(chat))).ids)

    def close(self) -> None:
        self.worker.close()
