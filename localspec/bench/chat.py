"""Times the chat from outside, through a pseudo-terminal.

The chat runs in a child process, on a long conversation and a scripted stream. Words in the stream carry the
time at which they were due, and each key is timed until its effect is written to the terminal.
"""

import asyncio
import fcntl
import itertools
import os
import pty
import random
import re
import select
import struct
import subprocess
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from localspec.bench.command import COMMAND, PYTHON
from localspec.conversations.records import Conversation, Question, Reply, Turn
from localspec.conversations.store import Saved, saved_paths
from localspec.engine.events import ModelSummary, Part, Progress, Round, Started, Token
from localspec.engine.requests import Chat, EngineOptions, Request
from localspec.tui.client import FinishReason, Receive

TURNS, EXPORTED_TURNS = 200, 2000
PASTED_CHARACTERS = 1_000_000
TOKENS_A_SECOND = 400
TOKENS_A_ROUND = 4
KEY_LIMIT_MS, LAG_LIMIT_MS, HELP_LIMIT_MS = 50, 250, 300

_STAMP = re.compile(rb"T(\d+)Z")
_PROSE = "A *drafter* guesses some words, and the **target** checks them all in `one` pass, STAMP as you see. " * 5
_CODE = '    total = add(total, "STAMP", 42)  # and so on\n'
_SECTION = f"## A heading\n\n{_PROSE}\n\n" + "- an item STAMP of a list\n" * 6 + "\n```python\n{}```\n\n"


@dataclass(frozen=True)
class _Stream:
    """The opening and `count` units are there at once. More units follow at the stream's pace."""

    opening: str
    unit: str
    count: int
    kind: Literal["content", "thinking"] = "content"


_STREAMS = {
    "mixed": _Stream("", _SECTION.format(_CODE * 120), 0),
    "table": _Stream("| A | B | C | D |\n|---|---|---|---|\n", "| a row | **STAMP** | `42` | and so on |\n", 1000),
    "code": _Stream("```python\n", _CODE, 5000),
    "paragraph": _Stream("", _PROSE, 400),
    "line": _Stream("```json\n", '{"at":"STAMP","n":[1,2]}, ', 8000),
    "list": _Stream("- a list\n", "  - an *item* STAMP of it\n", 5000),
    "thinking": _Stream("", f"{_PROSE}\n\n", 400, "thinking"),
}
CASES = (*_STREAMS, "paste", "export")


def _now_ms() -> float:
    return 1000 * time.monotonic()


class _ScriptedClient:
    stall = None
    model = "scripted"

    def __init__(self, stream: _Stream) -> None:
        self._script = stream

    async def load(self, report: Callable[[Progress], None]) -> ModelSummary:
        return ModelSummary(self.model, Path(), "none", 0, 131072, ("mtp",))

    async def generate(self, request: Request, receive: Receive, stop: asyncio.Event) -> FinishReason:
        threading.Thread(target=self._stream, args=(receive, stop), daemon=True).start()
        await stop.wait()
        return "cancelled"

    async def count_tokens(self, text: str) -> int:
        return len(text.split())

    async def count_prompt(self, chat: Chat) -> int:
        return len(chat.messages)

    def close(self) -> None:
        pass

    def _stream(self, receive: Receive, stop: asyncio.Event) -> None:
        receive(Started(100_000, 99_000, 0.0))
        script, seconds = self._script, TOKENS_A_ROUND / TOKENS_A_SECOND

        def say(pieces: list[str]) -> None:
            tokens = tuple(Token(0, piece.encode(), 0.0, "answer", ()) for piece in pieces)
            parts, drafted = (Part(script.kind, "".join(pieces)),), random.randint(3, 7)
            receive(Round("", (0,) * len(tokens), "mtp", drafted, len(tokens) - 1, seconds, parts, tokens, seconds))

        say([script.opening + script.unit.replace("STAMP", "earlier") * script.count])
        words, due = itertools.cycle(re.findall(r"\s*\S+\s*", script.unit)), _now_ms()
        while not stop.is_set():
            due += 1000 * seconds
            time.sleep(max(due - _now_ms(), 0) / 1000)
            say([word.replace("STAMP", f"T{due:.0f}Z") for word in itertools.islice(words, TOKENS_A_ROUND)])


def _run_chat(case: str) -> None:
    from localspec.tui.app import ChatApp

    answer = _SECTION.format(_CODE * 15).replace("STAMP", "here")
    count = EXPORTED_TURNS if case == "export" else TURNS
    turns = [Turn(Question(f"Question {n}"), Reply(f"{n}. {answer}", ending="stop")) for n in range(count)]
    Saved(Conversation(turns=turns)).write_copy()
    client = _ScriptedClient(_STREAMS.get(case, _STREAMS["mixed"]))
    ChatApp(EngineOptions(""), Request(""), Saved.open(saved_paths()[0]), client).run()


