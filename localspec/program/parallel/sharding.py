"""How a block's heads or columns are sharded over the ranks of tensor parallelism."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from localspec.errors import LocalspecError


class IndivisibleError(LocalspecError):
    """The model's shapes do not allow this split."""


class Shard(NamedTuple):
    rank: int
    world: int


@dataclass(frozen=True)
class Sharding:
    """Each rank owns one range of the units (KV heads, say), and the columns that belong to them.

    The columns are sections side by side, such as q, k and v. Section i has sections[i] columns for each unit.
    """

    name: str  # of the granules, for an error message
    units: int
    sections: tuple[int, ...] = (1,)
    granule: int = 1  # a rank's units start at a multiple of this
    gathered: bool = False  # an all-gather follows, so that each rank has every column

    def owned(self, shard: Shard) -> range:
        if (granules := -(-self.units // self.granule)) < shard.world:
            raise IndivisibleError(
                f"Too few {self.name} to share among {shard.world} cards: only {granules}.\nUse --split layer."
            )
        whole = self.units // self.granule
        starts = [max(rank, rank * whole // shard.world) * self.granule for rank in range(shard.world)]
        return range(*[*starts, self.units][shard.rank : shard.rank + 2])

    def columns(self, shard: Shard) -> tuple[range, ...]:
        owned, starts = self.owned(shard), accumulate((self.units * size for size in self.sections), initial=0)
        return tuple(
            range(start + owned.start * size, start + owned.stop * size)
            for start, size in zip(starts, self.sections, strict=False)
        )
