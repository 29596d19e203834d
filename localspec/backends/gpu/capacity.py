"""Cards, for planning."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from localspec.backends.capacity import Capacities, Capacity, Usage
from localspec.backends.gpu.calls import ceil_div
from localspec.backends.gpu.layout import Layout, StreamedLayout
from localspec.backends.gpu.lowering.collectives import exchanges
from localspec.backends.gpu.runtime.driver import ALIGNMENT
from localspec.backends.gpu.tuning_file import switched
from localspec.backends.gpu.variants import Variants
from localspec.program import ops
from localspec.program.recorder import Program

_R9700_BYTES, _R9700_COMPUTE_UNITS = 32_624 << 20, 64


def card_capacity(
    name: str, description: str, free_bytes: int, compute_units: int, variants: Variants, *, fast_link: bool
) -> Capacity:
    def usage(variants: Variants, programs: Sequence[Program]) -> Usage:
        """Under tensor parallelism, the fast transport has a mailbox of two boxes on the card for each peer."""
        own, every_op = Layout(programs, variants).usage(), (op for program in programs for op in program.ops)
        peers = next((op.shard.world - 1 for op in every_op if isinstance(op, ops.AllReduce) and fast_link), 0)
        mailboxes = peers * ceil_div(2 * box_bytes(programs), ALIGNMENT) * ALIGNMENT
        return replace(own, scratch_bytes=own.scratch_bytes + mailboxes)

    whole, offloading = (
        Capacity(name, description, free_bytes, each.most_prefill_rows, partial(usage, each), compute_units)
        for each in (variants, replace(variants, resident_experts=0))
    )
    streaming = replace(whole, usage=lambda programs: StreamedLayout(programs, variants).usage())
    return replace(whole, offloading=replace(offloading, streaming=streaming), streaming=streaming)


def empty_r9700s(count: int) -> Capacities:
    """With peer access, and not tuned."""
    variants = Variants(**switched())
    cards = [
        card_capacity(f"R9700 {rank + 1}", "R9700", _R9700_BYTES, _R9700_COMPUTE_UNITS, variants, fast_link=True)
        for rank in range(count)
    ]
    return Capacities(
        cards, transport="fast", name=("one", "two", "three", "four")[count - 1] + " R9700" + "s" * (count > 1)
    )


def box_bytes(programs: Sequence[Program]) -> int:
    """Of one of a mailbox's two boxes."""
    collectives = ((op, each.rows_of(op, each.max_rows)) for each in programs for op in each.collectives)
    return max((each.payload_bytes(rows) for op, rows in collectives for each in exchanges(op, rows)), default=0)
