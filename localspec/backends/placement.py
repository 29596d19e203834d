"""Decides which rank runs what, and what that takes of each memory. It needs no device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from localspec.backends.capacity import Capacities, Capacity, Usage
from localspec.errors import LocalspecError
from localspec.program.ops import AllReduce
from localspec.program.parallel.layer_split import split_layers
from localspec.program.parallel.sharding import IndivisibleError
from localspec.program.parallel.shards import Shards
from localspec.program.parallel.tensor_parallel import split_tensors
from localspec.program.planner import products_a_row, weight_bytes_read
from localspec.program.recorder import PassKind, Program

CARD_BYTES_A_SECOND = 620e9  # that an R9700 reads of its memory
BUS_BYTES_A_SECOND = 28e9  # and of the host's, over sixteen lanes of PCIe 4
_CARD_PRODUCTS_A_SECOND = 60e12  # in its matmuls of prefill
_TURN_PROMPT_TOKENS, _TURN_ROUNDS = 2048, 130  # an agent's usual turn
_GAIN_OVER_COST = 1.5  # that tensor parallelism must promise before auto takes it for speed

Split = Literal["tensor", "layer"]


@dataclass(frozen=True)
class SplitOptions:
    split: Split | None = None  # None takes tensor if the cards are alike and the shapes allow, else layer
    shares: Sequence[float] | None = None  # by rank, for a layer split; None goes by free memory
    one_will_do: bool = False  # more cards are used only if that is faster or needed

    def check(self, cards: int, example: str) -> None:
        """For options that the user gave."""
        if cards < 2:
            raise LocalspecError(f"--split and --tensor-split need two cards or more, {example}.")
        if self.shares and len(self.shares) != cards:
            raise LocalspecError(
                f"--tensor-split has {len(self.shares)} shares for {cards} cards. Give one for each, such as 3,1."
            )


@dataclass(frozen=True)
class Placement:
    capacities: Capacities  # of the ranks in use
    split: Split | None
    shards: Shards
    draft: "Placement | None" = None  # on capacities.draft
    resident_experts: Sequence[float] | None = None  # by rank, if they are in the host's memory: the share with slots
    vision: "Placement | None" = None  # the tower's, on one rank. No usage counts it
    streamed: bool = False  # its weights stay in the host's memory
    why_not_tensor: str | None = None  # of a layer split that was not asked for

    def describe(self, capacities: Capacities) -> str:
        split = self.split and f"{self.split} split" + (f" ({self.why_not_tensor})" if self.why_not_tensor else "")
        return capacities.describe(split)

    @property
    def programs(self) -> list[Program]:
        """Whole, and without those on the draft device."""
        return list(self.shards.programs[0])

    @cached_property
    def usages(self) -> list[Usage]:
        """By rank. A rank's part of a buffer is listed under the whole buffer."""
        wholes = {part.buffer: whole for whole, parts in self.shards.parts.items() for part in parts}
        ranks = zip(self.capacities.ranks, self.shards.programs, strict=True)
        usages = (capacity.usage(list(programs.values())) for capacity, programs in ranks)
        return [
            replace(each, buffers={wholes.get(key, key): size for key, size in each.buffers.items()}) for each in usages
        ]

    def memories(self) -> list[tuple[Capacity, Usage]]:
        """Each memory once, since the draft device may share one with a rank."""
        found = {each.memory: (each, usage) for each, usage in zip(self.capacities.ranks, self.usages, strict=True)}
        for capacity, usage in self.draft.memories() if self.draft else ():
            shared, taken = found.get(capacity.memory, (capacity, Usage({}, {}, 0)))
            found[capacity.memory] = shared, taken + usage
        return list(found.values())


def plan(
    programs: Sequence[Program], capacities: Capacities, options: SplitOptions, drafting: Sequence[Program] = ()
) -> Placement:
    """`drafting` are those of the programs that run on the draft device, if there is one."""
    if not capacities.draft:
        return _place(programs, capacities, options)
    placement = _place([program for program in programs if program not in drafting], capacities, options)
    return replace(placement, draft=_unsplit(drafting, Capacities([capacities.draft])))


def _place(programs: Sequence[Program], capacities: Capacities, options: SplitOptions) -> Placement:
    ranks = capacities.ranks
    if len(ranks) == 1:
        return _unsplit(programs, capacities)
    tensor, obstacle = None, None
    if options.split == "tensor" or (not options.split and _alike(ranks)):
        try:
            tensor = Placement(capacities, "tensor", split_tensors(programs, len(ranks)))
        except IndivisibleError as error:
            if options.split:
                raise
            obstacle = error.cause
    elif not options.split:
        obstacle = "the cards differ"
    if options.one_will_do and not (tensor and _is_faster(tensor)):
        alone = _unsplit(programs, capacities)
        if alone.usages[0].total_bytes <= ranks[0].free_bytes and not alone.usages[0].experts.layers:
            return alone
    shares = options.shares or [each.free_bytes for each in ranks]
    # A layer split sends in one direction at a time, so no transport that polls can keep it in step.
    in_step = replace(capacities, transport="relay" if capacities.transport == "relay" else "safe")
    return tensor or Placement(in_step, "layer", split_layers(programs, shares), why_not_tensor=obstacle)


def _unsplit(programs: Sequence[Program], capacities: Capacities) -> Placement:
    return Placement(replace(capacities, ranks=capacities.ranks[:1]), None, Shards([{each: each for each in programs}]))


def _alike(ranks: Sequence[Capacity]) -> bool:
    free = [each.free_bytes for each in ranks]
    return len({each.compute_units for each in ranks}) == 1 and min(free) > 0.75 * max(free)


def _is_faster(placement: Placement) -> bool:
    """Than one card, over an agent's turn: its prefill, and the target's pass in each of its rounds."""
    shards, link = placement.shards.programs[0], placement.capacities.link_speed
    saved = cost = 0.0
    for whole, own in shards.items():
        if whole.verifies:
            saved += _TURN_ROUNDS * (weight_bytes_read(whole) - weight_bytes_read(own)) / CARD_BYTES_A_SECOND
            cost += _TURN_ROUNDS * len(own.collectives) * link.all_reduce_seconds
        elif whole.kind is PassKind.PREFILL:
            values = sum(op.x.width for op in own.collectives if isinstance(op, AllReduce))
            saved += _TURN_PROMPT_TOKENS * (products_a_row(whole) - products_a_row(own)) / _CARD_PRODUCTS_A_SECOND
            cost += _TURN_PROMPT_TOKENS * values * link.value_seconds
    return saved >= _GAIN_OVER_COST * cost
