"""Where the user types."""

import re
from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import TextArea

from localspec.tui.wording import printable


class MessageBox(TextArea):
    """Enter sends. A paste arrives as one event, so its line breaks send nothing."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "submit", "Send"),
        Binding("ctrl+j,shift+enter", "new_line", "New line", key_display="^j"),
    ]

    @dataclass
    class Submitted(Message):
        text: str

    def __init__(self) -> None:
        super().__init__(placeholder="Type a message", highlight_cursor_line=False)
        self.cursor_blink = False  # each blink is a repaint, paid for by the engine's cores

    def action_submit(self) -> None:
        if self.text.strip():
            self.post_message(self.Submitted(self.text))
            self.clear()

    def action_new_line(self) -> None:
        self.insert("\n")

    def take_back(self, text: str) -> None:
        """Restores a message that got no reply, ahead of anything typed since."""
        self.insert(f"{text}\n" if self.text else text, (0, 0))

    def on_key(self, event: events.Key) -> None:
        # Left to their bindings, these keys would act out of order with the characters that arrive in the same burst.
        actions = {"enter": self.action_submit, "ctrl+j": self.action_new_line, "shift+enter": self.action_new_line}
        if action := actions.get(event.key):
            event.prevent_default().stop()
            action()

    def on_paste(self, event: events.Paste) -> None:
        # Textual calls TextArea's own handler next, which inserts the cleaned text.
        event.text = printable(re.sub(r"\r\n?", "\n", event.text))
