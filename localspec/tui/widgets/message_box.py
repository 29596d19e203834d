"""Where the user types."""

import re
from dataclasses import dataclass

from textual import events
from textual.message import Message
from textual.widgets import TextArea
from textual.widgets.text_area import Edit, EditResult

from localspec.tui.commands import complete
from localspec.tui.wording import counted, counted_lines, printable

# Each key costs TextArea time for all that it holds.
_MOST_CHARACTERS, _MOST_LINES = 2000, 100
_SHORTEST_FOLD = 80
_LABEL = re.compile(r"\[Text \d+: [\w ,]+; Ctrl\+G edits it\]")


class MessageBox(TextArea):
    """Enter sends. A paste arrives as one event, so its line breaks send nothing.

    A long text is folded into a label, which is deleted whole or not at all.
    """

    DEFAULT_CSS = """
    MessageBox, MessageBox:focus { height: auto; max-height: 10; border: round $accent; background: $background; }
    """

    @dataclass
    class Submitted(Message):
        text: str

    def __init__(self) -> None:
        super().__init__(placeholder="Type a message, or / for commands", highlight_cursor_line=False)
        self.cursor_blink = False  # each blink is a repaint, paid for by the engine's cores
        self.sent: list[str] = []  # the oldest first
        self._folded: dict[str, str] = {}  # by label
        self._set_aside = ""
        self._steps_back = 0
        self._unsent: dict[int, str] = {}  # what was typed at each step back, so that browsing loses nothing

    @property
    def message(self) -> str:
        return self.unfolded(self.text)

    def unfolded(self, text: str) -> str:
        return _LABEL.sub(lambda label: self._folded.get(label[0], label[0]), text)

    def edit(self, edit: Edit) -> EditResult:
        top, bottom = edit.top, edit.bottom
        if span := self._label_around(top):
            top = (top[0], span[1] if top == bottom else span[0])
        if span := self._label_around(bottom):
            bottom = (bottom[0], span[1])
        kept = self.get_text_range((0, 0), top) + self.get_text_range(bottom, self.document.end)
        text = self._fitted(edit.text, kept)
        if (text, top, bottom) != (edit.text, edit.top, edit.bottom):
            edit = Edit(text, top, bottom, maintain_selection_offset=False)
        return super().edit(edit)

    def set_text(self, text: str) -> None:
        self.replace(text, (0, 0), self.document.end, maintain_selection_offset=False)

    def borrow(self, text: str) -> None:
        """Sets aside what was typed, until `text` is sent or given up."""
        self._set_aside = self._set_aside or self.text
        self.set_text(text)

    def give_up(self) -> None:
        self.set_text(self._set_aside)
        self._set_aside = ""

    def take_back(self, text: str) -> None:
        """Restores a message that got no reply, ahead of anything typed since."""
        self.set_text(f"{text}\n{self.message}" if self.text else text)

    def on_key(self, event: events.Key) -> None:
        # Left to bindings, these keys would act out of order with the characters that arrive in the same burst.
        if event.key == "enter":
            self._submit()
        elif event.key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif event.key == "tab":
            if (completed := complete(self.text)) != self.text:
                self.set_text(completed)
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(self._steps_back + 1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(self._steps_back - 1)
        else:
            return
        event.prevent_default().stop()

    def _submit(self) -> None:
        if (text := self.message) and not text.isspace():
            self.sent = [*(earlier for earlier in self.sent if earlier != text), text]
            self._steps_back, self._unsent = 0, {}
            self.give_up()
            self.post_message(self.Submitted(text))

    def _recall(self, steps_back: int) -> None:
        if 0 <= steps_back <= len(self.sent):
            self._unsent[self._steps_back], self._steps_back = self.text, steps_back
            self.set_text(self._unsent[steps_back] if steps_back in self._unsent else self.sent[-steps_back])

    def _fitted(self, text: str, beside: str) -> str:
        """The text, cleaned, or a label for it."""
        text = printable(text.replace("\r\n", "\n").replace("\r", "\n"))
        held = beside + text
        if len(text) < _SHORTEST_FOLD or (len(held) <= _MOST_CHARACTERS and held.count("\n") < _MOST_LINES):
            return text
        text = self.unfolded(text)
        size = f"{counted_lines(text)}, {counted(len(text), 'character')}"
        label = next((label for label, known in self._folded.items() if known == text), None)
        label = label or f"[Text {len(self._folded) + 1}: {size}; Ctrl+G edits it]"
        self._folded[label] = text
        return label

    def _label_around(self, place: tuple[int, int]) -> tuple[int, int] | None:
        for label in _LABEL.finditer(self.document[place[0]]) if place[0] < self.document.line_count else ():
            if label[0] in self._folded and label.start() < place[1] < label.end():
                return label.span()
        return None
