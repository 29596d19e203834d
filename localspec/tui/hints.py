"""What the chat says to guide its user."""

import functools
from collections.abc import Sequence

from rich.text import Text

from localspec.conversations.records import Attached
from localspec.engine.events import PromptTooLongError
from localspec.engine.worker.client import WorkerCrashError
from localspec.errors import ContextOverflowError, ImageError
from localspec.tui.attaching import blame, tokens_of
from localspec.tui.commands import COMMANDS, completions
from localspec.tui.rendering.look import Palette
from localspec.tui.reply import LiveReply, Wait
from localspec.tui.server_client import ServerClient, ServerLostError
from localspec.tui.session import Session
from localspec.tui.widgets.blocks import Notice
from localspec.tui.widgets.status import fitted
from localspec.tui.wording import describe_error, printable

WELCOME = (
    "Conversations are saved as they go, and Ctrl+L finds them again.\n"
    "Ctrl+O shows which words of a reply a drafter guessed."
)

_MORE_ROOM = "/trim hides the older half from the model, Ctrl+N starts afresh, and a larger -c makes more room."
_WAITS: dict[Wait, str] = {
    "unanswered": "Waiting for the server to take the request…",
    "queued": "Queued: the server is busy with other requests.",
    "swapped": "Paused until other requests leave room in the server's context.",
}
_KEYS = (("F1", "help"), ("^P", "commands"), ("^O", "origins"), ("^L", "chats"), ("^Q", "quit"), ("^J", "new line"))
_KEYS_WITH_ROOM = (("^N", "new"), ("^R", "retry"), ("^Y", "copy"), ("^G", "editor"), ("F2", "panel"))


@functools.cache
def keys(palette: Palette, width: int, *, replying: bool) -> Text:
    pairs = [("Esc", "stop")] * replying + [*_KEYS, *_KEYS_WITH_ROOM]
    fields = [Text.assemble((key, f"bold {palette.accent}"), (f" {name}", palette.muted)) for key, name in pairs]
    return fitted(fields, Text("  "), width)


def for_command(typed: str, palette: Palette) -> Text | None:
    """What may follow a command that is being typed."""
    if not typed.startswith("/"):
        return None
    found, name = completions(typed), typed.split()[0]
    if len(found) > 1 or (found and " " in typed):
        start = max(typed.rfind("/"), typed.find(" ")) + 1 if " " in typed else 0
        return Text("  ".join(" ".join(printable(line[start:]).split()) for line in found[:40]), palette.muted)
    if not (command := COMMANDS.get((found[0].strip() if found else name)[1:])):
        return None
    return Text.assemble((command.usage, palette.accent), (f"  {command.described}", palette.muted))


def for_wait(session: Session) -> str | None:
    """Only a server has other clients."""
    wait = session.live and session.live.wait
    return _WAITS[wait] if wait and isinstance(session.client, ServerClient) and not session.is_loading else None


def for_unseen(error: ImageError, *, is_sent: bool = False) -> str:
    way_on = "/edit and /detach ask again without the image" if is_sent else "/detach takes the image off"
    return f"{error}\n{way_on}, and /model chooses another model."


def closing_notice(
    live: LiveReply, error: Exception | None, session: Session, attached: Sequence[Attached]
) -> Notice | None:
    """`attached` are those of a message that has come back unanswered."""
    again = "/continue" if live.begun else "Ctrl+R" if live.has_text or live.retry else "Enter"
    if isinstance(error, PromptTooLongError):
        files = () if live.retry else attached
        counts = f"it has {error.tokens:,} tokens, and the context holds {error.context:,}"
        general = f"The conversation does not fit in the context: {counts}.\n{_MORE_ROOM}"
        return Notice(blame(files, max(error.tokens - tokens_of(files), 0), error.context) or general, error=True)
    if isinstance(error, ContextOverflowError):
        return Notice(f"The conversation does not fit in the context.\n{_MORE_ROOM}", error=True)
    if isinstance(error, WorkerCrashError):
        return Notice(f"{error}\nThe conversation is kept. {again} starts the engine again.", error=True)
    if isinstance(error, ServerLostError):
        way_on = f"The conversation is kept. {again} tries again, and /local loads the model here."
        return Notice(f"{error}\n{way_on}", error=True)
    if isinstance(error, ImageError):
        return Notice(for_unseen(error, is_sent=live.retry), error=True)
    if error:
        return Notice(describe_error(error), error=True)
    if live.reply.ending == "length" and live.new_tokens == session.settings.max_tokens:
        return Notice("That is the limit set by -n. /continue goes on, and /set max_tokens default lifts it.")
    if live.reply.ending == "length" and _server_has_room(live, session):
        return Notice("That is the limit set by the server's -n. /continue goes on, and /set max_tokens N replaces it.")
    if live.reply.ending == "length":
        return Notice(f"The context is full.\n{_MORE_ROOM}", error=True)
    if live.reply.ending == "stop" and not live.has_text:
        return Notice("The model had nothing to add." if live.begun else "The model gave an empty reply.")
    return Notice("/continue goes on from there.") if live.reply.ending == "cancelled" and live.has_text else None


def _server_has_room(live: LiveReply, session: Session) -> bool:
    used = live.reply.totals.prompt + live.reply.totals.tokens
    return isinstance(session.client, ServerClient) and session.info is not None and used < session.info.context


def switch_of_model(before: str, after: str) -> list[Notice]:
    return [Notice(f"── The model is now {after}. It was {before}. ──")] if before and after and before != after else []
