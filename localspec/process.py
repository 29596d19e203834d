"""Child processes: the engine's worker, the template sandbox, and the one that tests a card.

Parent and child share one socket, on which a message is its length in 8 bytes and then its bytes.
The sandbox imports this module as it starts, so it must stay cheap to import.
"""

import itertools
import os
import pickle
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from asyncio import StreamReader, StreamWriter

CLEAN_UP_SECONDS = 3.0  # what a child gets to remove half-written files before it is killed
_HEADER_BYTES = 8
_SLICE_BYTES = 1 << 18
_OUTPUT_BYTES = 4000  # of a dead child's output, from its end
_CHILD_CODE = "import sys; from localspec.process import run_child; run_child(*sys.argv[1:])"


class ChannelClosedError(Exception):
    """The process at the other end is gone."""


class ChildDiedError(Exception):
    def __init__(self, status: int | None, output: list[str]) -> None:
        self.status = status  # as Popen's. None if it outlived SIGKILL, as one that is stuck in a driver does
        self.signal_name = signal.strsignal(-status) if status and status < 0 else None
        self.output = output  # its last lines


class Channel:
    """Any thread may send, and one may receive. `send` and `receive` pickle, so they are for a trusted peer only."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        self.send_bytes(pickle.dumps(message))

    def receive(self) -> Any:
        return pickle.loads(self.receive_bytes())

    def send_bytes(self, data: bytes) -> None:
        """To a peer that is gone it sends nothing, and the next receive raises."""
        with self._sending, suppress(ConnectionError):
            self.socket.sendall(_framed(data))

    def receive_bytes(self) -> bytes:
        return self._read(int.from_bytes(self._read(_HEADER_BYTES)))

    def _read(self, count: int) -> bytes:
        pieces = []
        with suppress(ConnectionError):
            while count and (piece := self.socket.recv(min(count, _SLICE_BYTES))):
                pieces.append(piece)
                count -= len(piece)
        if count:
            raise ChannelClosedError
        return b"".join(pieces)


class AsyncChannel:
    """A Channel for an event loop. A send never waits, even for a peer that has stopped."""

    def __init__(self, reader: "StreamReader", writer: "StreamWriter") -> None:
        import asyncio

        self._reader, self._writer = reader, writer
        self._unsent = asyncio.Queue[bytes | memoryview]()
        self._writing = asyncio.create_task(self._write())

    def send(self, message: object) -> None:
        self.send_bytes(pickle.dumps(message))

    def send_bytes(self, data: bytes) -> None:
        """The transport copies what it cannot send at once, so it is given a slice at a time."""
        self._unsent.put_nowait(len(data).to_bytes(_HEADER_BYTES))
        for start in range(0, len(data), _SLICE_BYTES):
            self._unsent.put_nowait(memoryview(data)[start : start + _SLICE_BYTES])

    async def receive(self) -> Any:
        try:
            data = await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(_HEADER_BYTES)))
        except (EOFError, ConnectionError):
            raise ChannelClosedError from None
        return pickle.loads(data)

    def close(self) -> None:
        self._writing.cancel()
        self._writer.transport.abort()

    async def _write(self) -> None:
        with suppress(ConnectionError):  # the next receive raises
            while True:
                self._writer.write(await self._unsent.get())
                await self._writer.drain()


class ChildProcess:
    def __init__(self, main: str, *, own_session: bool = True, keep_output: bool = True) -> None:
        """Starts a Python that calls `main`, given as "module:function", with its end of the channel.

        A session of its own keeps the terminal's Ctrl+C from it. What it prints never reaches the user's screen.
        """
        self._output = tempfile.TemporaryFile() if keep_output else Path(os.devnull).open("r+b")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self._stopping = threading.Lock()
        self._death: ChildDiedError | None = None
        with theirs:
            # Not multiprocessing.Process, which imports the parent's __main__ again and needs a real sys.stderr.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_CODE, main, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=own_session,
            )
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._death is None and self._process.poll() is None

    def call(self, message: bytes, seconds: int | None = None, waiting: Callable[[], None] = lambda: None) -> bytes:
        """The child's answer. It calls `waiting` once a second, and raises ChildDiedError or TimeoutError.

        Any exception, an interrupt too, ends the child, whose late answer would be taken for that of the next call.
        """
        try:
            self.channel.send_bytes(message)
            readable = select.poll()
            readable.register(self.channel.socket, select.POLLIN)
            for _ in itertools.islice(itertools.count(), seconds):
                waiting()
                if readable.poll(1000):
                    return self.channel.receive_bytes()
            raise TimeoutError
        except ChannelClosedError:
            raise self.cause_of_death() from None
        except BaseException:
            self.stop()
            raise

    def cause_of_death(self) -> ChildDiedError:
        """For a child whose channel has closed."""
        if self._death is None:
            self._wait()  # its own status, and not that of a signal from here
        return self.stop()

    def stop(self, extra_seconds: float = 0) -> ChildDiedError:
        """Ends the process and all that it started. Any thread may call it, and each returns once that is done."""
        with self._stopping:
            if self._death is None:
                descendants = list(_descendants(self.pid)) if self.alive else []
                self._process.terminate()
                self._process.send_signal(signal.SIGCONT)  # a stopped process handles no signal
                self._wait(extra_seconds)
                self._process.kill()
                for target in (-self.pid, *descendants):  # its group holds those that it has orphaned
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(target, signal.SIGKILL)
                self._wait()
                with self.channel.socket, self._output:
                    self.channel.socket.shutdown(socket.SHUT_RDWR)  # wakes a reader, even if the child outlives SIGKILL
                    self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
                    lines = self._output.read().decode(errors="replace").splitlines()
                    self._death = ChildDiedError(self._process.poll(), list(filter(str.strip, lines)))
            return self._death

    def _wait(self, extra_seconds: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLEAN_UP_SECONDS + extra_seconds)


def run_child(main: str, descriptor: str) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an ignored signal is inherited
    exit_after(lambda: pkgutil.resolve_name(main)(Channel(socket.socket(fileno=int(descriptor)))))


def exit_after(function: Callable[[], object]) -> NoReturn:
    """Ends a child, from any of its threads. It frees nothing and joins no thread, as either could hang."""
    try:
        with suppress(ChannelClosedError, SystemExit):
            function()
        os._exit(0)
    except BaseException:  # a Rust library's panic is no Exception
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(_HEADER_BYTES) + data


def _descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):  # it has just ended
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield child
                yield from _descendants(child)
