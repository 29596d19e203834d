"""Small screens that ask one thing."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from rich.table import Table
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import OptionList, Static

from localspec.tui.wording import printable

T = TypeVar("T")


class Dialog(ModalScreen[T | None]):
    """Esc gives None."""

    CSS_PATH = "dialogs.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,ctrl+c", "dismiss", priority=True)]

    def frame(self, title: str, keys: str, *children: Widget) -> Vertical:
        frame = Vertical(*children, classes="frame")
        frame.border_title, frame.border_subtitle = title, keys
        return frame


def plain(text: str, classes: str = "") -> Static:
    return Static(printable(text), markup=False, classes=classes)


def one_line(text: str) -> Text:
    return Text(" ".join(printable(text[:400]).split()))


class Confirm(Dialog[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "dismiss(True)"), Binding("n", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        yield self.frame("Are you sure?", "Y yes · N no", plain(self.question))


async def confirmed(app: App[Any], question: str) -> bool:
    """Only a worker may ask."""
    answer = await app.push_screen_wait(Confirm(question))
    return bool(answer)


class Choose(Dialog[int]):
    def __init__(self, title: str, choices: Sequence[str], first: int = 0) -> None:
        super().__init__()
        self._title = title
        self._list = OptionList(*map(one_line, choices))
        self._first = first

    def compose(self) -> ComposeResult:
        yield self.frame(self._title, "Enter choose · Esc back", self._list)

    def on_mount(self) -> None:
        self._list.highlighted = self._first
        self.call_after_refresh(self._list.scroll_to_highlight)

    def on_option_list_option_selected(self, chosen: OptionList.OptionSelected) -> None:
        self.dismiss(chosen.option_index)


class Sheet(Dialog[None]):
    """Sections of names and values, to read."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("f1,q", "dismiss")]

    def __init__(self, title: str, sections: Mapping[str, Sequence[tuple[str, str]]], accent: str) -> None:
        super().__init__()
        self._title, self._table = title, Table.grid(padding=(0, 2))
        self._table.add_column(no_wrap=True)
        for heading, rows in sections.items():
            self._table.add_row(Text(f"\n{heading}" if self._table.rows else heading, "bold"))
            for name, meaning in rows:
                self._table.add_row(Text(name, accent), Text(meaning))

    def compose(self) -> ComposeResult:
        yield self.frame(self._title, "↑↓ scroll · Esc back", VerticalScroll(Static(self._table)))
