"""How a block's heads or columns are sharded over the ranks of tensor parallelism."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from localspec.errors import LocalspecError


class IndivisibleError(LocalspecError):
    """The model's shapes do not allow this split."""

    @property
    def cause(self) -> str:
        """To use within another sentence."""
        return str(self)[0].lower() + str(self)[1:].partition(".\n")[0]


class Shard(NamedTuple):
    rank: int
    world: int


@dataclass(frozen=True)
class Sharding:
    """Each rank owns one range of the units (KV heads, say), and the columns that belong to them.

    The columns are sections side by side, such as q, k and v. Section i has sections[i] columns for each unit.
    Where there are fewer KV heads than ranks, several ranks own one, and share out its query heads.
    """

    name: str  # of the granules, for an error message
    units: int
    sections: tuple[int, ...] = (1,)
    granule: int = 1  # a rank's units start at a multiple of this
    gathered: bool = False  # an all-gather follows, so that each rank has every column
    queries: int = 1  # the query heads of a unit
    replicated: int = 0  # the last sections, such as k and v, of which each rank that owns a unit has a copy

    def owned(self, shard: Shard) -> range:
        queries = self.owned_queries(shard)
        return range(queries.start // self.queries, -(-queries.stop // self.queries))

    def owned_queries(self, shard: Shard) -> range:
        if (granules := -(-self.units // self.granule)) >= shard.world:
            whole = self.units // self.granule
            starts = [max(rank, rank * whole // shard.world) * self.granule for rank in range(shard.world)]
            start, stop = [*starts, self.units][shard.rank : shard.rank + 2]
            return range(start * self.queries, stop * self.queries)
        # The owners of a unit need shards of one shape, or their copies of its KV cache would round differently.
        units = [rank * self.units // shard.world for rank in range(shard.world)]
        if self.granule > 1 or any(self.queries % units.count(unit) for unit in units):
            raise IndivisibleError(
                f"Too few {self.name} to share among {shard.world} cards: only {granules}.\nUse --split layer."
            )
        unit = units[shard.rank]
        count = self.queries // units.count(unit)
        start = unit * self.queries + (shard.rank - units.index(unit)) * count
        return range(start, start + count)

    def columns(self, shard: Shard) -> tuple[range, ...]:
        units, queries = self.owned(shard), self.owned_queries(shard)
        starts, runs = accumulate((self.units * size for size in self.sections), initial=0), []
        for left, start, size in zip(range(len(self.sections), 0, -1), starts, self.sections, strict=False):
            owned, step = (units, size) if left <= self.replicated else (queries, size // self.queries)
            runs.append(range(start + owned.start * step, start + owned.stop * step))
        return tuple(runs)
