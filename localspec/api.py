"""localspec from Python: `load` a model, and `chat` with it as a client of the server would."""

import asyncio
import json
import os
import queue
import threading
import warnings
from collections.abc import Callable, Coroutine, Generator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from localspec.engine.requests import EngineOptions
from localspec.errors import ContextOverflowError, LocalspecError
from localspec.files.suggestions import suggest
from localspec.hub.catalogue import check_loading_options
from localspec.server.body import parse_body
from localspec.server.dispatcher import Dispatcher
from localspec.server.errors import ApiError
from localspec.server.exchange import Exchange
from localspec.server.metrics import Metrics
from localspec.server.models import Models
from localspec.server.protocols.chat import ChatCompletion
from localspec.server.refusals import ROUTE

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Chunks = Generator[Json, None, None]


class LoadOptions(TypedDict, total=False):
    """The loading options of the command line, under their names in models.toml."""

    device: str
    context: int
    parallel: int
    threads: int
    cache_type_k: str
    cache_type_v: str
    cache_ram: int
    cache_disk: int
    draft: str
    draft_max: int
    draft_len: int
    kernels: str
    split: str
    tensor_split: str
    device_draft: str
    expert_vram: int
    chat_template_file: str
    mmproj: str | os.PathLike[str]
    image_min_tokens: int
    image_max_tokens: int


def load(model: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> "Model":
    """Loads a model, named as on the command line, and fetches what is missing. Use it in a `with` block."""
    if unknown := sorted(options.keys() - LoadOptions.__annotations__.keys()):
        raise TypeError(f"load() has no option {unknown[0]!r}. {suggest(unknown[0], LoadOptions.__annotations__)}")
    given: Json = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in options.items()}
    check_loading_options(given)
    given.setdefault("mmproj", "auto")
    return Model(EngineOptions(os.fspath(model), **given, given=frozenset(options)))


class Model:
    """A model in a worker process of its own. Any thread may call it, and `parallel` calls are decoded together."""

    name: str
    device: str
    context: int  # tokens
    vision: bool  # it sees images

    def __init__(self, options: EngineOptions) -> None:
        metrics = Metrics()
        self._dispatcher = Dispatcher(Models(options, metrics, lambda _: None), metrics, None)
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._open, self._lock = True, threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="localspec", daemon=True)
        self._thread.start()
        try:
            self._wait(self._start(self._dispatcher.load_default))
            info = self._dispatcher.models.current
            assert info
            for warning in info.warnings:
                warnings.warn(warning, stacklevel=3)
        except BaseException:
            self.close()
            raise
        self.name, self.device, self.context, self.vision = info.name, info.device, info.context, info.vision

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **fields: Any) -> Json: ...

    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **fields: Any) -> Chunks: ...

    def chat(self, messages: Messages, *, stream: bool = False, **fields: Any) -> Json | Chunks:
        """The JSON of /v1/chat/completions for a request with these fields, or with `stream` its chunks.

        Closing the stream, or Ctrl+C, ends the reply.
        """
        if str(fields.get("model") or self.name).lower() != self.name.lower():
            raise LocalspecError(f"This is {self.name}. For another model, call load() again.")
        body = json.dumps({**fields, "messages": messages, "stream": stream}).encode()
        if stream:
            return self._answers(body)
        [whole] = self._answers(body)
        return whole

    def close(self) -> None:
        """Frees the card. Replies that are under way raise an error."""
        with self._lock:
            if self._open:
                self._open = False
                self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _serve(self) -> None:
        async def until_closed() -> None:
            dispatching = asyncio.create_task(self._dispatcher.run())
            await self._closed.wait()
            self._dispatcher.close()
            dispatching.cancel()
            await asyncio.wait([dispatching])
            await self._dispatcher.models.unload()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())

    def _answers(self, body: bytes) -> Chunks:
        """The route's own code writes the answer, into a queue in place of a socket."""
        parts: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

        async def send(message: MutableMapping[str, Any]) -> None:
            parts.put(message.get("body", b""))

        async def answer() -> None:
            fields = parse_body(body, ChatCompletion)
            request, writer = fields.translate()
            ticket = self._dispatcher.submit(None, fields.each_choice(request))
            exchange = Exchange(self._dispatcher, ticket, writer, stream=bool(fields.stream))
            await exchange({"type": "http", ROUTE: "chat()"}, asyncio.Queue[Json]().get, send)

        answering = self._start(answer)
        answering.add_done_callback(lambda _: parts.put(None))
        try:
            for line in (line for part in iter(parts.get, None) for line in part.splitlines()):
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    if "error" in (value := json.loads(data)):
                        raise _error(value["error"]["message"], value["error"]["code"])
                    yield value
            self._wait(answering)
        finally:
            answering.cancel()

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> Future[None]:
        with self._lock:
            if not self._open:
                raise LocalspecError("The model is closed. Call load() again.")
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def _wait(self, work: Future[None]) -> None:
        try:
            work.result()
        except ApiError as error:
            raise _error(error.message, error.code) from None


def _error(message: str, code: str | None) -> LocalspecError:
    return (ContextOverflowError if code == "context_length_exceeded" else LocalspecError)(message)
