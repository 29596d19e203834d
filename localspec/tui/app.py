"""The chat as a whole: how it starts and ends, and how commands get from its screen to their actions."""

import asyncio
import gc
import keyword
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from textual import events, work
from textual.app import App, SystemCommand
from textual.screen import Screen

from localspec.conversations.store import Saved, read_without_images, saved_paths
from localspec.engine.requests import EngineOptions, Request
from localspec.errors import USER_ERRORS, LocalspecError
from localspec.hub.installed import is_on_disk
from localspec.tui import preferences
from localspec.tui.actions import Actions, DismissedError, not_on_server
from localspec.tui.client import Client, LocalClient
from localspec.tui.commands import COMMANDS
from localspec.tui.rendering.look import PALETTES
from localspec.tui.screens.chat import ChatScreen
from localspec.tui.screens.dialogs import one_line
from localspec.tui.settings import drafter_names, with_flags
from localspec.tui.terminal import TerminalDriver
from localspec.tui.wording import describe_error

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)

_CONVERSATIONS_IN_HISTORY = 20
_SWITCH_SECONDS = 0.0005  # a key passes through three threads, and each waits this long for one that is busy


class ChatApp(App[Exception]):
    """Its result is the error that kept it from starting, if there was one."""

    TITLE = "localspec"
    CSS_PATH = "screens/chat.tcss"  # Textual ignores a default screen's own CSS_PATH
    CSS = "* { scrollbar-size-vertical: 1; }"

    def __init__(self, options: EngineOptions, flags: Request, saved: Saved, client: Client | None = None) -> None:
        """Without `client` it loads the options' model, or else the last one used, or else asks for one."""
        super().__init__(driver_class=TerminalDriver)
        self.animation_level = "none"
        for palette in PALETTES.values():
            self.register_theme(palette.theme())
        self.theme = preferences.starting_theme()
        saved = with_flags(saved, flags, options, local=client is None)
        self.chat = ChatScreen(flags, saved, PALETTES[self.theme], self._run_command)
        self._actions = Actions(self.chat, options)
        self._options, self._client = options, client

    def get_default_screen(self) -> Screen[None]:
        return self.chat

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for command in COMMANDS.values() if screen is self.chat else ():
            title = f"/{command.name:9} {command.described}"
            yield SystemCommand(title, "", partial(self.chat.action_run, command.name))

    def on_mount(self) -> None:
        if not self.is_headless:  # the process is the chat's alone
            gc.freeze()  # no collection need look at the libraries again
            sys.setswitchinterval(_SWITCH_SECONDS)
            for number in ENDING_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(number, self._end_on_signal, number)
        self.chat.call_later(self._start)  # once it shows the conversation, which would wipe a quick load's warnings
        self._read_history()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            self.chat.key_time = time.monotonic()
        elif isinstance(event, events.Paste) and self.screen is not self.chat:
            event.text = one_line(event.text).plain  # all other screens take only words to search for
        await super().on_event(event)

    def on_unmount(self) -> None:
        self.chat.session.end()

    def _end_on_signal(self, number: int) -> None:
        self.chat.session.end()  # first, as the terminal may be gone
        self.exit(return_code=128 + number)

    @work
    async def _run_command(self, name: str, argument: str = "", typed: str = "") -> None:
        try:
            with suppress(DismissedError):
                await getattr(self._actions, name + "_" * keyword.iskeyword(name))(argument)
        except USER_ERRORS as error:
            self.chat.refuse(error, typed if argument else "")
        self.chat.redraw()

    @work
    async def _start(self) -> None:
        try:
            if self._client:
                await self._use_server(self._client)
            elif self._options.model:
                await self.chat.connect(LocalClient(self._options))
            else:
                await self._load_last_or_ask()
        except USER_ERRORS as error:
            self.exit(error)

    async def _use_server(self, client: Client) -> None:
        session, names = self.chat.session, drafter_names(self._options.draft)
        await self.chat.connect(client)
        if info := session.info:
            if missing := [name for name in names or () if name not in info.drafters]:
                raise not_on_server(missing[0], info)
            if (context := self._options.context) not in (None, info.context):
                raise LocalspecError(
                    f"The server's context is {info.context:,} tokens, not {context:,}.\n"
                    "Leave out -c, or load a model beside the server with --local."
                )

    async def _load_last_or_ask(self) -> None:
        known = filter(None, (self.chat.session.conversation.setup.model, preferences.recall("model")))
        if not (last := next(filter(is_on_disk, known), None)):
            self._run_command("model")
            return
        try:
            await self.chat.connect(LocalClient(replace(self._options, model=last)))
        except USER_ERRORS as error:
            self.chat.say(f"{describe_error(error)}\nTo choose another model: /model", error=True)

    @work
    async def _read_history(self) -> None:
        earlier = await asyncio.to_thread(_earlier_messages)
        self.chat.box.sent[:0] = [text for text in earlier if text not in self.chat.box.sent]


def _earlier_messages() -> list[str]:
    """Taken from the conversations, so that deleting one also takes it out of the history. The oldest first."""
    texts: list[str] = []
    for path in saved_paths()[:_CONVERSATIONS_IN_HISTORY]:
        with suppress(LocalspecError):  # /chats reports an unreadable one
            texts += [question.text for question in reversed(read_without_images(path).questions)]
    return list(dict.fromkeys(texts))[::-1]
