"""Programs as the ranks run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.program.operands import Buffer
from localspec.program.recorder import Program


@dataclass(frozen=True)
class Shards:
    programs: Sequence[Mapping[Program, Program]]  # by rank: its shard of each whole program
    # Each row of such a buffer is the ranks' rows side by side. Any other is replicated on the ranks that use it.
    parts: Mapping[Buffer, tuple[Buffer, ...]] = field(default_factory=dict)

    def scatter(self, buffer: Buffer, rows: NDArray[Any]) -> list[tuple[Buffer, NDArray[Any]]]:
        """By rank: its form of the buffer, and its columns of the rows."""
        if not (parts := self.parts.get(buffer)):
            return [(buffer, rows)] * len(self.programs)
        cuts = list(accumulate(part.shape[1] for part in parts[:-1]))
        return list(zip(parts, np.split(rows, cuts, axis=1), strict=True))
