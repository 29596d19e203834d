"""Where the user types."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from textual import events
from textual.message import Message
from textual.widgets import TextArea

from localspec.tui.wording import printable


class MessageBox(TextArea):
    """Enter sends. A paste arrives as one event, so its line breaks send nothing."""

    @dataclass
    class Submitted(Message):
        text: str

    def __init__(self, complete: Callable[[str], str]) -> None:
        super().__init__(placeholder="Type a message, or / for commands", highlight_cursor_line=False)
        self.cursor_blink = False  # each blink is a repaint, paid for by the engine's cores
        self.sent: list[str] = []  # the oldest first
        self._complete = complete
        self._set_aside = ""
        self._steps_back = 0
        self._unsent: dict[int, str] = {}  # what was typed at each step back, so that browsing loses nothing

    def set_text(self, text: str) -> None:
        self.replace(_clean(text), (0, 0), self.document.end, maintain_selection_offset=False)

    def borrow(self, text: str) -> None:
        """Sets aside what was typed, until `text` is sent or given up."""
        self._set_aside = self._set_aside or self.text
        self.set_text(text)

    def give_up(self) -> None:
        self.set_text(self._set_aside)
        self._set_aside = ""

    def take_back(self, text: str) -> None:
        """Restores a message that got no reply, ahead of anything typed since."""
        self.set_text(f"{text}\n{self.text}" if self.text else text)

    def on_key(self, event: events.Key) -> None:
        # Left to bindings, these keys would act out of order with the characters that arrive in the same burst.
        if event.key == "enter":
            self._submit()
        elif event.key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif event.key == "tab":
            if (completed := self._complete(self.text)) != self.text:
                self.set_text(completed)
        elif event.key == "up" and self.navigator.is_first_wrapped_line(self.cursor_location):
            self._recall(self._steps_back + 1)
        elif event.key == "down" and self.navigator.is_last_wrapped_line(self.cursor_location):
            self._recall(self._steps_back - 1)
        else:
            return
        event.prevent_default().stop()

    def on_paste(self, event: events.Paste) -> None:
        # Textual calls TextArea's own handler next, which inserts the cleaned text.
        event.text = _clean(event.text)

    def _submit(self) -> None:
        if text := self.text.strip() and self.text:
            self.sent = [*(earlier for earlier in self.sent if earlier != text), text]
            self._steps_back, self._unsent = 0, {}
            self.give_up()
            self.post_message(self.Submitted(text))

    def _recall(self, steps_back: int) -> None:
        if 0 <= steps_back <= len(self.sent):
            self._unsent[self._steps_back], self._steps_back = self.text, steps_back
            self.set_text(self._unsent[steps_back] if steps_back in self._unsent else self.sent[-steps_back])


def _clean(text: str) -> str:
    return printable(re.sub(r"\r\n?", "\n", text))
