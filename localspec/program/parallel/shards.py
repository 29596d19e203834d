"""Programs divided between two cards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from localspec.errors import LocalspecError
from localspec.program.operands import Buffer
from localspec.program.recorder import Program

CARDS = (0, 1)


class IndivisibleError(LocalspecError):
    """The model's shapes do not allow this split."""


@dataclass(frozen=True)
class Shards:
    programs: tuple[Mapping[Program, Program], ...]  # each card's form of each program
    # Each row of such a buffer is the cards' rows side by side. Any other is whole, on each card that uses it.
    parts: Mapping[Buffer, tuple[Buffer, ...]] = field(default_factory=dict)
