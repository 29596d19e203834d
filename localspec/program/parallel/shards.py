"""Programs as the ranks run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from localspec.program.operands import Buffer
from localspec.program.recorder import Program


@dataclass(frozen=True)
class Shards:
    programs: Sequence[Mapping[Program, Program]]  # by rank: its shard of each whole program
    # Each row of such a buffer is the ranks' rows side by side. Any other is replicated on the ranks that use it.
    parts: Mapping[Buffer, tuple[Buffer, ...]] = field(default_factory=dict)
