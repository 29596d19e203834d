"""Programs as the ranks run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from localspec.program.operands import Buffer
from localspec.program.recorder import Program


class Part(NamedTuple):
    """A rank's columns of a buffer. Ranks that share a KV head have the same ones."""

    buffer: Buffer
    first_column: int


@dataclass(frozen=True)
class Shards:
    programs: Sequence[Mapping[Program, Program]]  # by rank: its shard of each whole program
    # By rank. Any other buffer is replicated on the ranks that use it.
    parts: Mapping[Buffer, tuple[Part, ...]] = field(default_factory=dict)

    def scatter(self, buffer: Buffer, rows: NDArray[Any]) -> list[tuple[Buffer, NDArray[Any]]]:
        """By rank: its form of the buffer, and its columns of the rows."""
        if not (parts := self.parts.get(buffer)):
            return [(buffer, rows)] * len(self.programs)
        return [(part, rows[:, first : first + part.shape[1]]) for part, first in parts]

    def gather(self, buffer: Buffer) -> list[tuple[int, Buffer]]:
        """The parts that make up a sharded buffer side by side, each with a rank that has it."""
        return list({first: (rank, part) for rank, (part, first) in enumerate(self.parts[buffer])}.values())
