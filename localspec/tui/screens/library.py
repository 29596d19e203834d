"""The saved conversations: search, resume, export, delete."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, OptionList

from localspec.conversations.export import export
from localspec.conversations.store import Saved, delete, read_without_images, saved_paths
from localspec.errors import USER_ERRORS, LocalspecError
from localspec.tui.screens.dialogs import Dialog, confirmed, one_line, plain
from localspec.tui.wording import counted, describe_error, printable

_MOST_ROWS = 300
_LEAD = 24  # characters of a line before its match


@dataclass(frozen=True)
class _Entry:
    path: Path
    title: str
    row: Text
    lines: list[str]
    folded: str  # the same lines, casefolded

    def with_match(self, words: list[str]) -> Text:
        """The row, and under it the line that has the longest of the words."""
        if not words:
            return self.row
        found = self.folded.index(max(words, key=len))
        line, column = self.lines[self.folded.count("\n", 0, found)], found - self.folded.rfind("\n", 0, found) - 1
        start = max(column - _LEAD, 0)
        excerpt = one_line("…" * bool(start) + line[start:])
        excerpt.highlight_words(words, "bold underline", case_sensitive=False)
        return Text.assemble(self.row, "\n    ", excerpt)


class Library(Dialog[Path]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move('cursor_up')"),
        Binding("down", "move('cursor_down')"),
        Binding("pageup", "move('page_up')"),
        Binding("pagedown", "move('page_down')"),
        Binding("ctrl+d", "delete", priority=True),
        Binding("ctrl+e", "export", priority=True),
    ]

    def __init__(self, words: str = "") -> None:
        super().__init__()
        self._search = Input(words, placeholder="Search every message", compact=True, select_on_focus=False)
        self._list = OptionList()
        self._list.can_focus = False
        self._note = plain("Reading…", "note")
        self._entries: list[_Entry] = []
        self.shown: list[_Entry] | None = None

    def compose(self) -> ComposeResult:
        keys = "Enter resume · ^E export · ^D delete · Esc back"
        yield self.frame("Conversations", keys, self._search, self._list, self._note)

    @work
    async def on_mount(self) -> None:
        self._entries = await asyncio.to_thread(lambda: list(map(_read_entry, saved_paths())))
        self._filter()

    def on_input_changed(self) -> None:
        if self.shown is not None:
            self._filter()

    def on_input_submitted(self) -> None:
        self._list.action_select()

    def on_option_list_option_selected(self) -> None:
        if entry := self._chosen():
            self.dismiss(entry.path)

    def action_move(self, how: str) -> None:
        getattr(self._list, f"action_{how}")()

    @work
    async def action_export(self) -> None:
        if entry := self._chosen():
            self._say("Exporting…")
            try:
                written = await asyncio.to_thread(lambda: export(Saved.open(entry.path).conversation, Path()))
                self._say(f"Exported to {written}")
            except USER_ERRORS as error:
                self._say(describe_error(error))

    @work
    async def action_delete(self) -> None:
        cached = "Its text may stay in the prefix cache for two weeks, or until: localspec cache clear"
        if (entry := self._chosen()) and await confirmed(self.app, f"Delete “{entry.title}”?\n{cached}"):
            try:
                delete(entry.path)
            except OSError as error:
                self._say(describe_error(error))
                return
            self._entries.remove(entry)
            self._filter()

    def _chosen(self) -> _Entry | None:
        return None if not self.shown or self._list.highlighted is None else self.shown[self._list.highlighted]

    def _filter(self) -> None:
        words = self._search.value.casefold().split()
        found = [entry for entry in self._entries if all(word in entry.folded for word in words)]
        self.shown = found[:_MOST_ROWS]
        self._list.set_options(entry.with_match(words) for entry in self.shown)
        self._list.highlighted = 0 if found else None
        total = counted(len(self._entries), "conversation")
        self._say(total if len(self.shown) == len(self._entries) else f"{len(self.shown)} of {total}")

    def _say(self, text: str) -> None:
        self._note.update(printable(text))


def _read_entry(path: Path) -> _Entry:
    """A file that cannot be read is listed too: choosing it shows the error, and it can be deleted."""
    try:
        conversation, changed = read_without_images(path), time.localtime(path.stat().st_mtime)
    except (LocalspecError, OSError):
        return _Entry(path, path.name, one_line(f"Unreadable: {path.name}"), [path.name], path.name.casefold())
    details = f"{time.strftime('%Y-%m-%d %H:%M', changed)} {counted(len(conversation.turns), 'turn'):>9}  "
    row = Text.assemble((details, "dim"), one_line(conversation.title))
    text = conversation.searchable_text()
    return _Entry(path, conversation.title, row, text.split("\n"), text.casefold())
