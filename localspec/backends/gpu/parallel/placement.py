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
from localspec.program.parallel.sharding import IndivisibleError
from localspec.program.parallel.shards import Shards
from localspec.program.parallel.tensor_parallel import split_tensors
from localspec.program.planner import weight_bytes_read
from localspec.program.recorder import Program
from localspec.program.step_buffers import Span

R9700_BYTES, R9700_COMPUTE_UNITS = 32_624 << 20, 64
_BYTES_A_SECOND = 620e9
_GAIN_OVER_COST = 1.5  # that a second card must promise before auto takes it for speed

Split = Literal["one", "tensor", "layer"]


@dataclass(frozen=True)
class CardCapacity:
    """A card, as far as planning goes."""

    place: str
    free_bytes: int
    compute_units: int
    variants: Variants = field(default_factory=Variants)


@dataclass(frozen=True)
class DeviceOptions:
    split: Split | None = None  # None takes tensor if the cards are alike and the shapes allow, else layer
    shares: tuple[float, float] | None = None  # for a layer split; None goes by free memory
    one_will_do: bool = False  # the second card is used only if that is faster or needed


@dataclass(frozen=True)
class Arrangement:
    split: Split
    shards: Shards
    usages: list[Usage]  # of the cards in use


def arrange(
    programs: Sequence[Program],
    capacities: Sequence[CardCapacity],
    device_options: DeviceOptions,
    exchange_seconds: float,
    *,
    fast: bool,
) -> Arrangement:
    """`fast` tells whether a tensor split would exchange the fast way, whose mailboxes are on the cards."""

    def arranged(split: Split) -> Arrangement:
        if split == "tensor":
            shards = split_tensors(programs, len(capacities))
        elif split == "layer":
            shards = split_layers(programs, device_options.shares or [each.free_bytes for each in capacities])
        else:
            shards = Shards(({program: program for program in programs},))
        usages = [
            _usage(shards, card, capacities[card], fast and split == "tensor") for card in range(len(shards.programs))
        ]
        return Arrangement(split, shards, usages)

    if len(capacities) == 1 or device_options.split:
        return arranged(device_options.split or "one")
    try:
        halved = arranged("tensor") if _alike(*capacities) else None
    except IndivisibleError:
        halved = None
    if device_options.one_will_do and not (halved and _gains(halved.shards, exchange_seconds)):
        alone = arranged("one")
        if alone.usages[0].total_bytes <= alone.usages[0].free_bytes:
            return alone
    return halved or arranged("layer")


def _usage(shards: Shards, card: int, capacity: CardCapacity, has_mailbox: bool) -> Usage:
    programs = list(shards.programs[card].values())
    wholes = {parts[card]: whole for whole, parts in shards.parts.items()}
    usage = Layout(programs, capacity.variants).usage(capacity.place, capacity.free_bytes, wholes)
    mailbox = ceil_div(2 * box_bytes(programs), ALIGNMENT) * ALIGNMENT if has_mailbox else 0
    return replace(usage, scratch_bytes=usage.scratch_bytes + mailbox)


def _alike(first: CardCapacity, second: CardCapacity) -> bool:
    free = sorted((first.free_bytes, second.free_bytes))
    return first.compute_units == second.compute_units and free[0] > 0.75 * free[1]


def _gains(shards: Shards, exchange_seconds: float) -> bool:
    verifying = [
        (whole, own)
        for whole, own in shards.programs[0].items()
        if whole.ops[-1:] and isinstance(whole.ops[-1], ops.Verify)
    ]
    saved = sum(weight_bytes_read(whole) - weight_bytes_read(own) for whole, own in verifying) / _BYTES_A_SECOND
    exchanges = sum(isinstance(op, ops.Collective) for _, own in verifying for op in own.ops)
    return saved >= _GAIN_OVER_COST * exchanges * exchange_seconds


class AbsentCards(Device):
    """Empty R9700s that reach each other, to plan for."""

    prefill_rows, on_card, threads = PREFILL_ROWS, True, 1

    def __init__(self, count: int, device_options: DeviceOptions | None = None) -> None:
        self._capacities = [
            CardCapacity(f"R9700 {number + 1}", R9700_BYTES, R9700_COMPUTE_UNITS) for number in range(count)
        ]
        self._device_options = device_options or DeviceOptions()
        self.description = "one R9700" if count == 1 else "two R9700s"

    def usage(self, programs: Sequence[Program]) -> list[Usage]:
        arrangement = arrange(programs, self._capacities, self._device_options, 0, fast=True)
        if arrangement.split != "one":
            self.description = f"two R9700s, {arrangement.split} split"
        return arrangement.usages

    def free_memory(self) -> dict[str, int]:
        return {capacity.place: capacity.free_bytes for capacity in self._capacities}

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
