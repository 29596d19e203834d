"""A conversation and the model behind it. It knows nothing of the screen."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from localspec.conversations.records import Conversation, Question, Reply, Settings
from localspec.conversations.spares import write_spare
from localspec.conversations.store import Continued, Record, Retry, Saved
from localspec.engine.events import ModelSummary, Progress
from localspec.engine.requests import Chat, Request
from localspec.errors import USER_ERRORS, LocalspecError
from localspec.tui.attaching import image_part
from localspec.tui.client import Client
from localspec.tui.figures import Figures
from localspec.tui.reply import LiveReply
from localspec.tui.settings import as_request


class Session:
    def __init__(self, saved: Saved, flags: Request, warn: Callable[[str], None]) -> None:
        """`flags` is the request of every reply, but for the conversation's own settings and prompt."""
        self.flags = flags
        self._latest = Figures()  # of the last reply that was generated
        self.client: Client | None = None
        self.info: ModelSummary | None = None
        self.live: LiveReply | None = None
        self._loading: asyncio.Task[ModelSummary] | None = None
        self._load_progress: Progress | None = None
        self._warn = warn
        self.unsaved: dict[Saved, Path | None] = {}  # open or not, each with its spare file once the chat has ended
        self.open(saved)

    @property
    def conversation(self) -> Conversation:
        return self.saved.conversation

    @property
    def settings(self) -> Settings:
        return self.conversation.setup.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        if settings != self.settings:
            self.record(replace(self.conversation.setup, settings=settings))

    @property
    def figures(self) -> Figures:
        """Of the reply that is shown last, unless another model gave it."""
        if self.live:
            return self.live.figures
        reply = self.conversation.turns[-1].reply if self.conversation.turns else Reply()
        if not self.info or reply.model != self.info.name:
            return Figures()
        return self._latest if reply.totals is self._latest.totals else Figures(reply.totals)

    @property
    def progress(self) -> Progress | None:
        return (self.live and self.live.progress) or self._load_progress

    @property
    def is_loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    def open(self, saved: Saved) -> None:
        self.conclude()
        self.saved = next((each for each in self.unsaved if saved.path and each.path == saved.path), saved)

    def record(self, record: Record) -> None:
        try:
            self.saved.add(record)
        except LocalspecError as error:
            self.unsaved[self.saved] = None
            self._warn(f"The conversation is not saved. {error}\nEach message tries again, and so does quitting.")
            return
        self._save_again()
        self.show_notes()

    def show_notes(self) -> None:
        while self.saved.notes:
            self._warn(self.saved.notes.pop(0))

    def end(self) -> None:
        """For when the chat ends, in whatever way. It may be called again."""
        self.conclude()
        if not any(self.unsaved.values()):
            self._save_again()
            self.unsaved = {saved: write_spare(saved) for saved in self.unsaved}
        self.close()

    def connect(self, client: Client) -> asyncio.Task[ModelSummary]:
        """Unloads the old model first, as two seldom fit in memory."""
        self.close()
        self.client, self.info, self._loading = client, None, None
        return self._load()

    def close(self) -> None:
        self.conclude()
        if self._loading:
            self._loading.cancel()
        if self.client:
            self.client.close()

    def begin(self, question: Question, *, retry: bool = False, begun: Reply | None = None) -> LiveReply:
        assert self.client
        if self.client.model not in ("", self.conversation.setup.model):
            self.record(replace(self.conversation.setup, model=self.client.model))
        if not retry:
            self.record(question)
        self.live = LiveReply(question, retry=retry, begun=begun)
        self._latest = self.live.figures
        return self.live

    async def generate(self, live: LiveReply) -> Exception | None:
        assert self.client
        client, loading = self.client, self._load()
        earlier = self.conversation.up_to(len(self.conversation.turns) - live.retry)
        begun = live.begun or Reply()
        messages = earlier.messages(live.question, image_part)
        prompt = Chat(messages, thinking_start=begun.thinking, answer_start=begun.answer)
        stopped = asyncio.create_task(live.stop.wait())
        await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        try:
            if not live.stop.is_set():
                live.reply.model, live.sent_at = loading.result().name, time.monotonic()
                prompt = replace(prompt, effort=self.settings.effort)
                request = replace(as_request(self.settings, self.flags), prompt=prompt, top_logprobs=0)
                live.finish_reason = await client.generate(request, live.receive, live.stop)
        except USER_ERRORS as error:
            return error
        return None

    def catch_up(self) -> None:
        if self.live:
            self.live.catch_up()
            if self.live.reply.totals.prompt:  # a worker that was started again has finished loading
                self._load_progress = None

    def conclude(self, error: Exception | None = None) -> None:
        """Ends the reply under way, and keeps what there is of it."""
        self.catch_up()
        live, self.live = self.live, None
        if live is None:
            return
        live.stop.set()
        if not self.is_loading:
            self._load_progress = None
        live.reply.ending = "error" if error else live.finish_reason
        if live.begun and (live.has_text or live.reply.ending == "stop"):
            self.record(Continued(live.reply))
        elif live.has_text:
            self.record(Retry(live.reply) if live.retry else live.reply)

    def drop_missing_drafters(self) -> None:
        """A conversation may have been saved with others."""
        if self.info and (missing := [name for name in self.settings.drafters or () if name not in self.info.drafters]):
            self.settings = replace(self.settings, drafters=None)
            self._warn(
                f"This conversation drafted with {missing[0]}, which is not loaded. It now takes those that are."
            )
        if self.info and not self.info.drafters and self.settings.draft_len:
            self.settings = replace(self.settings, draft_len=None)
            self._warn("No drafter is loaded, so this conversation's draft length is dropped.")

    def _save_again(self) -> None:
        for saved in list(self.unsaved):
            with suppress(LocalspecError):
                saved.flush()
                del self.unsaved[saved]

    def _load(self) -> asyncio.Task[ModelSummary]:
        """A load that failed is tried again."""
        if self._loading is None or (self._loading.done() and self.info is None):
            assert self.client
            self._loading = asyncio.create_task(self._run_load(self.client))
            self._loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # it may go unawaited
        return self._loading

    async def _run_load(self, client: Client) -> ModelSummary:
        def report(progress: Progress) -> None:
            if client is self.client:
                self._load_progress = progress

        try:
            self.info = await client.load(report)
            self.drop_missing_drafters()
            return self.info
        finally:
            self._load_progress = None
