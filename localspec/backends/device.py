"""What every back end offers the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from localspec.backends.capacity import Capacities
from localspec.backends.placement import Placement, SplitOptions, plan
from localspec.errors import LocalspecError
from localspec.program.batch import Batch
from localspec.program.operands import Buffer, Region
from localspec.program.recorder import Program

LoadProgress = Callable[[int, int], None]  # bytes done, and bytes in all
WriteMasks = Callable[[list[NDArray[Any]]], None]
Download = Callable[[], list[NDArray[Any]]]  # an array for each region


@dataclass
class Stopwatch:
    """How long a pass took. A device that queues its work fills this in by the end of the next read."""

    seconds: float = 0.0


class ExpertCounts(NamedTuple):
    """The distinct experts that a pass's rows chose in each layer, by whether the card's cache had them."""

    hits: int = 0
    misses: int = 0
    draft_misses: int = 0  # those of the misses that only drafts chose


NO_EXPERTS = ExpertCounts()


class DeviceFaultError(LocalspecError):
    """The device can go on, but what its buffers held is lost."""


class Device(ABC):
    """Writes and runs take effect in the order of the calls, and may be queued. Only read and wait block."""

    description: str
    threads: int
    split_options = SplitOptions()
    asynchronous = False  # `run` returns at once, so the host can work beside a pass

    @abstractmethod
    def capacities(self) -> Capacities:
        """As they are now. Nothing is allocated."""

    @abstractmethod
    def load(self, placement: Placement, progress: LoadProgress) -> None:
        """Gives memory to all that the programs use. Called once: nothing is allocated while generating."""

    def load_programs(self, programs: Sequence[Program]) -> None:
        """Plans and loads, without asking whether they fit: for self-tests and timings."""
        self.load(plan(programs, self.capacities(), self.split_options), lambda *_: None)

    @abstractmethod
    def for_vision(self, placement: Placement) -> "Device":
        """Once loaded: a new device on the same processor or card, to load this placement. It must be closed first."""

    def allocate_deferred(self) -> None:  # noqa: B027
        """Takes the memory that a streamed placement leaves until its first use. It may be called again."""

    @abstractmethod
    def run(self, program: Program, batch: Batch) -> Stopwatch: ...

    def run_masked(
        self, program: Program, batch: Batch, drafts: Sequence[Region], write_masks: WriteMasks
    ) -> Stopwatch:
        """A verify pass under a grammar. `write_masks` is given the `drafts`, and writes what only the last op reads.

        So a device that queues its work may run the rest of the pass meanwhile. The time leaves `write_masks` out.
        """
        write_masks(self.read_many(drafts) if drafts else [])
        return self.run(program, batch)

    @abstractmethod
    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        """buffer[start : start + len(values)] = values"""

    @abstractmethod
    def read_many(self, regions: Sequence[Region]) -> list[NDArray[Any]]:
        """A copy of each. A card is waited for once, unless they overflow its staging area."""

    def read(self, buffer: Buffer, start: int = 0, count: int | None = None) -> NDArray[Any]:
        return self.read_many([(buffer, start, count)])[0]

    def open_copy_stream(self, staging_bytes: int) -> None:  # noqa: B027 (only a card has one)
        """Once, after loading. Copies of that many bytes can then be queued with no wait."""

    @abstractmethod
    def copy_to_host(self, regions: Sequence[Region]) -> Download:
        """As they are after the passes that are queued. Any thread may call the result, once a later wait is over."""

    @abstractmethod
    def copy_from_host(self, regions: Sequence[Region], arrays: Sequence[NDArray[Any]]) -> None: ...

    def join_copies(self) -> None:  # noqa: B027
        """Copies run in order, but beside later passes, until this call or a wait. The host does not wait."""

    @abstractmethod
    def arithmetic(self, *, drafting: bool = False) -> object:
        """As JSON, what decides the bits of the loaded target's KV cache, or those of a draft model's."""

    def receive_drafts(self, regions: Sequence[Region]) -> None:  # noqa: B027 (on one device they are there already)
        """Brings these regions, which a draft model's passes wrote, to the target."""

    def wait(self) -> None:  # noqa: B027 (only a device that queues its work has any to wait for)
        """Returns when all that was asked for is done."""

    def expert_counts(self) -> ExpertCounts:
        """Of the latest verify pass, which has been waited for. Zeros unless the experts are in the host's memory."""
        return NO_EXPERTS

    def read_bandwidth(self) -> float | None:
        """Bytes a second, of doing nothing but read the loaded weights, if the device can time that."""
        return None

    @abstractmethod
    def close(self) -> None: ...


def gather_downloads(
    sources: Sequence[tuple[Device, Region]], fetch: Callable[[Device, list[Region]], Download]
) -> Download:
    """Asks each device once for all its regions. The arrays are in the order of `sources`."""
    devices = dict.fromkeys(device for device, _ in sources)
    downloads = {device: fetch(device, [region for at, region in sources if at is device]) for device in devices}

    def in_order() -> list[NDArray[Any]]:
        arrays = {device: iter(download()) for device, download in downloads.items()}
        return [next(arrays[device]) for device, _ in sources]

    return in_order
