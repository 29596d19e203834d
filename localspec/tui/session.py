"""A conversation and the model behind it. It knows nothing of the screen."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from localspec.conversations.records import Conversation, Question, Totals
from localspec.conversations.spares import write_spare
from localspec.conversations.store import Record, Retry, Saved
from localspec.engine.events import ModelSummary, Progress
from localspec.engine.requests import Chat, Request
from localspec.errors import USER_ERRORS, LocalspecError
from localspec.tui.client import Client
from localspec.tui.figures import Figures
from localspec.tui.reply import LiveReply


class Session:
    def __init__(self, saved: Saved, settings: Request, warn: Callable[[str], None]) -> None:
        """`settings` is the request used for every reply, with its prompt replaced."""
        self.settings = settings
        self.effort: str | None = None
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
    def progress(self) -> Progress | None:
        return (self.live and self.live.progress) or self._load_progress

    @property
    def is_loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    def open(self, saved: Saved) -> None:
        self.conclude()
        self.saved = next((each for each in self.unsaved if saved.path and each.path == saved.path), saved)
        turns = self.conversation.turns
        self.figures = Figures(turns[-1].reply.totals if turns else Totals())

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
        self.figures = Figures(self.figures.totals)
        return self._load()

    def close(self) -> None:
        self.conclude()
        if self._loading:
            self._loading.cancel()
        if self.client:
            self.client.close()

    def begin(self, question: Question, *, retry: bool = False) -> LiveReply:
        assert self.client
        if self.client.model not in ("", self.conversation.setup.model):
            self.record(replace(self.conversation.setup, model=self.client.model))
        if not retry:
            self.record(question)
        self.live = LiveReply(question, retry=retry)
        self.figures = self.live.figures
        return self.live

    async def generate(self, live: LiveReply) -> Exception | None:
        assert self.client
        client, loading = self.client, self._load()
        earlier = self.conversation.up_to(len(self.conversation.turns) - live.retry)
        prompt = Chat(earlier.messages(live.question), effort=self.effort)
        stopped = asyncio.create_task(live.stop.wait())
        await asyncio.wait([loading, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        try:
            if not live.stop.is_set():
                loading.result()
                request = replace(self.settings, prompt=prompt, top_logprobs=0)
                live.finish_reason = await client.generate(request, live.inbox.append, live.stop)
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
        if live.has_text:
            self.record(Retry(live.reply) if live.retry else live.reply)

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
            return self.info
        finally:
            self._load_progress = None
