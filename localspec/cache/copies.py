"""Copy orders: what the KV cache asks the runner to move between device and host memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from localspec.program.operands import Region


@dataclass(eq=False)
class HostCopy:
    """The contents of a page or a checkpoint in host memory."""

    arrays: Callable[[], list[NDArray[Any]]] = list  # one for each region. Any thread may call it, once it has landed
    landed: bool = False  # the device has finished the save, and found no fault in the passes before it
    dropped: bool = False  # evicted from the host tier too, so a save that is still to be run can be skipped


@dataclass(frozen=True)
class CopyOrder:
    """Orders run in the order of their list."""

    direction: Literal["save", "load"]  # to the host, or to the device
    regions: list[Region]
    host: HostCopy
