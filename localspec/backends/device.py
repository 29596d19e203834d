"""What every back end offers the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from localspec.program.operands import Buffer
from localspec.program.recorder import Program
from localspec.program.round_state import Span

LoadProgress = Callable[[int, int], None]  # bytes done, and bytes in all


@dataclass
class Stopwatch:
    """How long a pass took. A device that queues its work fills this in by the end of the next read."""

    seconds: float = 0.0


class Device(ABC):
    """Writes and runs take effect in the order of the calls, and may be queued. Only read and wait block."""

    description: str
    threads: int
    prefill_rows: int  # the most rows worth giving one pass
    exact_prefill = True  # its bits do not depend on how a prompt is cut into passes

    @abstractmethod
    def memory_left(self, programs: Sequence[Program]) -> int:
        """The bytes that would be free with these loaded; negative if they do not fit."""

    @abstractmethod
    def load(self, programs: Sequence[Program], progress: LoadProgress) -> None:
        """Gives memory to all that the programs use. Called once: nothing is allocated while generating."""

    @abstractmethod
    def run(self, program: Program, span: Span) -> Stopwatch: ...

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        """buffer[start : start + len(values)] = values"""

    @abstractmethod
    def read(self, buffer: Buffer, start: int = 0, count: int | None = None) -> NDArray[Any]:
        """A copy of buffer[start : start + count]; by default, of all of it."""

    def wait(self) -> None:  # noqa: B027 (only a device that queues its work has any to wait for)
        """Returns when all that was asked for is done."""

    @abstractmethod
    def close(self) -> None: ...
