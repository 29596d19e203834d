"""Decides how programs are spread over two cards, and what that takes of each. No card is needed for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from numpy.typing import NDArray

from localspec.backends.device import Device, LoadProgress, Stopwatch, Usage
from localspec.backends.gpu.calls import ceil_div
from localspec.backends.gpu.device import PREFILL_ROWS
from localspec.backends.gpu.layout import Layout
from localspec.backends.gpu.parallel.link import box_bytes
from localspec.backends.gpu.runtime.driver import ALIGNMENT
from localspec.backends.gpu.variants import Variants
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.operands import Buffer
from localspec.program.parallel.layer_split import split_layers
from localspec.program.parallel.shards import Division, IndivisibleError
from localspec.program.parallel.tensor_parallel import split_tensors
from localspec.program.planner import weight_bytes_read
from localspec.program.recorder import Program
from localspec.program.step_buffers import Span

R9700_BYTES, R9700_COMPUTE_UNITS = 32_624 << 20, 64
_BYTES_A_SECOND = 620e9
_GAIN_OVER_COST = 1.5  # that a second card must promise before auto takes it for speed

Split = Literal["one", "tensor", "layer"]


@dataclass(frozen=True)
class Room:
    """A card, as far as planning goes."""

    place: str
    free_bytes: int
    compute_units: int
    variants: Variants = field(default_factory=Variants)


@dataclass(frozen=True)
class Wishes:
    split: Split | None = None  # None takes tensor if the cards are alike and the shapes allow, else layer
    shares: tuple[float, float] | None = None  # for a layer split; None goes by free memory
    one_will_do: bool = False  # the second card is used only if that is faster or needed


@dataclass(frozen=True)
class Arrangement:
    split: Split
    division: Division
    usages: list[Usage]  # of the cards in use


def arrange(
    programs: Sequence[Program], rooms: Sequence[Room], wishes: Wishes, exchange_seconds: float, *, fast: bool
) -> Arrangement:
    """`fast` tells whether a tensor split would exchange the fast way, whose mailboxes are on the cards."""

    def arranged(split: Split) -> Arrangement:
        if split == "tensor":
            division = split_tensors(programs)
        elif split == "layer":
            first, second = wishes.shares or (rooms[0].free_bytes, rooms[1].free_bytes)
            division = split_layers(programs, first / (first + second))
        else:
            division = Division(({program: program for program in programs},))
        usages = [
            _usage(division, card, rooms[card], fast and split == "tensor") for card in range(len(division.programs))
        ]
        return Arrangement(split, division, usages)

    if len(rooms) == 1 or wishes.split:
        return arranged(wishes.split or "one")
    try:
        halved = arranged("tensor") if _alike(*rooms) else None
    except IndivisibleError:
        halved = None
    if wishes.one_will_do and not (halved and _gains(halved.division, exchange_seconds)):
        alone = arranged("one")
        if alone.usages[0].total_bytes <= alone.usages[0].free_bytes:
            return alone
    return halved or arranged("layer")


def _usage(division: Division, card: int, room: Room, has_mailbox: bool) -> Usage:
    programs = list(division.programs[card].values())
    wholes = {parts[card]: whole for whole, parts in division.parts.items()}
    usage = Layout(programs, room.variants).usage(room.place, room.free_bytes, wholes)
    mailbox = ceil_div(2 * box_bytes(programs), ALIGNMENT) * ALIGNMENT if has_mailbox else 0
    return replace(usage, scratch_bytes=usage.scratch_bytes + mailbox)


def _alike(first: Room, second: Room) -> bool:
    free = sorted((first.free_bytes, second.free_bytes))
    return first.compute_units == second.compute_units and free[0] > 0.75 * free[1]


def _gains(division: Division, exchange_seconds: float) -> bool:
    verifying = [
        (whole, own)
        for whole, own in division.programs[0].items()
        if whole.ops[-1:] and isinstance(whole.ops[-1], ops.Verify)
    ]
    saved = sum(weight_bytes_read(whole) - weight_bytes_read(own) for whole, own in verifying) / _BYTES_A_SECOND
    exchanges = sum(isinstance(op, ops.Exchange) for _, own in verifying for op in own.ops)
    return saved >= _GAIN_OVER_COST * exchanges * exchange_seconds


class AbsentCards(Device):
    """Empty R9700s that reach each other, to plan for."""

    prefill_rows, on_card, exact_prefill, threads = PREFILL_ROWS, True, False, 1

    def __init__(self, count: int, wishes: Wishes | None = None) -> None:
        self._rooms = [Room(f"R9700 {number + 1}", R9700_BYTES, R9700_COMPUTE_UNITS) for number in range(count)]
        self._wishes = wishes or Wishes()
        self.description = "one R9700" if count == 1 else "two R9700s"

    def usage(self, programs: Sequence[Program]) -> list[Usage]:
        arrangement = arrange(programs, self._rooms, self._wishes, 0, fast=True)
        if arrangement.split != "one":
            self.description = f"two R9700s, {arrangement.split} split"
        return arrangement.usages

    def free_memory(self) -> dict[str, int]:
        return {room.place: room.free_bytes for room in self._rooms}

    def load(self, programs: Sequence[Program], progress: LoadProgress) -> None:
        raise self._absent()

    def run(self, program: Program, span: Span) -> Stopwatch:
        raise self._absent()

    def write(self, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        raise self._absent()

    def read(self, buffer: Buffer, start: int = 0, count: int | None = None) -> NDArray[Any]:
        raise self._absent()

    def close(self) -> None:
        pass

    def _absent(self) -> LocalspecError:
        return LocalspecError(f"Nothing can run on {self.description} in a plan.")
