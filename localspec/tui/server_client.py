"""The chat's client of a running server."""

import asyncio
import json
import math
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx2

from localspec.conversations.images import data_url
from localspec.engine.events import (
    ROUND_FIGURES,
    ModelSummary,
    Part,
    Progress,
    PromptTooLongError,
    Round,
    Started,
    Swapped,
    Token,
)
from localspec.engine.requests import Chat, Image, Request
from localspec.engine.worker.messages import Queued
from localspec.errors import MALFORMED, ContextOverflowError, ImageError, LocalspecError, malformed_as
from localspec.files.suggestions import suggest
from localspec.tui.client import FinishReason, Receive, Update

Json = dict[str, Any]
_Value = TypeVar("_Value")

_SILENCE_SECONDS = 900  # an answer may wait for a load
_PROBE_SECONDS = 1.0
_SMALLER = "Every image is sent again with each message. /trim hides the older half, and /detach takes files off."


class ServerLostError(LocalspecError):
    """No answer, or one that broke off."""


@dataclass(frozen=True)
class Server:
    url: str
    key: str | None = field(default=None, repr=False)

    def client_settings(self) -> Json:
        # A proxy from the environment would not reach this machine's loopback, and would see the key.
        return {
            "base_url": self.url,
            "headers": {"authorization": f"Bearer {self.key}"} if self.key else {},
            "trust_env": False,
            "verify": self.url.startswith("https:"),  # reading the certificates takes longer than a key may wait
        }

    def is_running(self) -> bool:
        """Another program on the port does not count. A server that is loading, or wants a key, does."""
        try:
            with httpx2.Client(**self.client_settings(), timeout=_PROBE_SECONDS) as client:
                answer = client.get("/props").json()
            return _is_localspec(answer) or answer["error"]["code"] in ("invalid_api_key", "model_not_loaded")
        except httpx2.ReadTimeout:
            return True
        except (httpx2.HTTPError, httpx2.InvalidURL, *MALFORMED):
            return False


class ServerClient:
    stall = None  # the server's watchdog ends the reply with an error

    def __init__(self, server: Server, model: str = "") -> None:
        """Without a model, it takes the one that the server holds."""
        self.server, self.model = server, model
        self.warn: Callable[[str], None] = lambda _: None
        self._hides_images = False  # unknown to the user: a server says so only in its log

    async def models(self) -> list[str]:
        return await self._ask("/v1/models", lambda answer: [str(entry["id"]) for entry in answer["data"]])

    async def load(self, report: Callable[[Progress], None]) -> ModelSummary:
        info, is_wanted = await self._ask("/props", self._held)
        if not is_wanted:
            # A server answers a name that it does not know with the model that it has.
            if self.model.lower() not in map(str.lower, served := await self.models()):
                raise LocalspecError(
                    f"The server at {self.server.url} does not offer {self.model}. {suggest(self.model, served)}\n"
                    "To load it beside the server, start the chat with --local."
                )
            await self.count_tokens("")  # loads it
            info, _ = await self._ask("/props", self._held)
        self.model, self._hides_images = info.name, not info.vision
        return info

    async def generate(self, request: Request, receive: Receive, stop: asyncio.Event) -> FinishReason:
        streaming = asyncio.create_task(self._stream(request, receive))
        stopped = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([streaming, stopped], return_when=asyncio.FIRST_COMPLETED)
            return streaming.result() if streaming.done() else "cancelled"
        finally:
            streaming.cancel()  # hanging up ends the reply
            stopped.cancel()

    async def count_tokens(self, text: str) -> int:
        body = {"model": self.model, "content": text, "parse_special": False}
        return await self._ask("/tokenize", lambda answer: len(answer["tokens"]), body)

    async def count_prompt(self, chat: Chat) -> int:
        body = {"model": self.model, "messages": [*map(_message, chat.messages)]}
        return await self._ask("/v1/chat/completions/input_tokens", lambda answer: int(answer["input_tokens"]), body)

    def close(self) -> None:
        """It holds no connection between replies."""

    async def _stream(self, request: Request, receive: Receive) -> FinishReason:
        reader, body = _ChunkReader(), await asyncio.to_thread(_body, request)
        async with self._request("/v1/chat/completions", body | {"model": self.model}) as response:
            if self._hides_images and any(isinstance(each["content"], list) for each in body["messages"]):
                self._hides_images = False
                self.warn(f"The server's {self.model} sees no images, so an earlier one reaches it only as a note.")
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise self._refusal(chunk["error"])
                if chunk["model"] != self.model:
                    raise LocalspecError(f"The server now has {chunk['model']}, not {self.model}. Choose with /model.")
                for event in reader.events(chunk):
                    receive(event)
                if reason := chunk["choices"][0]["finish_reason"]:
                    return "stop" if reason == "stop" else "length"
        raise ServerLostError(f"The server at {self.server.url} hung up.")

    async def _ask(self, path: str, read: Callable[[Json], _Value], body: Json | None = None) -> _Value:
        async with self._request(path, body) as response:
            return read(json.loads(await response.aread()))

    def _held(self, properties: Json) -> tuple[ModelSummary, bool]:
        """The server's model, and whether it is the one that was asked for."""
        if not _is_localspec(properties):
            raise self._stranger()
        with malformed_as(
            f"The server at {self.server.url} runs another version of localspec. Restart it, or add --local."
        ):
            return (info := _summary(properties)), not self.model or _names(self.model, info)

    @asynccontextmanager
    async def _request(self, path: str, body: Json | None) -> AsyncIterator[httpx2.Response]:
        timeout = httpx2.Timeout(_SILENCE_SECONDS, connect=5)
        try:
            async with (
                httpx2.AsyncClient(**self.server.client_settings(), timeout=timeout) as client,
                client.stream("GET" if body is None else "POST", path, json=body) as response,
            ):
                if response.is_error:
                    raise self._refusal(json.loads(await response.aread())["error"])
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL):
            raise ServerLostError(f"The server at {self.server.url} does not answer. Is it running?") from None
        except MALFORMED:
            raise self._stranger() from None

    def _refusal(self, error: Json) -> LocalspecError:
        if "n_prompt_tokens" in error:
            return PromptTooLongError(error["n_prompt_tokens"], error["n_ctx"])
        if error["code"] == "context_length_exceeded":
            return ContextOverflowError("The conversation is too long for the server's context.")
        if error["code"] == "unsupported_content":
            return ImageError(f"The server answers: {error['reason']}")
        if error.get("type") == "request_too_large":
            return LocalspecError(f"The server answers: {error['message']}\n{_SMALLER}")
        if error["code"] == "invalid_api_key":
            return LocalspecError(f"The server at {self.server.url} needs its key. Give --api-key-file or --api-key.")
        return LocalspecError(f"The server answers: {error['message']}")

    def _stranger(self) -> LocalspecError:
        return LocalspecError(f"What answers at {self.server.url} is not a localspec server. Check --url.")


