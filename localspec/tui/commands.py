"""The table of commands, from which come the slash commands, their keys, the palette and the help."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.files.suggestions import suggest
from localspec.hub.catalogue import load_catalogue
from localspec.hub.sampler_settings import SAMPLER_SETTINGS
from localspec.hub.side_files import is_drafter
from localspec.hub.sources import is_gguf_name
from localspec.tui import preferences

SETTINGS = (*SAMPLER_SETTINGS, "max_tokens", "draft_len")


@dataclass(frozen=True)
class Command:
    name: str  # also that of its method in Actions, with an underscore after a keyword
    argument: str  # in brackets if it is optional
    meaning: str
    key: str = ""

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.argument}".rstrip()

    @property
    def needs_argument(self) -> bool:
        return bool(self.argument) and not self.argument.startswith("[")

    @property
    def described(self) -> str:
        return f"{self.meaning} ({self.key.title()})" if self.key else self.meaning


COMMANDS = {
    command.name: command
    for command in (
        Command("origins", "", "Colour each token by where it came from", "ctrl+o"),
        Command("thinking", "", "Fold or unfold the thinking", "ctrl+t"),
        Command("panel", "", "Fold or unfold the figures", "f2"),
        Command("stats", "", "Show the figures of the whole conversation"),
        Command("retry", "", "Get another version of the last reply", "ctrl+r"),
        Command("version", "[N]", "Go to the version before, or to version N", "f3"),
        Command("continue", "", "Go on with a reply that was stopped or cut off"),
        Command("edit", "[N]", "Change message N, in a fork"),
        Command("fork", "[N]", "Go on in a copy, after reply N"),
        Command("copy", "[N]", "Copy the last reply, or reply N", "ctrl+y"),
        Command("code", "[N]", "Copy a code block of the last reply", "ctrl+b"),
        Command("attach", "PATH", "Add a file, image, folder or glob to the message"),
        Command("detach", "[NAME]", "Take attached files off again"),
        Command("editor", "", "Write the message in $EDITOR", "ctrl+g"),
        Command("system", "[TEXT]", "Set the system prompt; none removes it"),
        Command("set", "[NAME VALUE]", "Show or change the sampler and the draft length"),
        Command("effort", "[LEVEL]", "Choose how much the model thinks"),
        Command("draft", "[LIST] [N]", "Choose the drafters, or their length"),
        Command("model", "[NAME]", "Go on with another model"),
        Command("local", "", "Leave the server, and load the model here"),
        Command("trim", "", "Hide the older half from the model, to make room"),
        Command("new", "", "Start a new conversation", "ctrl+n"),
        Command("rename", "[TITLE]", "Change this conversation's title"),
        Command("chats", "[WORDS]", "Search, resume or delete conversations", "ctrl+l"),
        Command("export", "[PATH]", "Write this conversation as Markdown"),
        Command("theme", "", "Switch between dark and light"),
        Command("help", "", "Show the keys and commands", "f1"),
        Command("quit", "", "Quit", "ctrl+q"),
    )
}

OTHER_KEYS = (
    ("Enter", "Send. A pasted line break never does"),
    ("Ctrl+J", "New line; also Shift+Enter, in some terminals"),
    ("Up, Down", "Earlier messages"),
    ("Tab", "Complete a command or a path"),
    ("Esc", "Stop the reply, or give up an edit"),
    ("PgUp, PgDn", "Scroll; Ctrl+End goes back to the end"),
    ("Ctrl+P", "The command palette"),
    ("Ctrl+C", "Copy the selection, else stop, else clear, else quit"),
)


def parse(text: str) -> tuple[Command, str] | None:
    """None for a message. One that starts with a path or a comment is no command."""
    if not (found := re.fullmatch(r"/([A-Za-z]+)(?:\s+(.*))?", text, re.DOTALL)):
        return None
    name, argument = found[1].lower(), (found[2] or "").strip()
    if not (command := COMMANDS.get(name)):
        advice = suggest(f"/{name}", (f"/{known}" for known in COMMANDS))
        raise LocalspecError(f"There is no command /{name}. {advice}\nTo send it as a message, start with a space.")
    if (argument and not command.argument) or (command.needs_argument and not argument):
        raise LocalspecError(f"Write it as: {command.usage}")
    return command, argument


def completions(text: str) -> list[str]:
    """Whole lines that `text` may become."""
    if not text.startswith("/") or "\n" in text:
        return []
    name, space, argument = text.partition(" ")
    if not space:
        lines = [f"/{command.name}{' ' * bool(command.argument)}" for command in COMMANDS.values()]
    elif name in ("/attach", "/export"):
        lines = [f"{name} {path}" for path in _paths(argument)]
    elif name == "/model":
        return [f"{name} {model}" for model in _models(argument)]
    else:
        lines = [f"/set {setting} " for setting in SETTINGS]
    return [line for line in lines if line.startswith(text)]


def complete(text: str) -> str:
    found = completions(text)
    common = os.path.commonprefix(found)  # noqa: RUF071 (by characters is meant)
    return common if len(found) == 1 or common.startswith(text) else text


def _models(typed: str) -> list[str]:
    """Names and paths. A file that was used before is also found by the start of its name."""
    home, names = f"{Path.home()}/", list[str]()
    with suppress(LocalspecError):  # loading reports it
        names = [name for name, entry in load_catalogue().entries.items() if not is_drafter(entry.source)]
    used = [f"~/{path.removeprefix(home)}" if path.startswith(home) else path for path in preferences.model_paths()]
    files = [path for path in _paths(typed) if typed and (path.endswith("/") or is_gguf_name(path))]
    found = [each for each in dict.fromkeys([*used, *names, *files]) if each.startswith(typed)]
    return found or [path for path in used if Path(path).name.lower().startswith(typed.lower())]


def _paths(typed: str) -> list[str]:
    folder, slash, start = typed.rpartition("/")
    with suppress(OSError, RuntimeError), os.scandir(Path(folder + slash).expanduser()) as entries:
        found = (entry for entry in entries if entry.name.startswith(start) and (start or entry.name[0] != "."))
        return sorted(f"{folder}{slash}{entry.name}{'/' * entry.is_dir()}" for entry in found)
    return []
