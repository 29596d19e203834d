"""Textual's driver, changed to handle large pastes and a terminal that disconnects."""

import codecs
import os
import select
import signal
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, cast

from textual import events
from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message

_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"


class InputParser:
    """A paste bypasses Textual's parser, which takes seconds for a megabyte, and turns what follows an escape in it
    into keys, Enter among them.
    """

    def __init__(self) -> None:
        self.keys = XTermParser()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._paste: list[str] | None = None
        self._tail = ""  # of what came before, as a bracket may be split between two reads

    def feed(self, data: bytes) -> Iterator[Message]:
        text = self._decoder.decode(data)
        while text:
            bracket = _PASTE_START if self._paste is None else _PASTE_END
            before, found, text = (self._tail + text).partition(bracket)
            new = (before + found)[len(self._tail) :]
            self._tail = "" if found else before[-len(bracket) :]
            if self._paste is None:
                yield from self.keys.feed(new)
                self._paste = [] if found else None
                continue
            self._paste.append(new)
            if found:
                pasted, self._paste = "".join(self._paste).removesuffix(_PASTE_END), None
                yield from (each for each in self.keys.feed(_PASTE_END) if not isinstance(each, events.Paste))
                yield events.Paste(pasted)


class _Screen:
    """An error would end Textual's writing thread, and the chat would then wait for that thread for ever."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.fileno = file, file.fileno

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._file.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._file.flush()


class TerminalDriver(LinuxDriver):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._file = cast(Any, _Screen(cast(IO[str], self._file)))

    def run_input_thread(self) -> None:
        parser = InputParser()
        while not self.exit_event.is_set():
            if select.select([self.fileno], [], [], 0.1)[0]:
                if not (data := self._read()):
                    self._loop.call_soon_threadsafe(self._app.exit, None, 128 + signal.SIGHUP)
                    return
                for message in parser.feed(data):
                    self.process_message(message)
            for message in parser.keys.tick():
                self.process_message(message)

    def _read(self) -> bytes:
        """Empty once the terminal is gone."""
        try:
            return os.read(self.fileno, 1 << 16)
        except OSError:
            return b""
