"""Progress on standard error."""

import sys
import threading
import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from localspec.cli.output import note
from localspec.engine.events import Progress
from localspec.tui.wording import describe_activity, describe_amount, printable

if TYPE_CHECKING:
    from rich.live import Live

_REDRAW_SECONDS = 0.1


class ProgressDisplay(AbstractContextManager["ProgressDisplay"]):
    """On a terminal, one bar that leaves no trace. Elsewhere, a line for each download, conversion and 10% of steps.

    It draws only when called: a refresh thread would take a core from the engine.
    """

    def __init__(self) -> None:
        self._live: Live | None = None
        self._activity = ""
        self._drawn_at = 0.0
        self._first_step_at = 0.0
        self._tenth = 0
        self._lock = threading.Lock()  # a download reports from several threads

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __call__(self, progress: Progress) -> None:
        activity = describe_activity(progress)
        with self._lock:
            is_new = activity != self._activity
            self._activity = activity
            if not sys.stderr.isatty():
                if is_new and progress.stage in ("download", "convert"):
                    note(activity)
            elif is_new or time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
                self._draw(progress.done, progress.total, describe_amount(progress))

    def step(self, activity: str, done: int, total: int) -> None:
        """Of work in steps of about equal length, which is called before each."""
        if not done:
            self._first_step_at, self._tenth = time.monotonic(), -1
        amount = f"{done + 1:,}/{total:,}"
        if done > 1:
            seconds = (time.monotonic() - self._first_step_at) / done * (total - done)
            amount += f", {seconds / 60:.0f} min left" if seconds >= 90 else f", {seconds:.0f} s left"
        if sys.stderr.isatty():
            with self._lock:
                self._activity = printable(activity)
                self._draw(done, total, amount)
        elif (tenth := 10 * done // total) > self._tenth:
            self._tenth = tenth
            note(f"{activity}: {amount}")

    def note(self, text: str) -> None:
        self.clear()
        note(text)

    def clear(self) -> None:
        """Must precede any other output."""
        with self._lock:
            if self._live:
                self._live.stop()
                self._live = None

    def _draw(self, done: int, total: int, amount: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            console = Console(stderr=True)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=max(total, 1), completed=done, width=20)
        line.add_row(Text(self._activity), bar, Text(amount))
        self._live.update(line, refresh=True)
        self._drawn_at = time.monotonic()
