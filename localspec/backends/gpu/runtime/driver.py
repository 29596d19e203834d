"""What the GPU back end needs of a card. HIP and CUDA both give it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError

Kind = Literal["hip", "cuda"]
# How launches are queued. "marked" is plain, with a mark_launch before each, so that a fault can name its kernel.
Manner = Literal["in a graph", "plain", "marked"]

ALIGNMENT = 256 << 10


class OutOfMemoryError(LocalspecError):
    """The card, or the host's pinned memory, has no room."""


class LaunchError(LocalspecError):
    """The runtime refused a call, such as a launch or a graph. The card can go on."""


@dataclass(frozen=True)
class Card:
    kind: Kind
    index: int  # among those that the runtime shows
    name: str
    architecture: str  # such as gfx1201 or sm_90
    total_bytes: int
    compute_units: int  # two SIMDs each on RDNA; multiprocessors under CUDA
    integrated: bool

    def __str__(self) -> str:
        return f"{self.kind}:{self.index} ({self.name}, {self.architecture})"


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int, int]  # in workgroups
    threads: int
    arguments: bytes  # the kernel's one struct


class Prepared:
    """Launches that are ready to replay."""


class Event:
    """A point in the stream."""


class Driver(ABC):
    """One card and its one stream. Copies, fills and replays are queued in order; `wait` and `synchronize` block.

    A pinned view must not be written to, or read after a download, until a wait has passed its copy."""

    card: Card
    on_unnamed_fault: Callable[[], None] | None = None  # hears, from any thread, of a fault among unmarked launches

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def load_kernels(self, safe: bool, stepped_down: Collection[str] = ()) -> None:
        """Chooses the build for later calls of `prepare`. The kernels in `stepped_down` are the safe build's."""

    @abstractmethod
    def set_manner(self, manner: Manner) -> None:
        """For all later replays. At first it is "in a graph", which holds for the launches that were prepared so."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """A device address, held until `close`. It and the size are rounded up to ALIGNMENT; the bytes are not set."""

    @abstractmethod
    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory for copies, which kernels may read too. Freed once the driver is closed and no view is left."""

    @abstractmethod
    def device_address(self, pinned: NDArray[Any]) -> int:
        """Where a kernel finds a contiguous view of pinned memory."""

    @abstractmethod
    def upload(self, address: int, pinned: NDArray[Any]) -> None: ...

    @abstractmethod
    def download(self, pinned: NDArray[Any], address: int) -> None: ...

    @abstractmethod
    def zero(self, address: int, size: int) -> None: ...

    @abstractmethod
    def prepare(self, launches: Sequence[Launch], graph: bool) -> Prepared: ...

    @abstractmethod
    def replay(self, prepared: Prepared) -> None:
        """Queues the launches with one foreign call."""

    @abstractmethod
    def release(self, prepared: Prepared) -> None:
        """Frees it once the work that is queued so far has been waited for."""

    @abstractmethod
    def new_event(self) -> Event:
        """Held until `close`, and may be recorded again and again."""

    @abstractmethod
    def record(self, event: Event) -> None: ...

    @abstractmethod
    def wait(self, event: Event) -> None: ...

    @abstractmethod
    def seconds_between(self, first: Event, second: Event) -> float:
        """A wait must have passed both."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def drain(self) -> None:
        """Waits for the stream, and reports no fault. Harmless once closed."""

    # ---- With another card ----

    @abstractmethod
    def reach(self, peer: Card) -> bool:
        """Lets this card's kernels write into the peer's shared memory, if the board allows it."""

    @abstractmethod
    def allocate_shared(self, size: int) -> int:
        """As `allocate`, but a running kernel sees what another card writes there."""

    @abstractmethod
    def follow(self, event: Event) -> None:
        """Later work on this stream waits for the event as it was last recorded, by any card. The host does not."""

    @abstractmethod
    def replay_beside(
        self, prepared: Prepared, peer: "Driver", peers: Prepared, meetings: Sequence[tuple[int, int]] = ()
    ) -> None:
        """Queues both cards' launches in turns. At a meeting, each waits until the other has done that many."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything, even after a fault. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
