"""What planning knows of a CPU or a card. It is plain data, so the hardware need not be there."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from localspec.gguf.reader import GgufTensor
from localspec.program.operands import Buffer
from localspec.program.recorder import Program

HOST = "cpu"  # the name of the host's memory
MAX_CARDS = 4  # LS_MAX_RANKS

# Of collectives. The mailboxes of "fast" are on the cards, and the others' in the host's memory. "safe" never polls.
# Cards of two vendors have only "relay", in which the host moves the data.
Transport = Literal["fast", "host", "safe", "relay"]


def slots_for(experts: int, share: float) -> int:
    """Of a layer's cache, when that share of all experts is resident."""
    return int(experts * share + 1e-9)


@dataclass(frozen=True)
class HostExperts:
    """The experts that a card reads from the host's memory."""

    layers: tuple[tuple[int, int], ...] = ()  # the number of each one's experts, and the bytes of one

    def cache_bytes(self, share: float) -> int:
        return sum(slots_for(experts, share) * size for experts, size in self.layers)

    @property
    def total_bytes(self) -> int:
        return self.cache_bytes(1)

    def share_within(self, budget: float) -> float:
        """The share of them that so many bytes of slots hold."""
        return min(max(budget / self.total_bytes, 0), 1) if self.layers else 1


@dataclass(frozen=True)
class ExpertBudget:
    """Of a card's memory, for its cache of experts: some bytes, plus a share of those experts."""

    size_bytes: int
    share: float = 0

    def of(self, experts: HostExperts) -> int:
        return min(experts.total_bytes, self.size_bytes + math.ceil(self.share * experts.total_bytes))


@dataclass(frozen=True)
class Usage:
    """The bytes that some programs take of one memory."""

    weights: Mapping[GgufTensor, int]
    buffers: Mapping[Buffer, int]
    scratch_bytes: int  # with all that is in neither of those
    experts: HostExperts = HostExperts()  # whose slots are not counted here: planning gives them what is left

    @property
    def total_bytes(self) -> int:
        return sum(self.weights.values()) + sum(self.buffers.values()) + self.scratch_bytes

    def __add__(self, other: "Usage") -> "Usage":
        weights, buffers = (
            Counter(self.weights) + Counter(other.weights),
            Counter(self.buffers) + Counter(other.buffers),
        )
        experts = HostExperts(self.experts.layers + other.experts.layers)
        return Usage(weights, buffers, self.scratch_bytes + other.scratch_bytes, experts)


@dataclass(frozen=True)
class Capacity:
    memory: str  # HOST, or a card's name
    description: str
    free_bytes: int
    prefill_rows: int  # the most rows worth giving one pass
    usage: Callable[[Sequence[Program]], Usage]  # a pure function, as this back end would lay them out
    compute_units: int = 0
    offloading: "Capacity | None" = None  # the same card, with experts in the host's memory
    expert_budget: ExpertBudget | None = None  # of such a card. None is what is left
    streaming: "Capacity | None" = None  # the same card, holding the weights of one program at a time


@dataclass(frozen=True)
class LinkSpeed:
    all_reduce_seconds: float = 0  # in a verify pass
    value_seconds: float = 0  # for each value of a long all-reduce, as in prefill


@dataclass(frozen=True)
class Capacities:
    ranks: Sequence[Capacity]
    draft: Capacity | None = None  # of --device-draft
    transport: Transport = "safe"
    link_speed: LinkSpeed = LinkSpeed()
    name: str | None = None  # of cards that are not there, in place of their descriptions

    def describe(self, split: str | None = None) -> str:
        parts = [self.name or " and ".join(each.description for each in self.ranks)]
        if split:
            parts += [split] + [f"{self.transport} exchange"] * (not self.name)
        return ", ".join([*parts, f"drafting on {self.draft.description}"] if self.draft else parts)
