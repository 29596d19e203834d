"""What each command does. A method takes the command's argument, and raises LocalspecError to refuse."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase

from localspec.conversations.attachments import read_attachments, typed_path
from localspec.conversations.export import export
from localspec.conversations.forks import fork
from localspec.conversations.records import TITLE_LENGTH, Conversation, Setup
from localspec.conversations.store import Chosen, Saved
from localspec.engine.events import ModelSummary
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.files.suggestions import suggest
from localspec.hub.installed import is_installed
from localspec.text.formats.choice import knows_thinking
from localspec.text.parts import EFFORTS
from localspec.tui import attaching, hints, preferences
from localspec.tui.client import LocalClient
from localspec.tui.commands import COMMANDS, OTHER_KEYS
from localspec.tui.desktop import edit_text
from localspec.tui.rendering.look import DARK, LIGHT
from localspec.tui.rendering.markdown import code_blocks
from localspec.tui.screens.chat import ChatScreen
from localspec.tui.screens.dialogs import Choose, Dialog, Sheet, T, confirmed, one_line
from localspec.tui.screens.library import Library
from localspec.tui.screens.picker import Picker, download_question, try_fit
from localspec.tui.server_client import ServerClient
from localspec.tui.settings import describe_given, describe_settings, drafter_names, with_flags, with_setting
from localspec.tui.stats import conversation_stats
from localspec.tui.wording import counted


class DismissedError(Exception):
    """The user left a dialog without choosing, which ends the command."""


class Actions:
    def __init__(self, screen: ChatScreen, options: EngineOptions) -> None:
        self._options = options
        self._screen, self._session, self._transcript = screen, screen.session, screen.transcript

    async def origins(self, _: str) -> None:
        self._transcript.restyle(origins=not self._transcript.look.origins)

    async def thinking(self, _: str) -> None:
        self._transcript.restyle(thinking=not self._transcript.look.thinking)

    async def panel(self, _: str) -> None:
        self._screen.fold_panel(not self._screen.has_class("folded"))

    async def theme(self, _: str) -> None:
        palette = LIGHT if self._transcript.look.palette == DARK else DARK
        self._screen.app.theme = palette.name
        self._transcript.restyle(palette=palette)
        preferences.remember("theme", palette.name)

    async def help(self, _: str) -> None:
        keys = [(command.key.title(), command.meaning) for command in COMMANDS.values() if command.key]
        commands = [(command.usage, command.meaning) for command in COMMANDS.values()]
        sections: dict[str, Sequence[tuple[str, str]]] = {"Keys": [*OTHER_KEYS, *keys], "Commands": commands}
        await self._screen.app.push_screen(Sheet("Help", sections, self._transcript.look.palette.accent))

    async def stats(self, _: str) -> None:
        self._turn("")
        sections = conversation_stats(self._session.conversation)
        await self._screen.app.push_screen(Sheet("This conversation", sections, self._transcript.look.palette.accent))

    async def quit(self, _: str) -> None:
        self._screen.app.exit()

    async def new(self, _: str) -> None:
        setup = self._session.conversation.setup
        self._screen.open(Saved(Conversation(Setup(system=setup.system, settings=setup.settings))))

    async def rename(self, title: str) -> None:
        conversation = self._session.conversation
        if not title:
            self._screen.box.borrow(f"/rename {conversation.title}")
            return
        if len(title := one_line(title).plain) > TITLE_LENGTH:
            raise LocalspecError(f"A title has at most {TITLE_LENGTH} characters.")
        self._session.record(replace(conversation.setup, title=title))
        self._screen.say(f"This conversation is now “{conversation.title}”.")

    async def chats(self, words: str) -> None:
        path = await self._screen.app.push_screen_wait(Library(one_line(words).plain))
        if path and path != self._session.saved.path:
            saved, local = await asyncio.to_thread(Saved.open, path), not isinstance(self._session.client, ServerClient)
            self._screen.open(with_flags(saved, self._session.flags, self._options, local=local))
        elif self._session.saved.path and not self._session.saved.path.exists():
            await self.new("")

    async def export(self, path: str) -> None:
        self._turn("")
        conversation, live = self._session.conversation, self._session.live
        copy = replace(conversation, turns=[*conversation.turns])  # it may go on meanwhile
        self._screen.flash("Exporting…")
        try:
            written = await asyncio.to_thread(export, copy, typed_path(path))
        finally:
            self._screen.flash("")
        self._screen.say(f"Exported to {written}{', without the reply under way' if live else ''}")

    async def retry(self, _: str) -> None:
        self._screen.require_idle()
        self._screen.ask(self._session.conversation.turns[self._turn("")].question, retry=True)

    async def continue_(self, _: str) -> None:
        self._screen.require_idle()
        turn = self._session.conversation.turns[self._turn("")]
        if turn.reply.ending == "stop":
            raise LocalspecError("The last reply is complete. Send a message, or get another with Ctrl+R.")
        if turn.reply.model not in ("", name := self._info().name):
            raise LocalspecError(f"{turn.reply.model} began that reply. Go back to it, or have {name} /retry.")
        self._screen.ask(turn.question, retry=True, begun=turn.reply)

    async def version(self, number: str) -> None:
        self._screen.require_idle()
        turn = self._session.conversation.turns[self._turn("")]
        if (count := len(turn.versions)) == 1:
            raise LocalspecError("The last reply has one version. Ctrl+R gets another.")
        self._session.record(Chosen(_index(number, count, "version") if number else (len(turn.earlier) - 1) % count))
        self._screen.show_conversation()

    async def edit(self, number: str) -> None:
        self._screen.require_idle()
        turns, index = self._session.conversation.turns, self._turn(number)
        if not number and len(turns) > 1:
            titles = [f"{count}. {turn.question.text}" for count, turn in enumerate(turns, 1)]
            index = await self._ask(Choose("Edit which message?", titles, index))
        self._screen.start_edit(await self._forked(index))

    async def fork(self, number: str) -> None:
        self._screen.require_idle()
        saved = Saved(await self._forked(self._turn(number) + 1))
        saved.write_copy()
        self._screen.open(saved)
        self._screen.say(f"This is “{saved.conversation.title}”. The original is kept: Ctrl+L lists both.")

    async def trim(self, _: str) -> None:
        self._screen.require_idle()
        conversation = self._session.conversation
        if not (seen := len(conversation.turns) - conversation.setup.trimmed):
            raise LocalspecError("The model sees no earlier turn. Shorten the message, or start with a larger -c.")
        self._session.record(replace(conversation.setup, trimmed=conversation.setup.trimmed + (seen + 1) // 2))
        self._screen.show_conversation()
        self._screen.say(f"The model now sees only the last {counted(seen // 2, 'turn')}. All stay saved.")

    async def copy(self, number: str) -> None:
        self._screen.copy_text(self._session.conversation.turns[self._turn(number)].reply.answer, "the reply")

    async def code(self, number: str) -> None:
        blocks = await asyncio.to_thread(code_blocks, self._session.conversation.turns[self._turn("")].reply.answer)
        if not blocks:
            raise LocalspecError("The last reply has no code block.")
        index = _index(number, len(blocks), "code block")
        if not number and len(blocks) > 1:
            titles = [f"{count}. {block}" for count, block in enumerate(blocks, 1)]
            index = await self._ask(Choose("Copy which block?", titles))
        self._screen.copy_text(blocks[index], "the code")

    async def attach(self, typed: str) -> None:
        screen = self._screen
        async with screen.holding_messages():
            files, left_out = await asyncio.to_thread(read_attachments, typed)
            screen.attachments = [*(each for each in screen.attachments if each not in files), *files]
        unseen = await screen.count_attachments()
        lines = [attaching.describe_files([each for each in screen.attachments if each in files])]
        lines += [f"Left out {counted(len(left_out), 'file')}: {'; '.join(left_out[:3])}."] if left_out else []
        if text := "\n".join(filter(None, lines)):
            screen.say(text)
        if unseen:
            screen.say(hints.for_unseen(unseen), error=True)
        totals, info = self._session.figures.totals, self._session.info
        used = 0 if self._session.conversation.setup.trimmed else totals.prompt + totals.tokens
        if info and (blame := attaching.blame(screen.attachments, used, info.context)):
            screen.say(blame, error=True)

    async def detach(self, name: str) -> None:
        files, patterns = self._screen.attachments, (name or "*", f"*/{name}", f"{name.rstrip('/')}/*")
        kept = [file for file in files if file.name != name and not any(fnmatchcase(file.name, p) for p in patterns)]
        if name and kept == files:
            raise LocalspecError(f"{name} is not attached. {suggest(name, [file.name for file in files])}")
        self._screen.attachments = kept

    async def editor(self, _: str) -> None:
        app, box = self._screen.app, self._screen.box
        failure = None
        # A load or a reply goes on meanwhile, so the loop must keep running, with nothing drawn.
        with app.batch_update(), nullcontext() if app.is_headless else app.suspend():
            try:
                box.set_text(await asyncio.to_thread(edit_text, box.message))
            except (LocalspecError, OSError) as error:
                failure = error  # raised in here, it would leave the screen suspended
        if failure:
            raise failure

    async def system(self, text: str) -> None:
        setup = self._session.conversation.setup
        if not text:
            self._screen.box.borrow(f"/system {setup.system or ''}")
            return
        self._session.record(replace(setup, system=None if text.lower() == "none" else text))
        self._screen.say("There is now no system prompt." if text.lower() == "none" else f"System prompt: {text}")

    async def set(self, argument: str) -> None:
        if not argument:
            self._screen.say(describe_settings(self._session.settings, self._session.info))
            return
        settings, info = with_setting(self._session.settings, argument), self._session.info
        if settings.draft_len and info and not info.drafters:
            raise LocalspecError("A draft length needs a drafter, and none is loaded. Load them with /draft lookup.")
        self._session.settings = settings
        self._screen.say(f"Set: {describe_given(settings) or 'nothing'}.")

    async def effort(self, level: str) -> None:
        info, levels = self._info(), ["default", "none", *EFFORTS]
        if not knows_thinking(info.chat_template):
            raise LocalspecError(f"{info.name} does not think, so it has no effort to set.")
        if not level:
            current = levels.index(self._session.settings.effort or "default")
            level = levels[await self._ask(Choose("Thinking effort", levels, current))]
        if (level := level.lower()) not in levels:
            raise LocalspecError(f"There is no effort {level}. {suggest(level, levels)}")
        self._session.settings = replace(self._session.settings, effort=None if level == "default" else level)
        self._screen.say(f"Thinking effort: {level}.")

    async def draft(self, argument: str) -> None:
        """`auto` also hands the length back to the policy."""
        wanted, _, length = argument.rpartition(" ")
        if not length.isdecimal():
            wanted, length = argument, "auto" if argument == "auto" and self._is_length_fixed() else ""
        if length:
            with_setting(self._session.settings, f"draft_len {length}")  # refuses it before any reload
        if wanted or not length:
            await self._draft_with(wanted.strip())
        if length:
            await self.set(f"draft_len {length}")

    def _is_length_fixed(self) -> bool:
        own = self._session.settings.draft_len
        return isinstance(self._info().draft_len if own is None else own, int)

    async def _draft_with(self, wanted: str) -> None:
        info, client = self._info(), self._session.client
        if not wanted:
            choices = ["auto", "none", *info.drafters]
            wanted = choices[await self._ask(Choose("Draft with", choices))]
        names = drafter_names(wanted)
        if missing := [name for name in names or () if name not in info.drafters]:
            if not isinstance(client, LocalClient):
                raise not_on_server(missing[0], info)
            self._screen.require_idle()
            await self._screen.connect(LocalClient(replace(client.options, draft=wanted)))
            self._session.settings = replace(self._session.settings, drafters=self._info().drafters)
            return
        self._session.settings = replace(self._session.settings, drafters=names)
        self._screen.say(f"Drafters: {', '.join(info.drafters if names is None else names) or 'none'}.")

    async def model(self, name: str) -> None:
        self._screen.require_idle()
        if isinstance(client := self._session.client, ServerClient):
            if not name:
                served = await client.models()
                name = served[await self._ask(Choose("The server's models", served))]
            await self._screen.connect(ServerClient(client.server, name))
        else:
            await self._load_here(name)

    async def local(self, _: str) -> None:
        self._screen.require_idle()
        if not isinstance(self._session.client, ServerClient):
            raise LocalspecError("This chat is not using a server.")
        info = self._session.info
        await self._load_here("" if info is None else await asyncio.to_thread(_local_name, info))

    async def _load_here(self, name: str) -> None:
        app, options = self._screen.app, self._options
        if options.model:
            options = options.for_another_model()
        if not name:
            name = await self._ask(Picker(options))
        else:
            name = str(path) if (path := typed_path(name)).is_absolute() else name  # as a dropped file is pasted
            fit = await asyncio.to_thread(try_fit, replace(options, model=name))
            if isinstance(fit, str):
                raise LocalspecError(fit)
            if (question := download_question(name, fit)) and not await confirmed(app, question):
                return
        await self._screen.connect(LocalClient(replace(options, model=name)))

    async def _forked(self, turns: int) -> Conversation:
        forked = await asyncio.to_thread(fork, self._session.conversation, turns)
        self._screen.require_idle()  # a message may have been sent meanwhile
        return forked

    async def _ask(self, dialog: Dialog[T]) -> T:
        if (answer := await self._screen.app.push_screen_wait(dialog)) is None:
            raise DismissedError
        return answer

    def _info(self) -> ModelSummary:
        if self._session.info is None:
            raise LocalspecError("No model is loaded yet.")
        return self._session.info

    def _turn(self, number: str) -> int:
        if not (turns := self._session.conversation.turns):
            raise LocalspecError("There is no reply yet.")
        return _index(number, len(turns), "turn")


def not_on_server(drafter: str, info: ModelSummary) -> LocalspecError:
    return LocalspecError(
        f"The server has no drafter {drafter}. It has: {', '.join(info.drafters) or 'none'}.\n"
        "To load others, start the chat with --local."
    )


def _local_name(info: ModelSummary) -> str:
    return info.name if is_installed(info.name) else str(info.path) if info.path.is_file() else ""


def _index(number: str, count: int, noun: str) -> int:
    """Of the last, if there is no number."""
    if number and not (number.isdecimal() and len(number) < 10 and 1 <= int(number) <= count):
        raise LocalspecError(f"There is no {noun} {number}. Give a number from 1 to {count}.")
    return int(number or count) - 1
