"""The engine in a process of its own, so that a native crash or a hang costs replies and not the front end."""

import asyncio
import itertools
import signal
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from localspec.engine.embedding.messages import Embed, Vectors
from localspec.engine.events import SAVE_SECONDS, Finished, ModelInfo, Progress, Round, Started, Swapped, TokenizedText
from localspec.engine.requests import EngineOptions, Query, Request
from localspec.engine.worker.heartbeat import TICK_SECONDS
from localspec.engine.worker.images import SentImages
from localspec.engine.worker.messages import Abort, Check, Load, Notice, Output, Pulse, Queued
from localspec.engine.worker.watchdog import Watchdog
from localspec.errors import LocalspecError
from localspec.process import AsyncChannel, ChannelClosedError, ChildDiedError, ChildProcess

Result = TypeVar("Result", Finished, Vectors, TokenizedText)


class WorkerCrashError(LocalspecError):
    """The worker process died, or met a fault of its own. The next request starts another."""


class WorkerHangError(WorkerCrashError):
    """The watchdog ended it."""


class Dropped:
    """The process ended while the call only waited. It may be submitted to the next one."""


@dataclass(eq=False)
class Call:
    """A message to the worker, and how far it has got. `receive` gets its outputs on the event loop."""

    body: Load | Request | Embed | Query
    receive: Callable[[Output | Dropped], None]
    id: int = field(default_factory=itertools.count().__next__)
    state: Literal["unsent", "sent", "queued", "running", "over"] = "unsent"
    aborted: bool = False
    suspect: bool = False  # a process has died while preparing it


