"""The cores and the memory that this process may use."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError

HUGE_PAGE = 2 << 20
_CURE = "Use a smaller context (-c), a smaller model or --draft none, or close other programs."


def default_threads() -> int:
    """One for each physical core, since a core's second thread adds no bandwidth; fewer under a CPU quota."""
    cores = {
        _text(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    limits = [len(cores)]
    for group in _control_groups():
        quota, _, period = _text(group / "cpu.max").partition(" ")
        if quota.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def total_memory() -> int:
    limits = [int(limit) for group in _control_groups() if (limit := _text(group / "memory.max")).isdigit()]
    return min([1024 * _counters(Path("/proc/meminfo"))["MemTotal:"], *limits])


def available_memory() -> int:
    limits = [1024 * _counters(Path("/proc/meminfo"))["MemAvailable:"]]
    for group in _control_groups():
        if (limit := _text(group / "memory.max")).isdigit():
            # The group's file cache gives way when memory is wanted, so only its anonymous memory is taken.
            limits.append(int(limit) - _counters(group / "memory.stat").get("anon", 0))
    return min(limits)


def allocate(size: int, *, huge_pages: bool = False) -> NDArray[np.uint8]:
    """Zeroed memory that becomes resident only where it is touched."""
    try:
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise LocalspecError(f"Not enough memory: the system refused {_gigabytes(size)}.\n{_CURE}") from None
    with suppress(OSError):  # only a hint, which a kernel built without huge pages rejects
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE
    return whole[start : start + size]


def _control_groups() -> Iterator[Path]:
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            yield from (Path("/sys/fs/cgroup") / level for level in (group, *group.parents))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
