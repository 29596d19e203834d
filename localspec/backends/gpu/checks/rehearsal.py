"""Runs every launch list of a loaded model from a known state, so that graphs can be compared with plain launches."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from localspec.backends.device import Device
from localspec.backends.gpu.calls import ceil_div
from localspec.backends.gpu.device import GpuDevice
from localspec.program.batch import Batch, Span
from localspec.program.operands import MAX_DECODE_ROWS, Buffer, Tensor
from localspec.program.ops import Embed, Propose
from localspec.program.recorder import Program
from localspec.program.step_buffers import CONTROL, Sampler

_MOST_COMPARED_BYTES = 2 << 20  # of one buffer: the tokens and the verify result, but no cache
_SAMPLING = {"seeded": 1, "temperature": 1, "top_k": 20, "top_p": 0.95, "repeat_penalty": 1, "forced": -1}


def rehearse(device: Device, cards: Sequence[GpuDevice], programs: Sequence[Program]) -> Iterator[tuple[str, bytes]]:
    """For each list, its description and the bits that it ends with. `cards` are those that make up the device.

    A list's last op reads the end of the residual stream, so those bits depend on every launch before it.
    """
    positions = _set_inputs(device, cards, programs)
    for program, *own_programs in zip(programs, *(card.layout.calls for card in cards), strict=True):
        lists = [card.layout.calls[own] for card, own in zip(cards, own_programs, strict=True)]
        position, fewest = 0, min(1, program.max_rows)
        for cap in sorted(lists[0]) if program.ops else ():
            # One sequence's lists run twice, with no wait between, as in a round. Longer ones take their fewest rows.
            counts = [rows for rows in ((cap, fewest) if cap <= MAX_DECODE_ROWS else (fewest,)) if rows < positions]
            # A verify pass under a grammar has graphs of its own.
            for masked in (False, True)[: 1 + program.verifies] if counts else ():
                for rows in counts[-1:] if masked else counts:
                    position = position if position + rows < positions else 0
                    _run(device, program, _spans(program, position, rows), masked=masked)
                    position += rows
                device.wait()
                ends = (_ending(card, own, counts[-1]) for card, own in zip(cards, own_programs, strict=True))
                yield f"{len(lists[0][cap])} launches for up to {cap} rows{' under a grammar' * masked}", b"".join(ends)
            fewest = cap + 1


def clear(cards: Sequence[GpuDevice]) -> None:
    """All but the weights, which leaves the buffers as loading promises them."""
    for card in cards:
        for pool in (card.layout.buffers, card.layout.scratch):
            for key, size in pool.sizes.items():
                card.driver.zero(pool.addresses[key], size)


def _set_inputs(device: Device, cards: Sequence[GpuDevice], programs: Sequence[Program]) -> int:
    """Returns the length of the context."""
    clear(cards)
    ops = [op for program in programs for op in program.ops]
    embeds = [op for op in ops if isinstance(op, Embed)]
    for op in embeds:
        device.write(op.tokens, np.random.default_rng(0).integers(op.table.entries, size=op.tokens.shape))
    return min((op.context for op in embeds), default=0)


def _spans(program: Program, position: int, rows: int) -> list[Span]:
    """A program that samples has an equal share of its rows for each slot, and they take as many slots as they need.

    The sequences have consecutive positions of one block table, which fits in any context. No two write the same place.
    """
    sampler, blocks = next(program.ops[-1].operands(Sampler), None), range(program.limits.pages)
    if not sampler:
        return [Span(position, rows)]
    share = ceil_div(program.max_rows, sampler.control.slots)
    firsts = enumerate(range(0, rows, share))
    return [Span(position + first, min(share, rows - first), slot=slot, blocks=blocks) for slot, first in firsts]


def _run(device: Device, program: Program, spans: Sequence[Span], *, masked: bool) -> None:
    last = program.ops[-1]
    for sampler, span in product(last.operands(Sampler), spans):
        control = np.zeros(1, CONTROL)
        for name, value in _SAMPLING.items():
            control[name] = value
        control["anchor"] = span.position + (span.rows - 1 if isinstance(last, Propose) and not last.block else 0)
        device.write(sampler.control, control, span.slot)
    if masked:
        device.run_masked(program, Batch(*spans), [], lambda _: None)
    else:
        device.run(program, Batch(*spans))


def _ending(card: GpuDevice, program: Program, rows: int) -> bytes:
    parts = []
    for op in program.ops[-1:]:
        for tensor in op.operands(Tensor):
            parts.append(np.empty((1 if op.per_sequence else rows, tensor.width), np.float32))
            card.staging.queue_read(card.layout.address_of(tensor), parts[-1])
        parts += card.read_many(
            [(buffer, 0, None) for buffer in op.operands(Buffer) if buffer.size_bytes <= _MOST_COMPARED_BYTES]
        )
    return b"".join(part.tobytes() for part in parts)