class EngineWorker:
    """The async client of the server and the chat. It belongs to one event loop."""

    engine_factory: str = "localspec.engine.engine:Engine"  # the worker imports it, and calls it as it would Engine
    _images: SentImages  # that the present process holds

    def __init__(
        self,
        options: EngineOptions,
        progress: Callable[[Progress], None] = lambda _: None,
        *,
        batch_seconds: float = 0.0,
        check: Check | None = None,
        on_hang: Callable[[Exception], None] = lambda _: None,
        warn: Callable[[str], None] = lambda _: None,
        engine_factory: str | None = None,
    ) -> None:
        """Starts nothing yet. `progress` is called in every load, a reload after a crash included.

        Rounds cross in batches that are `batch_seconds` apart. `check` runs in the worker before each load, so it must
        pickle. `on_hang` is called once the watchdog has ended a process, and `warn` with each warning after a load.
        """
        self._load = Load(options, check, engine_factory or self.engine_factory, batch_seconds)
        self.progress, self.warn, self._on_hang = progress, warn, on_hang
        self.info: ModelInfo | None = None  # of the latest load, which a request may have caused
        self._child: ChildProcess | None = None
        self._channel: AsyncChannel | None = None  # while the child takes messages
        self._receiving: asyncio.Task[None] | None = None  # ends after the child, and after its calls
        self._calls: dict[int, Call] = {}  # in the order sent
        self._watchdog = Watchdog()
        self._hang: str | None = None
        self._closed = False
        self._loading = asyncio.Lock()

    @property
    def pid(self) -> int | None:
        """The process that holds the model, while there is one."""
        return self._child.pid if self._child and self._child.alive else None

    @property
    def ready(self) -> bool:
        return bool(self.info and self._channel and self.pid)

    @property
    def stall(self) -> str | None:
        """A sentence, while the process seems to hang, and from its end by the watchdog until the next start."""
        fault = self._watchdog.stall if self.pid else None
        return self._hang or (fault and f"The engine has {fault}.")

    async def load(self) -> ModelInfo:
        """Loads the model, unless a live process already holds it."""
        async with self._loading:
            while not (self.info and self.ready):
                try:
                    self.info = await self._start()
                except WorkerHangError as hang:  # one that hangs again is an error
                    info, warning = await self._start(), f"{hang} The model was loaded at the second try."
                    self.info = replace(info, warnings=(*info.warnings, warning))
            return self.info

    def load_once(self) -> ModelInfo:
        """For a command without an event loop. The process ends as soon as it has loaded the model."""
        with closing(self):
            return asyncio.run(self.load())

    def submit(self, call: Call) -> None:
        """The worker must be `ready`."""
        assert self._channel
        self._channel.send((call.id, self._images.send(call.id, call.body)))
        call.state, self._calls[call.id] = "sent", call

    def abort(self, call: Call) -> None:
        """Harmless at any time. A request that is still being prepared is aborted once it is Queued."""
        if not call.aborted:
            call.aborted = True
            self._send_abort(call)

    async def generate(
        self, request: Request, receive: Callable[[Started | Progress | Swapped | Round], None], stop: asyncio.Event
    ) -> Finished:
        """One reply, from a new process if need be. Setting `stop` aborts it, and so does cancelling the task."""
        return await self._complete(request, Finished, receive, stop)

    async def embed(self, request: Embed, stop: asyncio.Event) -> Vectors:
        """As `generate`, for a worker whose engine is an Embedder."""
        return await self._complete(request, Vectors, lambda _: None, stop)

    async def ask(self, query: Query) -> TokenizedText:
        return await self._complete(query, TokenizedText, lambda _: None, asyncio.Event())

    async def _complete(
        self,
        request: Request | Embed | Query,
        result: type[Result],
        receive: Callable[[Started | Progress | Swapped | Round], None],
        stop: asyncio.Event,
    ) -> Result:
        outputs: asyncio.Queue[Output | Dropped] = asyncio.Queue()
        call = Call(request, outputs.put_nowait)
        stopped = asyncio.create_task(stop.wait())
        stopped.add_done_callback(lambda _: self.abort(call))
        output: Output | Dropped = Dropped()
        try:
            while not isinstance(output, result):
                if isinstance(output, Dropped):
                    await self.load()
                    self.submit(call)
                elif isinstance(output, Started | Progress | Swapped | Round):
                    receive(output)
                elif isinstance(output, Exception):
                    raise output
                output = await outputs.get()
            return output
        finally:
            stopped.cancel()

    def close(self) -> None:
        """Ends the process for good, whatever it is doing, and blocks. Outside a load, another thread may call it.

        A process that keeps its prefix cache on disk is given the time to save that.
        """
        self._closed = True
        if self._child:
            self._child.stop(SAVE_SECONDS if self.info and self.info.cache_disk_bytes is not None else 0)

    async def _start(self) -> ModelInfo:
        if self._receiving and not self._receiving.done():
            await asyncio.wait([self._receiving])  # the card must be free first
        if self._closed:
            raise WorkerCrashError("The engine has been shut down.")
        child = self._child = ChildProcess("localspec.engine.worker.main:serve")
        self.info, self._hang, self._watchdog = None, None, Watchdog()
        try:
            self._channel = AsyncChannel(*await asyncio.open_unix_connection(sock=child.channel.socket.dup()))
            self._images = SentImages(self._channel)
            self._receiving = asyncio.create_task(self._receive(child, self._channel))
            outputs: asyncio.Queue[Output | Dropped] = asyncio.Queue()
            self.submit(Call(self._load, outputs.put_nowait))
            while isinstance(output := await outputs.get(), Progress):
                self.progress(output)
            if isinstance(output, Exception):
                raise output
            assert isinstance(output, ModelInfo)
            return output
        except BaseException:
            await asyncio.to_thread(child.stop)
            raise

    async def _receive(self, child: ChildProcess, channel: AsyncChannel) -> None:
        watching = asyncio.create_task(self._watch(child))
        try:
            while True:
                message = await channel.receive()
                if self._hang:  # a stopped process runs again while it is ended, too late to change who fails
                    continue
                if isinstance(message, Notice):
                    self.warn(message.text)
                elif not isinstance(message, Pulse):
                    self._deliver(message)
                elif message.progressed or not any(map(_needs_steps, self._calls.values())):
                    self._watchdog.note_progress()
        except ChannelClosedError:
            pass
        except Exception as error:  # a fault of this process must leave no call waiting either
            await asyncio.to_thread(child.stop)
            self._end_calls(error)
        finally:
            self._channel = None
            channel.close()
            watching.cancel()
        death = await asyncio.to_thread(child.cause_of_death)
        self._end_calls(WorkerHangError(self._hang) if self._hang else WorkerCrashError(_explain(death).rstrip()))
        if self._hang:
            self._on_hang(WorkerHangError(self._hang))

    async def _watch(self, child: ChildProcess) -> None:
        while child.alive and not self._hang:
            await asyncio.sleep(TICK_SECONDS)
            preparing = self._preparing.id if self._preparing else None
            self._watchdog.tick(preparing, 0 if preparing is None else self._images.count(preparing))
            self._hang = self._watchdog.hang and f"The engine {self._watchdog.hang}, so it was ended."
        await asyncio.to_thread(child.stop)

    @property
    def _preparing(self) -> Call | None:
        """The oldest request or query that is still to be prepared or answered. The worker begins them in order."""
        return next((call for call in self._calls.values() if not _needs_steps(call)), None)

    def _deliver(self, batch: list[tuple[int, Output]]) -> None:
        for call_id in {call_id for call_id, output in batch if _ends_a_pass(output)}:
            self._watchdog.note_report(call_id)
        for call_id, output in batch:
            call = self._calls[call_id]
            if _needs_steps(call):
                self._watchdog.note_progress()
            if isinstance(output, Queued):
                call.state = "queued"
                self._send_abort(call)
            elif isinstance(output, Started):
                call.state = "running"
            elif isinstance(output, Finished | Vectors | ModelInfo | TokenizedText | Exception):
                call.state = "over"
                del self._calls[call_id]
                self._images.release(call_id)
                self._watchdog.note_end(call_id)
            call.receive(output)

    def _send_abort(self, call: Call) -> None:
        if call.aborted and call.state in ("queued", "running") and self._channel:
            self._channel.send((call.id, Abort()))
            self._watchdog.note_abort(call.id)

    def _end_calls(self, error: Exception) -> None:
        """Fails what may have caused the process's end, so that nothing can end one process after another.

        That is the running replies, or else the next in line; and a call that was in preparation at a second death.
        """
        calls, preparing = list(self._calls.values()), self._preparing
        self._calls.clear()
        lost = [call for call in calls if call.state == "running"]
        lost = lost or [call for call in calls if isinstance(call.body, Load | Request | Embed)][:1]
        if preparing and not self._closed:
            lost += [preparing] * preparing.suspect
            preparing.suspect = True
        for call in calls:
            self._images.release(call.id)
            call.state = "over" if call in lost else "unsent"
            call.receive(error if call in lost else Dropped())


def _needs_steps(call: Call) -> bool:
    """Whether it is in the hands of the worker's main thread. Without such a call, the worker need only be alive."""
    return call.state != "sent" or isinstance(call.body, Load)


def _ends_a_pass(output: Output) -> bool:
    return isinstance(output, Round) or (isinstance(output, Progress) and output.done > 0)


def _explain(death: ChildDiedError) -> str:
    last_line = "".join(death.output[-1:]).strip()
    if death.status is None:
        return "The engine is stuck in the kernel, and cannot be ended. See: sudo dmesg"
    if death.status == -signal.SIGKILL:
        return "The engine was killed, perhaps for lack of memory. A smaller model or context (-c) needs less."
    if death.signal_name:
        return f"The engine crashed ({death.signal_name}). {last_line}"
    return f"The engine ended with status {death.status}. {last_line}"
