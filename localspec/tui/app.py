"""The chat: one conversation, and the engine's worker process behind it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import ClassVar, TypeVar

from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Footer

from localspec.engine.events import Progress, Started
from localspec.engine.requests import Chat, EngineOptions, Request
from localspec.engine.worker import EngineWorker, WorkerCrashError
from localspec.errors import ContextOverflowError, LocalspecError
from localspec.tui.message_box import MessageBox
from localspec.tui.messages import ModelMessage, Notice, UserMessage
from localspec.tui.pace import SHORTEST_PAUSE, Pace, engine_takes_every_core
from localspec.tui.reply import Reply, Tally
from localspec.tui.status import StatusPanel
from localspec.tui.wording import describe_error

_MORE_ROOM = "Ctrl+N starts a new chat; a larger -c makes room for longer ones."

T = TypeVar("T")


class ChatApp(App[Exception]):
    """Its result is the error that kept the model from loading, if there was one."""

    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop", priority=True),
        Binding("ctrl+n", "new_chat", "New chat", priority=True),
        Binding("ctrl+q", "quit", "Quit", priority=True),
        Binding("ctrl+c", "interrupt", show=False),  # with a selection, the widget copies it instead
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
    ]

    def __init__(self, options: EngineOptions, settings: Request, system: str | None = None) -> None:
        """`settings` is the request for every reply, but for its prompt."""
        super().__init__()
        self.animation_level = "none"
        self.engine = EngineWorker(options, self._note_progress)
        self._engine_thread = ThreadPoolExecutor(max_workers=1)  # so calls reach the engine one by one, in order
        self._settings = settings
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.history = list(self._opening)  # what the model sees: whole exchanges only
        self.reply: Reply | None = None  # the one under way
        self._progress: Progress | None = None
        self._pace = Pace()
        self._transcript = VerticalScroll(id="transcript", can_focus=False)
        self._status = StatusPanel(options.model)
        self._box = MessageBox()

    def compose(self) -> ComposeResult:
        yield from (self._transcript, self._status, self._box, Footer())

    def on_mount(self) -> None:
        self._load()

    def on_unmount(self) -> None:
        self.engine.close()
        self._engine_thread.shutdown(cancel_futures=True)

    def on_message_box_submitted(self, message: MessageBox.Submitted) -> None:
        if self.reply:
            self.notify("A reply is under way. Wait for it, or stop it with Esc.")
            self._box.take_back(message.text)
            return
        self.reply = Reply()
        self._exchange(message.text, self.reply)

    def action_stop(self) -> None:
        if self.reply:
            self.reply.stop.set()

    def action_interrupt(self) -> None:
        if self.reply and not self.reply.stop.is_set():
            self.action_stop()
        else:
            self.exit()

    async def action_new_chat(self) -> None:
        self.action_stop()
        self.workers.cancel_group(self, "exchange")
        self.reply = None
        self.history = list(self._opening)
        await self._transcript.remove_children()
        self._status.show(Tally())

    def action_page(self, direction: int) -> None:
        self._transcript.scroll_relative(y=direction * (self._transcript.size.height - 1))

    @work
    async def _load(self) -> None:
        loading = self._call_engine(self.engine.load)
        while not loading.done():
            self._status.show(Tally(), self._progress)
            await asyncio.wait([loading], timeout=SHORTEST_PAUSE)
        try:
            info = loading.result()
        except (LocalspecError, OSError, MemoryError) as error:
            self.exit(error)
            return
        self._pace.frugal = engine_takes_every_core(info)
        self._progress = None
        self._status.show_model(info)
        for warning in info.warnings:
            await self._transcript.mount(Notice(warning, error=True))
        self._status.show(Tally())

    @work(group="exchange")
    async def _exchange(self, text: str, reply: Reply) -> None:
        question, answer = UserMessage(text), ModelMessage()
        await self._transcript.mount(question, answer)
        self._transcript.anchor()

        messages = [*self.history, {"role": "user", "content": text}]
        request = replace(self._settings, prompt=Chat(messages))
        generating = self._call_engine(lambda: self._generate(request, reply))
        done = False
        while not done:
            done = bool((await asyncio.wait([generating], timeout=self._pace.pause()))[0])
            tally = reply.tally
            await answer.extend_to(tally.text)
            self._status.show(tally, self._progress)

        if tally.text:
            self.history = [*messages, {"role": "assistant", "content": tally.text}]
        else:
            # Templates want the roles to alternate, so an unanswered message goes back to be edited or sent again.
            await self._transcript.remove_children([question, answer])
            self._box.take_back(text)
        if notice := self._closing_notice(tally, generating.result()):
            await self._transcript.mount(notice)
        self.reply = None

    def _closing_notice(self, tally: Tally, error: Exception | None) -> Notice | None:
        if isinstance(error, ContextOverflowError):
            return Notice(f"{error}\n{_MORE_ROOM}", error=True)
        if isinstance(error, WorkerCrashError):
            return Notice(f"{error}\nThe conversation is kept. Your next message starts the engine again.", error=True)
        if error:
            return Notice(describe_error(error), error=True)
        if tally.finished is None or tally.finished.finish_reason == "cancelled":
            return Notice("Stopped.")
        if tally.finished.finish_reason == "stop":
            return None if tally.text else Notice("The model gave an empty reply.")
        if tally.tokens == self._settings.max_tokens:
            return Notice(f"Cut off at {tally.tokens} tokens, the limit set by -n.")
        return Notice(f"The context is full. {_MORE_ROOM}", error=True)

    def _call_engine(self, call: Callable[[], T]) -> asyncio.Future[T]:
        future = asyncio.wrap_future(self._engine_thread.submit(call))
        # Quitting fails the call under way, and by then nobody is waiting to hear of it.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    def _generate(self, request: Request, reply: Reply) -> Exception | None:
        """Runs on the engine's thread, and so touches no widget."""
        try:
            for event in self.engine.generate(request, reply.stop.is_set):
                if isinstance(event, Progress):
                    self._progress = event
                elif not isinstance(event, Started):
                    self._progress = None
                    reply.add(event)
        except (LocalspecError, OSError, MemoryError) as error:
            return error
        finally:
            self._progress = None
        return None

    def _note_progress(self, progress: Progress) -> None:
        self._progress = progress
