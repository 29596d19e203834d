"""Copy orders: what the KV cache asks the runner to move between device and host memory."""

from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from localspec.program.operands import Region


@dataclass(eq=False)
class HostCopy:
    """The contents of a page or a checkpoint in host memory. The runner fills and reads it; the cache never does."""

    parts: list[NDArray[Any]] = field(default_factory=list)  # one for each region
    dropped: bool = False  # evicted from the host tier too, so a save that is still to be run can be skipped


@dataclass(frozen=True)
class CopyOrder:
    """Within one list of orders no region is saved after it was loaded, so saves may run early, and together."""

    direction: Literal["save", "load"]  # to the host, or to the device
    regions: list[Region]
    host: HostCopy
