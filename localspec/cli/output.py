"""Standard output carries the result alone; all else goes to standard error."""

import json
import math
import os
import signal
import sys
from collections.abc import Sequence

import typer

from localspec.tui.wording import printable


def write(text: str) -> None:
    """Writes at once. A pipe gets the exact text as UTF-8, and a terminal gets it without control characters."""
    if sys.stdout.isatty():
        data = printable(text).encode(sys.stdout.encoding, errors="replace")
    else:
        data = text.encode(errors="surrogateescape")
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes again at exit, and would report the same failure with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(128 + signal.SIGPIPE) from None
        raise OSError(error.errno, error.strerror, "standard output") from None


def write_json(value: object) -> None:
    write(json.dumps(_finite(value), allow_nan=False) + "\n")


def write_result(value: object, text: str, as_json: bool) -> None:
    if as_json:
        write_json(value)
    else:
        write(text + "\n")


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """A table, with a dash for None."""
    cells = [["-" if cell is None else " ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def note(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


def version_text() -> str:
    from importlib import metadata

    try:
        return metadata.version("localspec")
    except metadata.PackageNotFoundError:
        return "(a source tree that is not installed)"


def _finite(value: object) -> object:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
