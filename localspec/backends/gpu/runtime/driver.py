"""What the GPU back end needs of a card. HIP and CUDA both give it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NewType, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError

Kind = Literal["hip", "cuda"]
# How launches are queued. "marked" is plain, with a mark_launch before each, so that a fault can name its kernel.
Manner = Literal["in a graph", "plain", "marked"]
Event = NewType("Event", int)  # the handle of a point in a stream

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


class Driver(Protocol):
    """One card and a stream on it. Copies, fills and replays are queued in order; `wait` and `synchronize` block.

    A pinned view must not be written to, or read after a download, until a wait has passed its copy."""

    card: Card
    on_unnamed_fault: Callable[[], None] | None = None  # called, in any thread, on a fault among unmarked launches

    def free_bytes(self) -> int: ...

    def another_stream(self) -> "Driver":
        """On the same card, for copies. It is closed with this one."""

    def kernels_digest(self) -> list[str]:
        """Of each build that is loaded."""

    def load_kernels(self, safe: bool, stepped_down: Collection[str] = ()) -> None:
        """Chooses the build for later calls of `prepare`. The kernels in `stepped_down` are the safe build's."""

    def set_manner(self, manner: Manner) -> None:
        """For all later replays. At first it is "in a graph", which holds for the launches that were prepared so."""

    def allocate(self, size: int) -> int:
        """A device address, held until `close`. It and the size are rounded up to ALIGNMENT; the bytes are not set."""

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory for copies, which kernels may read too. Freed once the driver is closed and no view is left."""

    def device_address(self, pinned: NDArray[Any]) -> int:
        """Where a kernel finds a contiguous view of pinned memory."""

    def upload(self, address: int, pinned: NDArray[Any]) -> None: ...

    def download(self, pinned: NDArray[Any], address: int) -> None: ...

    def zero(self, address: int, size: int) -> None: ...

    def prepare(self, launches: Sequence[Launch], graph: bool) -> Prepared: ...

    def replay(self, prepared: Prepared) -> None:
        """Queues the launches with one foreign call."""

    def release(self, prepared: Prepared) -> None:
        """Frees it once the work that is queued so far has been waited for."""

    def new_event(self) -> Event:
        """Held until `close`, and may be recorded many times."""

    def record(self, event: Event) -> None: ...

    def wait(self, event: Event) -> None: ...

    def seconds_between(self, first: Event, second: Event) -> float:
        """A wait must have passed both."""

    def synchronize(self) -> None: ...

    def drain(self) -> None:
        """Waits for the stream, and reports no fault. Harmless once closed."""

    # ---- With other cards of the same vendor ----

    def reach(self, peer: Card) -> bool:
        """Enables peer access: this card's kernels may write the peer's shared memory, if the board allows it."""

    def allocate_shared(self, size: int) -> int:
        """As `allocate`, but a running kernel sees what another card writes there."""

    def follow(self, event: Event) -> None:
        """Later work on this stream waits for the event as it was last recorded, by any card. The host does not."""

    def replay_beside(
        self, prepared: Prepared, peers: Mapping["Driver", Prepared], meetings: Sequence[Sequence[int]] = ()
    ) -> None:
        """Interleaves the cards' launches. A meeting is a barrier, after that many launches of each."""

    def close(self) -> None:
        """Frees everything, even after a fault. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
