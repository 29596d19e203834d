"""Cards, for planning."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from localspec.backends.capacity import Capacities, Capacity, Usage
from localspec.backends.gpu.calls import ceil_div
from localspec.backends.gpu.layout import Layout
from localspec.backends.gpu.lowering.collectives import payload_bytes
from localspec.backends.gpu.runtime.driver import ALIGNMENT
from localspec.backends.gpu.tuning_file import switched
from localspec.backends.gpu.variants import Variants
from localspec.program import ops
from localspec.program.recorder import Program

_R9700_BYTES, _R9700_COMPUTE_UNITS = 32_624 << 20, 64
# A long pass needs nearly every absent expert, however long it is. More rows would take their scratch from the cache.
OFFLOADED_PREFILL_ROWS = 4096


def card_capacity(
    name: str, description: str, free_bytes: int, compute_units: int, variants: Variants, *, fast_link: bool
) -> Capacity:
    def usage(variants: Variants, programs: Sequence[Program]) -> Usage:
        """Under tensor parallelism, the fast transport has a mailbox of two boxes on the card for each peer."""
        own, every_op = Layout(programs, variants).usage(), (op for program in programs for op in program.ops)
        peers = next((op.shard.world - 1 for op in every_op if isinstance(op, ops.AllReduce) and fast_link), 0)
        mailboxes = peers * ceil_div(2 * box_bytes(programs), ALIGNMENT) * ALIGNMENT
        return replace(own, scratch_bytes=own.scratch_bytes + mailboxes)

    card = Capacity(name, description, free_bytes, variants.most_prefill_rows, partial(usage, variants), compute_units)
    without_experts = partial(usage, replace(variants, resident_experts=0))
    return replace(card, offloading=replace(card, prefill_rows=OFFLOADED_PREFILL_ROWS, usage=without_experts))


def empty_r9700s(count: int) -> Capacities:
    """With peer access, and not tuned."""
    variants = Variants(**switched())
    cards = [
        card_capacity(f"R9700 {rank + 1}", "R9700", _R9700_BYTES, _R9700_COMPUTE_UNITS, variants, fast_link=True)
        for rank in range(count)
    ]
    return Capacities(cards, transport="fast", name={1: "one R9700", 2: "two R9700s"}.get(count, f"{count} R9700s"))


def box_bytes(programs: Sequence[Program]) -> int:
    """Of one of a mailbox's two boxes."""
    payloads = (payload_bytes(op, each.rows_of(op, each.max_rows)) for each in programs for op in each.collectives)
    return max(payloads, default=0)
