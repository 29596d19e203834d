"""Text for a terminal, shared by the chat and the command line. Cheap to import."""

import errno
from typing import TYPE_CHECKING

from localspec.conversations.printable import printable as printable
from localspec.engine.events import Progress

if TYPE_CHECKING:
    from localspec.conversations.totals import Rate

_ACTIVITIES = {
    "download": "Downloading",
    "convert": "Converting",
    "hash": "Hashing",
    "load": "Loading",
    "prefill": "Reading the prompt",
}


def describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or choose a smaller model or context (-c)."
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        cure = " Free some disk space and try again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return f"{place}{error.strerror}.{cure}"
    return str(error)


def describe_activity(progress: Progress) -> str:
    activity = _ACTIVITIES[progress.stage]
    return activity if progress.stage == "prefill" else f"{activity} {printable(progress.subject)}"


def describe_amount(progress: Progress) -> str:
    if progress.stage == "prefill":
        return f"{progress.done:,}/{progress.total:,} tokens"
    return f"{progress.done / 1e6:,.0f}/{progress.total / 1e6:,.0f} MB"


def describe_acceptance(accepted: int, drafted: int) -> str:
    return f"{accepted / drafted:.0%} ({accepted}/{drafted})" if drafted else "–"


def describe_rate(rate: "Rate") -> tuple[str, str]:
    """The percentage and the counts. A few tries get no percentage."""
    return f"{rate.value:.0%}" if rate.sure else "–", f"{rate.accepted:,}/{rate.drafted:,}"


def describe_size(size_bytes: int) -> str:
    if size_bytes < 10**6:
        return f"{size_bytes / 1e3:.0f} kB"
    return f"{size_bytes / 1e6:.0f} MB" if size_bytes < 10**9 else f"{size_bytes / 1e9:.1f} GB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counted_lines(text: str) -> str:
    return counted(text.count("\n") + (not text.endswith("\n")), "line")
