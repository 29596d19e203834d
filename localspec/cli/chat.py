"""localspec chat"""

import os
import shutil
import signal
import sys
import termios
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from localspec.cli.completion import model_argument
from localspec.cli.options import OptionsFor, System, engine_options, option_group
from localspec.cli.output import note
from localspec.cli.reply_options import reply_options
from localspec.cli.server_options import key_option
from localspec.engine.requests import Request
from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.conversations.store import Saved
    from localspec.tui.session import Session

_IF_ABSENT = "If absent: the server's, else the last one used, else one that you pick."


@option_group("options_for", engine_options)
@option_group("settings", reply_options)
@option_group("key", key_option)
def chat(
    model: Annotated[str | None, model_argument(_IF_ABSENT)] = None,
    *,
    resume: Annotated[bool, Option("--resume", "-r", help="Go on with the latest conversation.")] = False,
    system: System = None,
    url: Annotated[str | None, Option("--url", metavar="URL", help="Use the server at this address.")] = None,
    local: Annotated[bool, Option("--local", help="Load the model here, even if a server is running.")] = False,
    key: str | None,
    settings: Request,
    options_for: OptionsFor,
) -> None:
    """Chat in the terminal, with a live acceptance rate.

    It uses a localspec server if one is running, and loads the model itself if not. In the chat, F1 shows the keys.
    """
    if local and (url is not None or key):
        raise LocalspecError("--local uses no server, so it takes no --url and no key. Leave out one or the other.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise LocalspecError("The chat needs a terminal. In a pipe or a script, use 'localspec run'.")
    if not all(termios.tcgetwinsize(sys.stdout)):  # Textual would lay the screen out again without end
        termios.tcsetwinsize(sys.stdout, shutil.get_terminal_size()[::-1])

    from localspec.cli.attaching import find_server, refuse_load_options

    options = options_for(model or "")
    if server := None if local else find_server(url, key):
        refuse_load_options(options, server)

    from localspec.cache.disk.folder import expire_hourly
    from localspec.tui.app import ENDING_SIGNALS, ChatApp
    from localspec.tui.server_client import ServerClient

    client = ServerClient(server, options.model) if server else None
    expire_hourly()
    app = ChatApp(replace(options, long_lived=True), settings, _conversation(resume, system), client)
    try:
        load_error = app.run()
    finally:
        for number in ENDING_SIGNALS:  # a second one must not cut the saving short
            signal.signal(number, signal.SIG_IGN)
        app.chat.session.end()
        _say_what_is_saved(app.chat.session)
    if load_error:
        raise load_error
    raise typer.Exit(app.return_code or int(bool(app.chat.session.unsaved)))


def _say_what_is_saved(session: "Session") -> None:
    from localspec.conversations.export import records_as_markdown

    try:
        for saved in session.unsaved:
            note(records_as_markdown(saved.unwritten))
        for saved, spare in session.unsaved.items():
            note(f"localspec: “{saved.conversation.title}” is not saved. {saved.failure}")
            copy = f"A copy is in {spare}, and the next chat saves it." if spare else "No other folder had room."
            note(f"What is missing is printed above. {copy}")
        if session.saved.path and session.saved not in session.unsaved:
            note("The conversation is saved. To go on with it: localspec chat --resume")
    except OSError:  # the terminal is gone, and Python would fail on it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _conversation(resume: bool, system: str | None) -> "Saved":
    from localspec.conversations.records import Conversation
    from localspec.conversations.spares import recover_spares
    from localspec.conversations.store import Saved, saved_paths

    notes = recover_spares()
    if resume and not saved_paths():
        raise LocalspecError("\n".join([*notes, "There is no saved conversation to resume. Leave out --resume."]))
    saved = Saved.open(saved_paths()[0]) if resume else Saved(Conversation())
    saved.notes += notes
    if system is not None:
        saved.add(replace(saved.conversation.setup, system=system))
    return saved
