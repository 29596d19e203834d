"""Tests both links on the user's own pair of cards."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from localspec.backends.device import DeviceFaultError
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.gpu.parallel.link import FastLink
from localspec.backends.placement import Placement
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.batch import Batch, Span
from localspec.program.operands import MAX_DECODE_ROWS, Ring, Tensor
from localspec.program.parallel.sharding import Shard
from localspec.program.parallel.shards import Shards
from localspec.program.recorder import Program

SETTING = "LOCALSPEC_EXCHANGE"
_WIDTH, _ALL_REDUCES = 5120, 8
_ROWS = (MAX_DECODE_ROWS, 1, 8, 3, 8)  # the last pass is timed: the payload of the 27B's usual round
_PATIENCE = 1 << 19


@dataclass(frozen=True)
class LinkReport:
    way: str  # that a tensor split uses: fast or safe
    why_not_fast: str | None
    microseconds: dict[str, float]  # of one all-reduce, for each way that works


def try_link(open_card: Callable[[int], GpuDevice], *, safe_kernels: bool) -> LinkReport:
    """Opens the two cards for itself, since a card's memory is freed only when it is closed."""
    setting = os.environ.get(SETTING, "auto").lower() or "auto"
    if setting not in ("auto", "safe"):
        raise LocalspecError(f"{SETTING} must be auto or safe, not {setting!r}.")
    with closing(Cluster(map(open_card, range(2)))) as cluster:
        microseconds = _load_all_reduces(cluster)
        if (safe := microseconds()) is None:
            raise LocalspecError(
                "Data sent between the two cards through the host's memory comes out wrong.\n"
                "Check that both are seated well and that memory is not overclocked, or use one card."
            )
        if setting == "safe" or safe_kernels:
            reason = f"{SETTING} is safe" if setting == "safe" else "--kernels is safe"
        elif not cluster.enable_peer_access():
            reason = "the cards have no peer access, which needs a large BAR, iommu=pt and two of the CPU's own slots"
        else:
            cluster.connect(FastLink(cluster.cards, _PATIENCE))
            if (fast := microseconds()) is not None:
                return LinkReport("fast", None, {"fast": fast, "safe": safe})
            reason = "data written into the other card's memory was damaged, or did not arrive"
        return LinkReport("safe", reason, {"safe": safe})


def _load_all_reduces(cluster: Cluster) -> Callable[[], float | None]:
    """Loads a chain of them on the safe link. The function gives the microseconds of one, or None if a sum is wrong."""
    inputs, outputs = (Ring.of(name, MAX_DECODE_ROWS, _WIDTH) for name in ("rows", "sums"))
    sums = [Tensor(_WIDTH) for _ in range(_ALL_REDUCES + 1)]
    load, save = ops.LoadHidden(inputs, 0, sums[0]), ops.SaveHidden(sums[-1], None, outputs, 0)
    chains = ([ops.AllReduce(Shard(rank, 2), x, out) for x, out in pairwise(sums)] for rank in range(2))
    programs = [Program((load, *chain, save), MAX_DECODE_ROWS) for chain in chains]
    shards = Shards([{programs[0]: own} for own in programs])
    cluster.load(Placement(cluster.capacities(), "tensor", shards), lambda *_: None)

    def microseconds() -> float | None:
        rng = np.random.default_rng(0)
        for rows in _ROWS:
            values = rng.standard_normal((2, rows, _WIDTH), np.float32)
            for card, own in zip(cluster.cards, values, strict=True):
                card.write(inputs.buffer, own)
            stopwatch = cluster.run(programs[0], Batch(Span(0, rows)))
            try:
                cluster.wait()
            except DeviceFaultError:
                return None
            expected = (values[0] + values[1]) * 2 ** (_ALL_REDUCES - 1)
            if not all(np.array_equal(card.read(outputs.buffer, 0, rows), expected) for card in cluster.cards):
                return None
        return 1e6 * stopwatch.seconds / _ALL_REDUCES

    return microseconds