class _Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._newest = 0
        self._pauses = random.Random(0)
        self._letters = map(chr, itertools.count(0x4E00))  # each is new to the screen
        self.lags: list[float] = []
        self.exported = False

    def send(self, keys: str) -> None:
        data = memoryview(keys.encode())
        while data:
            if select.select([], [self._descriptor], [], 0.01)[1]:
                data = data[os.write(self._descriptor, data[:1024]) :]
            else:
                self.watch(0)

    def press(self, keys: str, effect: str) -> float:
        """Milliseconds from the last of the keys until `effect` is on screen."""
        self.send(keys)
        start = _now_ms()
        if not self.watch(60, effect):
            raise SystemExit(f"The chat never showed {effect!r}.")
        return _now_ms() - start

    def timed(self, keys: str, effect: str) -> float:
        self.watch(self._pauses.uniform(0.05, 0.15))
        return self.press(keys, effect)

    def typed(self, after: str = "") -> float:
        letter = next(self._letters)
        return self.timed(after + letter, letter)

    def typing(self, seconds: float) -> list[float]:
        times, end = [self.typed()], time.monotonic() + seconds
        while time.monotonic() < end:
            times.append(self.typed())
        return times

    def watch(self, seconds: float, effect: str | None = None) -> bool:
        deadline, seen = time.monotonic() + seconds, b""
        while select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
            seen = seen[-32:] + os.read(self._descriptor, 1 << 16)
            for stamp in map(int, _STAMP.findall(seen)):
                if stamp > self._newest:
                    self._newest = stamp
                    self.lags.append(_now_ms() - stamp)
            self.exported |= b"Exported to" in seen
            if effect and effect.encode() in seen:
                return True
        return False


@contextmanager
def _chat(case: str, columns: int, rows: int) -> Iterator[_Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    command = [*PYTHON, "-c", f"from localspec.bench.chat import _run_chat; _run_chat({case!r})"]
    with tempfile.TemporaryDirectory() as data:
        variables = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        variables |= {"XDG_DATA_HOME": data, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
        child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables, cwd=data)
        os.close(theirs)
        try:
            terminal = _Terminal(ours)
            terminal.press("", "scripted")
            yield terminal
        finally:
            child.kill()
            child.wait()
            os.close(ours)


def time_chat(case: str, columns: int, rows: int, seconds: float) -> dict[str, list[float]]:
    """Milliseconds. `seconds` is for typing, and sets how often the other keys are pressed."""
    with _chat(case, columns, rows) as terminal:
        drive = {"paste": _paste, "export": _export}.get(case, _read_along)
        return drive(terminal, seconds)


def _read_along(terminal: _Terminal, seconds: float) -> dict[str, list[float]]:
    terminal.press("Go on\r", "stop")
    typing = terminal.typing(seconds)
    lags, scrolling, colouring = list(terminal.lags), [], []
    for _ in range(max(1, round(seconds))):
        scrolling.append(terminal.timed("\x1b[5~", "More below"))
        terminal.timed("\x1b[1;5F", "Z")
        colouring.append(terminal.timed("\x0f", " mtp \x1b"))
        terminal.press("\x0f", "Z")
    stopping = [terminal.timed("\x03", "stopped")]
    return {"text's lag": lags, "typing": typing, "Page Up": scrolling, "Ctrl+O": colouring, "stopping": stopping}


def _paste(terminal: _Terminal, seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {"the next key": [], "typing": [], "Enter": []}
    for unit in (_CODE, _PROSE):  # many lines, then one
        text = unit * (PASTED_CHARACTERS // len(unit))
        times["the next key"].append(terminal.typed(after=f"\x1b[200~{text}\x1b[201~"))
        times["typing"] += terminal.typing(seconds / 4)
        times["Enter"].append(terminal.timed("\r", "stop"))
        times["typing"] += terminal.typing(seconds / 4)
        terminal.press("\x03", "stopped")
    return times


def _export(terminal: _Terminal, seconds: float) -> dict[str, list[float]]:
    terminal.press("/export", "Markdown")
    typing, end = [terminal.typed(after="\r")], time.monotonic() + 60
    while not terminal.exported:
        if time.monotonic() > end:
            raise SystemExit("The export never ended.")
        typing.append(terminal.typed())
    return {"typing": typing}


def time_help(runs: int = 10) -> list[float]:
    times = []
    for _ in range(runs):
        start = _now_ms()
        subprocess.run([*COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
        times.append(_now_ms() - start)
    return times
