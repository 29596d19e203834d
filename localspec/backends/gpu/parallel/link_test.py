"""Tests the transports on the user's own cards, in a child process, since peer access can hang or crash it."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from localspec.backends.capacity import LinkSpeed, Transport
from localspec.backends.device import DeviceFaultError
from localspec.backends.gpu.checks.isolation import ChildEndedError, Isolated
from localspec.backends.gpu.checks.self_test import cause_of
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.gpu.parallel.link import DAMAGE_CURE, Link, NoPeerAccessError
from localspec.backends.gpu.parallel.peer_record import PeerRecord
from localspec.backends.gpu.runtime.cards import open_driver
from localspec.backends.gpu.runtime.driver import Card, LaunchError, OutOfMemoryError
from localspec.backends.gpu.tuning_file import variants_for
from localspec.backends.placement import Placement
from localspec.errors import DeviceLostError, LocalspecError
from localspec.program import ops
from localspec.program.batch import Batch, Span
from localspec.program.operands import Ring, Tensor
from localspec.program.parallel.sharding import Shard
from localspec.program.parallel.shards import Shards
from localspec.program.recorder import Program

SETTING = "LOCALSPEC_EXCHANGE"
_WIDTH, _ALL_REDUCES = 5120, 8
_ROUND_ROWS, _LONG_ROWS = 8, 64  # those of the 27B's usual round, and enough to be bound by the bus
_ROWS = (1, _ROUND_ROWS, 3, _LONG_ROWS, _ROUND_ROWS)
_MOST_VALUE = 1 << 11  # whole numbers below it, and sums of four, are not rounded on the bus
_HASTE = 8
_FAULTS = (ChildEndedError, DeviceLostError)
_REFUSALS = (LaunchError, OutOfMemoryError)  # of a graph, or of the fine-grained memory that a mailbox on a card needs


@dataclass(frozen=True)
class LinkReport:
    way: Transport  # the fastest that works
    why_not_fast: str | None
    speeds: dict[Transport, LinkSpeed]  # of that one and of the surest


def surest_transport(cards: Sequence[Card]) -> Transport:
    return "relay" if len({card.kind for card in cards}) > 1 else "safe"


def try_link(cards: Sequence[Card], *, safe_kernels: bool) -> LinkReport:
    setting = os.environ.get(SETTING, "auto").lower() or "auto"
    if setting not in ("auto", "host", "safe"):
        raise LocalspecError(f"{SETTING} must be auto, host or safe, not {setting!r}.")
    with Isolated() as child:

        def speed_of(way: Transport) -> LinkSpeed | None:
            return child.call(_time_all_reduces, cards, way, safe_kernels, _WIDTH)

        if (sure := speed_of(surest := surest_transport(cards))) is None:
            raise LocalspecError(
                f"Data sent between the cards through the host's memory comes out wrong.\n{DAMAGE_CURE}"
            )
        if surest == "relay":
            return LinkReport(surest, "the cards are of two vendors", {surest: sure})
        if safe_kernels or setting == "safe":
            return LinkReport(surest, "--kernels is safe" if safe_kernels else f"{SETTING} is safe", {surest: sure})
        record = PeerRecord(cards)
        reason = f"{SETTING} is host" if setting == "host" else record.fault()
        if not reason:
            try:
                with record.attempt():
                    speed = speed_of("fast")
            except _FAULTS as error:
                reason = record.remember(f"the test of peer access did not finish: {cause_of(error)}")
            except NoPeerAccessError:
                reason = "the cards have no peer access, which needs a large BAR, iommu=pt and the CPU's own slots"
            except _REFUSALS as error:
                reason = f"the runtime refused the test of peer access: {cause_of(error)}"
            else:
                if speed:
                    return LinkReport("fast", None, {"fast": speed, surest: sure})
                reason = "data written into another card's memory was damaged, or did not arrive"
        try:
            if speed := speed_of("host"):
                return LinkReport("host", reason, {"host": speed, surest: sure})
            reason += "; a running kernel did not see another card's data in the host's memory"
        except (*_FAULTS, *_REFUSALS) as error:
            reason += f"; the test of the host exchange did not finish: {cause_of(error)}"
        return LinkReport(surest, reason, {surest: sure})


def _time_all_reduces(cards: Sequence[Card], way: Transport, safe: bool, width: int) -> LinkSpeed | None:
    """None if a sum is wrong."""
    inputs, outputs = (Ring.of(name, _LONG_ROWS, width) for name in ("rows", "sums"))
    world, sums = len(cards), [Tensor(width) for _ in range(_ALL_REDUCES)]
    load, save = ops.LoadHidden(inputs, 0, x := Tensor(width)), ops.SaveHidden(sums[-1], None, outputs, 0)
    steps = list(zip([None, *sums], sums, strict=False))  # each adds to the one before
    chains = ([ops.AllReduce(Shard(rank, world), x, *step) for step in steps] for rank in range(world))
    programs = [Program((load, *chain, save), _LONG_ROWS) for chain in chains]
    variants = variants_for(cards[0], safe)  # which say whether graphs may be used
    devices = (GpuDevice(open_driver(card.kind, card.index), 1, variants, safe=safe) for card in cards)
    with closing(Cluster(devices, transport=surest_transport(cards))) as cluster:
        shards = Shards([{programs[0]: own} for own in programs])
        cluster.load(Placement(cluster.capacities(), "tensor", shards), lambda *_: None)
        if way != surest_transport(cards):
            cluster.connect(Link(cluster.cards, way, haste=_HASTE))
        rng, seconds = np.random.default_rng(0), {}
        for rows in _ROWS:
            values = rng.integers(1 - _MOST_VALUE, _MOST_VALUE, (world, rows, width)).astype(np.float32)
            for card, own in zip(cluster.cards, values, strict=True):
                card.write(inputs.buffer, own)
            stopwatch = cluster.run(programs[0], Batch(Span(0, rows)))
            try:
                cluster.wait()
            except DeviceFaultError:
                return None
            expected = values.sum(0) * _ALL_REDUCES
            if not all(np.array_equal(card.read(outputs.buffer, 0, rows), expected) for card in cluster.cards):
                return None
            seconds[rows] = stopwatch.seconds / _ALL_REDUCES
    return LinkSpeed(seconds[_ROUND_ROWS], seconds[_LONG_ROWS] / (_LONG_ROWS * width))