class _ChunkReader:
    def __init__(self) -> None:
        self._parts: list[Part] = []  # a round's statistics come with its last chunk
        self._started = False

    def events(self, chunk: Json) -> Iterator[Update]:
        if wait := chunk.get("wait"):
            yield Queued() if wait == "queued" else Swapped(out=wait == "swapped")
        if progress := chunk.get("prompt_progress"):
            total, cached, seconds = progress["total"], progress["cache"], progress["time_ms"] / 1000
            if not self._started:
                self._started = True
                yield Started(total, cached, seconds)
            yield Progress("prefill", "", progress["processed"] - cached, total - cached, seconds)
        choice = chunk["choices"][0]
        if text := choice["delta"].get("reasoning_content"):
            self._parts.append(Part("thinking", text))
        if text := choice["delta"].get("content"):
            self._parts.append(Part("content", text))
        if done := chunk.get("round"):
            parts, self._parts = tuple(self._parts), []
            tokens = tuple(
                Token(each["id"], bytes(each["bytes"]), math.nan, each["place"], ()) for each in done["tokens"]
            )
            yield Round(
                text="".join(part.text for part in parts),
                ids=tuple(token.id for token in tokens),
                parts=parts,
                tokens=tokens,
                **{name: done[name] for name in ROUND_FIGURES},
            )


def _summary(properties: Json) -> ModelSummary:
    return ModelSummary(
        name=str(properties["model_alias"]),
        path=Path(properties["model_path"]),
        device=properties["device"],
        threads=properties["threads"],
        context=properties["default_generation_settings"]["n_ctx"],
        drafters=tuple(properties["drafters"]),
        parallel=properties["total_slots"],
        warnings=tuple(properties["warnings"]),
        chat_template=properties["chat_template"],
        memory_bytes=properties["memory_bytes"],
        sampling=properties["default_generation_settings"]["params"],
        sampling_without_thinking=properties["sampling_without_thinking"],
        draft_len=properties["draft_len"],
        vision=properties["modalities"]["vision"],
    )


def _body(request: Request) -> Json:
    chat = request.prompt
    assert isinstance(chat, Chat)
    begun = {"role": "assistant", "content": chat.answer_start, "reasoning_content": chat.thinking_start}
    biases = {str(token): bias != -math.inf and bias for token, bias in request.sampling.logit_bias.items()}
    return asdict(request.sampling) | {
        "logit_bias": biases,  # false bans a token
        "messages": [*map(_message, chat.messages), *[begun] * bool(chat.answer_start or chat.thinking_start)],
        "reasoning_effort": chat.effort,
        "max_tokens": request.max_tokens,
        "stop": request.stop,
        "ignore_eos": request.ignore_eos,
        "drafters": request.drafters,
        "draft_len": request.draft_len,
        **dict.fromkeys(("stream", "return_progress", "return_rounds", "return_waits"), True),
    }


def _message(message: Mapping[str, Any]) -> Json:
    content = message["content"]
    return {**message, "content": content if isinstance(content, str) else [*map(_part, content)]}


def _part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part.data)}}


def _is_localspec(properties: Json) -> bool:
    return str(properties.get("build_info")).startswith("localspec ")


def _names(model: str, info: ModelSummary) -> bool:
    same_file = os.path.realpath(os.path.expanduser(model)) == os.path.realpath(info.path)  # noqa: PTH111
    return same_file or model.lower() == info.name.lower()
