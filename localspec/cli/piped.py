"""Standard input, which may be a slow producer's pipe, or one that was inherited and that nobody will ever write to."""

import errno
import os
import select
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from localspec.cli.output import note
from localspec.conversations.images import SIGNATURE_BYTES, media_type
from localspec.errors import LocalspecError

MAX_BYTES = 16 << 20  # several times the longest context
PATIENCE_SECONDS = 6.0  # the timeout for an input with no visible producer
_QUIET_SECONDS = 2.0  # a longer wait is announced


class PipedInput:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._announced = False
        self.is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)

    @classmethod
    def open(cls) -> "PipedInput | None":
        """None for a terminal, and for an input that is closed."""
        with suppress(OSError, ValueError):
            if sys.stdin and not sys.stdin.isatty():
                return cls(sys.stdin.fileno())
        return None

    def wait_for_producer(self) -> bool:
        """Waits as long as an earlier command of a pipeline runs. True if the input is then readable."""
        while not self._ready(0) and self.is_pipe and _has_producer(self._descriptor):
            self._wait()
        return self._ready(0)

    def wait_out_patience(self) -> bool:
        """Waits until PATIENCE_SECONDS after the input was opened. True if it is then readable."""
        return self._ready(max(0, self._deadline - time.monotonic()))

    def has_text(self) -> bool:
        """Consumes a byte, so it is only for an input that will not be read."""
        return self._ready(0) and bool(self._read(1))

    def read(self) -> str:
        """Reads to EOF, with no timeout."""
        data = bytearray()
        while len(data) <= MAX_BYTES:
            if self._wait():
                if not (more := self._read(1 << 16)):
                    return data.decode("utf-8-sig", errors="surrogateescape")
                if len(data) < SIGNATURE_BYTES and media_type(bytes(data) + more):
                    raise LocalspecError("Standard input is an image, not text. To show it to the model, add --image -")
                data += more
        raise LocalspecError(
            f"Standard input is larger than {MAX_BYTES >> 20} MiB, which no context holds. Shorten it."
        )

    def _read(self, count: int) -> bytes:
        try:
            return os.read(self._descriptor, count)
        except OSError as error:
            if error.errno == errno.EBADF:  # nohup leaves it open for writing only
                return b""
            raise OSError(error.errno, error.strerror, "standard input") from None

    def _wait(self) -> bool:
        ready = self._ready(_QUIET_SECONDS)
        if not (ready or self._announced):
            self._announced = True
            note("Waiting for standard input to end. To do without it, add < /dev/null.")
        return ready

    def _ready(self, seconds: float) -> bool:
        return bool(select.select([self._descriptor], [], [], seconds)[0])


def _has_producer(descriptor: int) -> bool:
    """Whether the pipe is some process's standard output. A parent that left it open holds another descriptor."""
    try:
        pipe, ancestors = Path(f"/proc/self/fd/{descriptor}").readlink(), set(_ancestors())
    except OSError:
        return False
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            try:
                if (process / "fd/1").readlink() == pipe and not _only_holds_open(process):
                    return True
            except PermissionError:  # as with `sudo dmesg |`. The commands of a pipeline share a process group
                state, _, group, *_ = _status(process)
                if state != "Z" and int(group) == os.getpgrp() and int(process.name) not in ancestors:
                    return True
    return False


def _only_holds_open(process: Path) -> bool:
    """The two idioms for an input that stays open and empty."""
    program, *arguments = (process / "cmdline").read_bytes().rstrip(b"\0").split(b"\0")
    name = program.rpartition(b"/")[2]
    return name == b"sleep" or (name == b"tail" and arguments[-1:] == [b"/dev/null"])


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid:
        yield pid
        pid = int(_status(Path(f"/proc/{pid}"))[1])


def _status(process: Path) -> list[str]:
    """The fields of /proc/PID/stat after the name: state, ppid, pgrp and so on."""
    return (process / "stat").read_text(errors="replace").rpartition(")")[2].split()
