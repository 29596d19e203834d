"""What every back end offers the engine."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufTensor
from localspec.program.operands import Buffer
from localspec.program.recorder import Program
from localspec.program.step_buffers import Span

HOST = "cpu"  # the name of the host's memory as a place

LoadProgress = Callable[[int, int], None]  # bytes done, and bytes in all


@dataclass
class Stopwatch:
    """How long a pass took. A device that queues its work fills this in by the end of the next read."""

    seconds: float = 0.0


@dataclass(frozen=True)
class Usage:
    place: str
    free_bytes: int
    weights: Mapping[GgufTensor, int]
    buffers: Mapping[Buffer, int]
    scratch_bytes: int  # with all that is in neither of those

    @property
    def total_bytes(self) -> int:
        return sum(self.weights.values()) + sum(self.buffers.values()) + self.scratch_bytes

    def __add__(self, other: "Usage") -> "Usage":
        """Of two devices in one place."""
        return replace(
            self,
            weights=Counter(self.weights) + Counter(other.weights),
            buffers=Counter(self.buffers) + Counter(other.buffers),
            scratch_bytes=self.scratch_bytes + other.scratch_bytes,
        )


class DeviceFaultError(LocalspecError):
    """The device can go on, but what its buffers held is lost."""


class Device(ABC):
    """Writes and runs take effect in the order of the calls, and may be queued. Only read and wait block."""

    description: str
    threads: int
    prefill_rows: int  # the most rows worth giving one pass
    on_card = False

    @abstractmethod
    def usage(self, programs: Sequence[Program]) -> list[Usage]:
        """What loading them would take of each memory, the host's or a card's. It allocates nothing."""

    def free_memory(self) -> dict[str, int]:
        """Of each place that it may use."""
        return {usage.place: usage.free_bytes for usage in self.usage(())}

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

    def read_many(self, regions: Sequence[tuple[Buffer, int, int]]) -> list[NDArray[Any]]:
        """As read(buffer, start, count) for each."""
        return [self.read(*region) for region in regions]

    def wait(self) -> None:  # noqa: B027 (only a device that queues its work has any to wait for)
        """Returns when all that was asked for is done."""

    def read_bandwidth(self) -> float | None:
        """Bytes a second, of doing nothing but read the loaded weights, if the device can time that."""
        return None

    @abstractmethod
    def close(self) -> None: ...
