"""The main screen. It sends messages, hands commands to the app, and draws the session."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar

from rich.text import Text
from textual import events, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import Screen

from localspec.conversations.records import Attached, Attachment, Conversation, Question, Reply
from localspec.conversations.store import Saved
from localspec.engine.events import ModelSummary
from localspec.engine.requests import Request
from localspec.errors import USER_ERRORS, ImageError, LocalspecError
from localspec.tui import attaching, commands, hints, preferences
from localspec.tui.client import Client, LocalClient, count_image
from localspec.tui.desktop import copy_to_desktop
from localspec.tui.pace import KEY_HEAD_START, Pace, engine_takes_every_core, no_full_collections
from localspec.tui.rendering.look import Look, Palette
from localspec.tui.reply import LiveReply
from localspec.tui.server_client import ServerClient
from localspec.tui.session import Session
from localspec.tui.settings import describe_given
from localspec.tui.widgets.blocks import Block, Notice, QuestionBlock, ReplyBlock
from localspec.tui.widgets.message_box import MessageBox
from localspec.tui.widgets.status import Readout, Status, legend, progress_line
from localspec.tui.widgets.transcript import Transcript
from localspec.tui.wording import counted_lines, describe_error, printable

_NARROWEST_WITH_PANEL = 100
_FLASH_SECONDS = 3
_LONGEST_FLASH = 500  # characters; it has one line

RunCommand = Callable[[str, str, str], object]  # takes the name, the argument, and the line as it was typed


class _BusyError(LocalspecError):
    """Only worth a moment on screen."""


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "MessageBox"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(each.key, f"run('{each.name}')", priority=True) for each in commands.COMMANDS.values() if each.key),
        Binding("escape", "stop", priority=True),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("ctrl+end", "follow", priority=True),
    ]

    def __init__(self, flags: Request, saved: Saved, palette: Palette, run_command: RunCommand) -> None:
        super().__init__()
        self._run_command = run_command
        self.session = Session(saved, flags, lambda warning: self.say(warning, error=True))
        self.transcript = Transcript(Look(palette))
        self.box = MessageBox()
        self.attachments: list[Attached] = []  # for the next message
        self.held: list[str] | None = None  # while attachments are read: what has been entered since
        self._editing: Conversation | None = None  # the fork that the question in the box would go on from
        self._folded_by_user: bool | None = None
        self.key_time = 0.0  # of the latest key
        self._flash = ""
        self._pace = Pace()
        self._panel, self._line, self._hint, self._keys = map(Readout, ("panel", "line", "hint", "keys"))

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield Vertical(self.transcript, self._hint)
            yield self._panel
        yield from (self._line, self.box, self._keys)

    def on_mount(self) -> None:
        self.open(self.session.saved)

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self.redraw)

    def on_resize(self, event: events.Resize) -> None:
        self.fold_panel(self._folded_by_user)

    def on_readout_resized(self) -> None:
        self.redraw()

    def on_transcript_scrolled(self) -> None:
        self._hint.show(self._hint_line())

    def on_text_area_changed(self) -> None:
        self._hint.show(self._hint_line())

    async def on_message_box_submitted(self, message: MessageBox.Submitted) -> None:
        await self._submit(message.text)

    def action_run(self, name: str) -> None:
        if commands.COMMANDS[name].needs_argument:
            self.box.borrow(f"/{name} ")
        else:
            self._run_command(name, "", "")

    def action_stop(self) -> None:
        if self.session.live:
            self.session.live.stop.set()
        elif self._editing is not None:
            self._editing, self.attachments = None, []
            self.box.give_up()
        self.clear_selection()

    def action_interrupt(self) -> None:
        if selected := self.box.unfolded(self.box.selected_text) or self.get_selected_text():
            self.copy_text(selected, "the selection")
            self.clear_selection()
            self.box.move_cursor(self.box.cursor_location)
        elif self.session.live and not self.session.live.stop.is_set():
            self.action_stop()
        elif self.box.text:
            self.box.give_up()
        else:
            self.app.exit()

    def action_page(self, direction: int) -> None:
        self.transcript.scroll_lines(direction * max(self.transcript.size.height - 2, 1))
        self.on_transcript_scrolled()  # in the same frame

    def action_follow(self) -> None:
        self.transcript.follow()
        self.redraw()

    def copy_text(self, text: str, what: str) -> None:
        text = printable(text)  # it may be pasted into a terminal
        self.app.copy_to_clipboard(text)
        threading.Thread(target=copy_to_desktop, args=(text,), daemon=True).start()
        self.flash(f"Copied {what}, {counted_lines(text)}.")

    def say(self, text: str, *, error: bool = False) -> None:
        """During a reply it goes above the question, so that the reply stays last."""
        blocks, replying = self.transcript.blocks, self.session.live is not None
        blocks.insert(len(blocks) - 2 * replying, Notice(text, error=error))
        if replying:
            self.flash(text)
        self.transcript.redraw()

    def flash(self, text: str) -> None:
        def clear() -> None:
            if self._flash == text:
                self._flash = ""
                self.redraw()

        if not self.is_running:
            return
        self._flash = text
        self.set_timer(_FLASH_SECONDS, clear)
        self.redraw()

    def refuse(self, error: Exception, typed: str) -> None:
        """Shows the error, and puts what was typed back in the box."""
        if typed:
            self.box.borrow(typed)
        if self.session.live and isinstance(error, _BusyError):
            self.flash(describe_error(error))
            return
        self.say(describe_error(error), error=True)
        if not self.session.live:
            self.transcript.follow()

    def require_idle(self) -> None:
        if self.session.live:
            raise _BusyError("A reply is under way. Wait for it, or stop it with Esc.")

    def fold_panel(self, folded: bool | None) -> None:
        """None leaves it to the terminal's width."""
        self._folded_by_user = folded
        self.set_class(self.size.width < _NARROWEST_WITH_PANEL if folded is None else folded, "folded")
        self.call_after_refresh(self.redraw)

    def open(self, saved: Saved) -> None:
        self.session.open(saved)
        self._editing = None
        self.show_conversation()
        self.session.show_notes()
        self.session.drop_missing_drafters()
        if saved.conversation.turns and (given := describe_given(self.session.settings)):
            self.say(f"Settings: {given}.")
        if unanswered := self.session.conversation.unanswered:
            self._take_back(unanswered)
            self.say("This message got no reply. Enter sends it again.")

    def show_conversation(self, *, without_last: bool = False) -> None:
        conversation = self.session.conversation
        system = conversation.setup.system
        blocks: list[Block] = [Notice(f"System prompt: {system}")] if system else []
        model, info = "", self.session.info
        for number, turn in enumerate(conversation.turns[: -1 if without_last else None], 1):
            blocks += hints.switch_of_model(model, model := turn.reply.model)
            reply = ReplyBlock(turn.reply, len(turn.earlier) + 1, len(turn.versions))
            blocks += [QuestionBlock(turn.question, number), reply]
            blocks += [Notice("── The model no longer sees what is above. ──")] * (number == conversation.setup.trimmed)
        blocks += hints.switch_of_model(model, info.name if info else "")
        self.transcript.show(blocks if conversation.turns else [Notice(hints.WELCOME), *blocks])

    def start_edit(self, fork: Conversation) -> None:
        self._editing = fork
        question = self.session.conversation.turns[len(fork.turns)].question
        self.box.borrow(question.text)
        self.attachments = [*question.attachments]

    def ask(self, question: Question, *, retry: bool = False, begun: Reply | None = None) -> None:
        if self.session.client is None:
            raise LocalspecError("No model is loaded. Choose one with /model.")
        if retry:
            self.show_conversation(without_last=True)
        live, turns = self.session.begin(question, retry=retry, begun=begun), self.session.conversation.turns
        versions = len(turns[-1].versions) + (not begun) if retry else 1
        reply = ReplyBlock(live.reply, len(turns[-1].earlier) + 1 if begun else versions, versions)
        shown = [QuestionBlock(question, len(turns) + (not retry)), reply]
        self.transcript.show([*self.transcript.blocks, *shown])
        self._exchange(live, shown)

    @asynccontextmanager
    async def holding_messages(self) -> AsyncIterator[None]:
        """What is entered meanwhile waits for the block to end. If that fails, it returns to the box."""
        self.held = held = list[str]()
        self.redraw()
        try:
            yield
        except USER_ERRORS:
            if held:
                self.box.take_back("\n".join(held))
            raise
        finally:
            self.held = None
        for text in held:
            await self._submit(text)

    async def count_attachments(self, *, again: bool = False) -> ImageError | None:
        """They stay uncounted until a model is loaded. It returns why the model cannot see an image among them."""
        client, unseen = self.session.client, None
        for file in [file for file in self.attachments if client and self.session.info and (again or not file.tokens)]:
            assert client
            try:
                counted = replace(file, tokens=await _count(client, file))
            except ImageError as error:
                counted, unseen = replace(file, tokens=None), error
            self.attachments = [counted if each is file else each for each in self.attachments]
        return unseen

    async def connect(self, client: Client) -> None:
        """If it does not load, it raises the cause and goes back to the model that there was."""
        session = self.session
        earlier = session.client if session.info else None
        try:
            await self._load(client)
        except USER_ERRORS:
            if earlier and session.client is client:
                await self._load(LocalClient(earlier.options) if isinstance(earlier, LocalClient) else earlier)
            raise

    def redraw(self) -> None:
        if not self.is_attached:
            return
        self.transcript.redraw()
        look = self.transcript.look
        status = Status(self.session, look)
        if self.has_class("folded"):
            self._line.show(status.line(self._line.size.width))
        else:
            self._panel.show(*status.panel(self._panel.size.height))
        self._hint.show(self._hint_line())
        self._keys.show(hints.keys(look.palette, self._keys.size.width, replying=self.session.live is not None))

    async def _load(self, client: Client) -> None:
        session = self.session
        turns = session.conversation.turns
        before = session.info.name if session.info else turns[-1].reply.model if turns else ""
        if session.client:
            session.settings = replace(session.settings, drafters=None)
        if isinstance(client, LocalClient):
            client.worker.warn = lambda warning: self.say(warning, error=True)
        elif isinstance(client, ServerClient):
            client.warn = lambda warning: self.say(warning, error=True)
        loading = session.connect(client)
        await self._keep_drawing(loading)
        if loading.cancelled():
            return
        info = loading.result()
        for notice in hints.switch_of_model(before, info.name):
            self.say(notice.text)
        self._adopt(info)
        if isinstance(client, LocalClient):
            is_path = os.path.exists(client.model) and client.model.lower() != info.name  # noqa: PTH110 (it never raises)
            try:
                preferences.remember("model", str(info.path) if is_path else client.model)
            except LocalspecError as error:
                self.say(str(error), error=True)
        with suppress(*USER_ERRORS):  # sending them reports it
            if unseen := await self.count_attachments(again=True):
                self.say(hints.for_unseen(unseen), error=True)
        self.redraw()

    def _adopt(self, info: ModelSummary, shown_before: Collection[str] = ()) -> None:
        self.session.info = info
        self._pace.throttled = engine_takes_every_core(info)
        self.transcript.restyle(drafters=info.drafters)
        for warning in info.warnings:
            if warning not in shown_before:
                self.say(warning, error=True)

    def _notice_reload(self) -> None:
        """An engine that was started again may have lost a drafter or its card, or found another file."""
        client, known = self.session.client, self.session.info
        if isinstance(client, LocalClient) and known and (info := client.worker.info) and info is not known:
            self._adopt(info, known.warnings)

    async def _submit(self, text: str) -> None:
        try:
            if self.held is not None:
                self.held.append(text)
            elif parsed := commands.parse(text):
                self._run_command(parsed[0].name, parsed[1], text)
                await asyncio.sleep(0)  # it starts before the next line is taken
            else:
                self._send(text)
        except LocalspecError as error:
            self.refuse(error, text)

    def _send(self, text: str) -> None:
        self.require_idle()
        attaching.require_intact(self.attachments)
        if self._editing is not None:
            fork = self.session.conversation.up_to(len(self._editing.turns))  # with any setting changed since
            self.open(Saved(replace(fork, setup=replace(fork.setup, title=self._editing.setup.title))))
        self.ask(Question(text, tuple(self.attachments)))
        self.attachments = []

    @work
    async def _exchange(self, live: LiveReply, shown: list[Block]) -> None:
        if self.session.live is not live:
            return
        generating = asyncio.create_task(self.session.generate(live))
        with no_full_collections():
            await self._keep_drawing(generating)
        if self.session.live is not live:  # another conversation was opened
            return
        self._notice_reload()
        self.session.conclude(generating.result())
        if not live.has_text and live.retry:
            self.show_conversation()
        elif not live.has_text:
            # Templates want the roles to alternate, so an unanswered message goes back to be edited or sent again.
            self.transcript.show([block for block in self.transcript.blocks if block not in shown])
            self._take_back(live.question)
            with suppress(*USER_ERRORS):  # they were sent before the model had loaded
                await self.count_attachments()
        if notice := hints.closing_notice(live, generating.result(), self.session, self.attachments):
            self.transcript.blocks.append(notice)
        self.redraw()

    async def _keep_drawing(self, task: asyncio.Task[Any]) -> None:
        while not task.done():
            self.session.catch_up()
            self._notice_reload()
            self.redraw()
            await asyncio.wait([task], timeout=self._pace.pause())
            if (wait := self.key_time + KEY_HEAD_START - time.monotonic()) > 0:
                await asyncio.wait([task], timeout=wait)

    def _take_back(self, question: Question) -> None:
        self.box.take_back(question.text)
        self.attachments = [*question.attachments, *self.attachments]

    def _hint_line(self) -> Text:
        look = self.transcript.look
        if self._flash:
            return Text(" ".join(printable(self._flash[:_LONGEST_FLASH]).split()), look.palette.accent)
        if hint := hints.for_command(self.box.text, look.palette):
            return hint
        session = self.session
        if (session.live or session.is_loading) and session.client and (stall := session.client.stall):
            return Text(f"{stall} It is ended if that lasts.", look.palette.accent)
        if wait := hints.for_wait(session):
            return Text(wait, look.palette.accent)
        if progress := self.session.progress:
            return progress_line(progress, look)
        notes = ["Not saved"] * bool(session.unsaved) + ["Loading the model…"] * session.is_loading
        notes += ["Reading the attachments…"] * (self.held is not None)
        if self._editing is not None:
            notes.append(f"Editing message {len(self._editing.turns) + 1}: Enter forks, Esc gives up")
        notes += [attaching.in_short(self.attachments)] if self.attachments else []
        notes += [] if self.transcript.following else ["↓ More below: Ctrl+End"]
        parts = [Text(note, look.palette.accent) for note in notes] + ([legend(look)] if look.origins else [])
        return Text("   ").join(parts)


async def _count(client: Client, file: Attached) -> int | None:
    if isinstance(file, Attachment):
        return await client.count_tokens(file.fenced())
    return await count_image(client, attaching.image_part(file, is_new=True)) if file.data else None
