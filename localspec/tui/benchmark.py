"""Times the chat from outside, through a pseudo-terminal: python -m localspec.tui.benchmark

The chat runs in a child process, on a conversation of 200 turns and a scripted stream. Words in the stream carry the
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
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from localspec.conversations.records import Conversation, Question, Reply, Turn
from localspec.conversations.store import Saved, saved_paths
from localspec.engine.events import ModelInfo, Part, Progress, Round, Started, Token
from localspec.engine.requests import EngineOptions, Request
from localspec.tui.link import Hear

TURNS = 200
TOKENS_A_SECOND = 400
TOKENS_A_ROUND = 4
KEY_LIMIT_MS, LAG_LIMIT_MS, HELP_LIMIT_MS = 50, 250, 300

_STAMP = re.compile(rb"T(\d+)Z")
_PROSE = "A *drafter* guesses some words, and the **target** checks them all in `one` pass, STAMP as you see. " * 5
_CODE = '    total = add(total, "STAMP", 42)  # and so on\n'
_SECTION = f"## A heading\n\n{_PROSE}\n\n" + "- an item STAMP of a list\n" * 6 + "\n```python\n{}```\n\n"


def _words() -> Iterator[str]:
    """Each code block is longer than the last."""
    for lines in itertools.count(20, 100):
        yield from re.findall(r"\s*\S+", _SECTION.format(_CODE * lines).rstrip())
        yield "\n\n"


def _now_ms() -> float:
    return 1000 * time.monotonic()


class _ScriptedLink:
    stall = None
    model = "scripted"

    async def load(self, report: Callable[[Progress], None]) -> ModelInfo:
        return ModelInfo(self.model, Path(), "none", 0, 131072, ("mtp",), 0, 0, 0)

    async def generate(self, request: Request, hear: Hear, stop: asyncio.Event) -> None:
        threading.Thread(target=self._stream, args=(hear, stop), daemon=True).start()
        await stop.wait()

    def close(self) -> None:
        pass

    def _stream(self, hear: Hear, stop: asyncio.Event) -> None:
        hear(Started(100_000, 99_000, 0.0))
        words, due, seconds = _words(), _now_ms(), TOKENS_A_ROUND / TOKENS_A_SECOND
        while not stop.is_set():
            due += 1000 * seconds
            time.sleep(max(due - _now_ms(), 0) / 1000)
            pieces = [word.replace("STAMP", f"T{due:.0f}Z") for word in itertools.islice(words, TOKENS_A_ROUND)]
            tokens = tuple(Token(0, piece.encode(), 0.0, "answer", ()) for piece in pieces)
            parts, drafted = (Part("content", "".join(pieces)),), random.randint(3, 7)
            hear(Round("", (0,) * len(tokens), "mtp", drafted, len(tokens) - 1, seconds, parts, tokens, seconds))


def _run_chat() -> None:
    from localspec.tui.app import ChatApp

    answer = _SECTION.format(_CODE * 15).replace("STAMP", "here")
    turns = [Turn(Question(f"Question {n}"), Reply(f"{n}. {answer}", ending="stop")) for n in range(TURNS)]
    Saved(Conversation(turns=turns)).write_copy()
    ChatApp(EngineOptions(""), Request(""), Saved.open(saved_paths()[0]), _ScriptedLink()).run()


class _Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._newest = 0
        self.lags: list[float] = []

    def press(self, keys: str, effect: str) -> float:
        """Milliseconds until `effect` is on screen."""
        start = _now_ms()
        os.write(self._descriptor, keys.encode())
        if not self.watch(30, effect):
            raise SystemExit(f"The chat never showed {effect!r}.")
        return _now_ms() - start

    def watch(self, seconds: float, effect: str | None = None) -> bool:
        deadline, seen = time.monotonic() + seconds, b""
        while select.select([self._descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
            seen = seen[-32:] + os.read(self._descriptor, 1 << 16)
            for stamp in map(int, _STAMP.findall(seen)):
                if stamp > self._newest:
                    self._newest = stamp
                    self.lags.append(_now_ms() - stamp)
            if effect and effect.encode() in seen:
                return True
        return False


def time_chat(columns: int, rows: int, seconds: float) -> dict[str, list[float]]:
    """Milliseconds. The stream runs throughout: `seconds` of typing, then the other keys."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    command = [sys.executable, "-c", "from localspec.tui.benchmark import _run_chat; _run_chat()"]
    with tempfile.TemporaryDirectory() as data:
        variables = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        variables |= {"XDG_DATA_HOME": data, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
        child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)
        os.close(theirs)
        try:
            return _drive(_Terminal(ours), seconds)
        finally:
            child.kill()
            child.wait()
            os.close(ours)


def _drive(terminal: _Terminal, seconds: float) -> dict[str, list[float]]:
    pauses = random.Random(0)

    def timed(keys: str, effect: str) -> float:
        terminal.watch(pauses.uniform(0.05, 0.15))
        return terminal.press(keys, effect)

    terminal.press("", "scripted")
    terminal.press("Go on\r", "stop")
    typing, end = [], time.monotonic() + seconds
    for letter in map(chr, itertools.count(0x4E00)):  # each is new to the screen
        typing.append(timed(letter, letter))
        if time.monotonic() > end:
            break
    lags, scrolling, colouring = list(terminal.lags), [], []
    for _ in range(max(1, round(seconds / 2))):
        scrolling.append(timed("\x1b[5~", "More below"))
        timed("\x1b[1;5F", "Z")
        colouring.append(timed("\x0f", " mtp \x1b"))
        terminal.press("\x0f", "Z")
    return {"text's lag": lags, "typing": typing, "Page Up": scrolling, "Ctrl+O": colouring}


def time_help(runs: int = 10) -> list[float]:
    times = []
    for _ in range(runs):
        start = _now_ms()
        subprocess.run([sys.executable, "-m", "localspec", "--help"], stdout=subprocess.DEVNULL, check=True)
        times.append(_now_ms() - start)
    return times


def main() -> int:
    rows = [("localspec --help", time_help(), HELP_LIMIT_MS)]
    for columns, lines in ((80, 24), (160, 50)):
        for name, times in time_chat(columns, lines, 15).items():
            rows.append((f"{columns}x{lines} {name}", times, LAG_LIMIT_MS if "lag" in name else KEY_LIMIT_MS))
    print(f"{TURNS} turns, {TOKENS_A_SECOND} tok/s; milliseconds")
    print(f"{'':20}{'count':>7}{'median':>8}{'worst':>7}{'limit':>7}")
    for name, times, limit in rows:
        verdict = "  over" * (max(times) > limit)
        print(f"{name:20}{len(times):7}{statistics.median(times):8.0f}{max(times):7.0f}{limit:7}{verdict}")
    return int(any(max(times) > limit for _, times, limit in rows))


if __name__ == "__main__":
    sys.exit(main())
