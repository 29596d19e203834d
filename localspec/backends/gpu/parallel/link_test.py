"""Tests both links on the user's own pair of cards."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise, permutations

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
    with ExitStack() as stack:
        cards = []
        for rank in range(2):
            cards.append(open_card(rank))
            stack.callback(cards[-1].close)
        stack.callback((cluster := Cluster(cards)).close)
        test = _AllReduces(cluster)
        if (safe := test.microseconds()) is None:
            raise LocalspecError(
                "Data sent between the two cards through the host's memory comes out wrong.\n"
                "Check that both are seated well and that memory is not overclocked, or use one card."
            )
        if setting == "safe" or safe_kernels:
            reason = f"{SETTING} is safe" if setting == "safe" else "--kernels is safe"
        elif not reach_each_other(cards):
            reason = "the cards have no peer access, which needs a large BAR, iommu=pt and two of the CPU's own slots"
        else:
            cluster.connect(FastLink(cards, cluster.box_bytes, _PATIENCE))
            if (fast := test.microseconds()) is not None:
                return LinkReport("fast", None, {"fast": fast, "safe": safe})
            reason = "data written into the other card's memory was damaged, or did not arrive"
        return LinkReport("safe", reason, {"safe": safe})


def reach_each_other(cards: Sequence[GpuDevice]) -> bool:
    return all(card.driver.reach(peer.driver.card) for card, peer in permutations(cards, 2))


class _AllReduces:
    """A chain of them, loaded on the safe link."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._inputs = Ring.of("rows", MAX_DECODE_ROWS, _WIDTH)
        self._outputs = Ring.of("sums", MAX_DECODE_ROWS, _WIDTH)
        programs = [self._program(rank) for rank in range(2)]
        self._whole = programs[0]
        shards = Shards(tuple({self._whole: program} for program in programs))
        cluster.load(Placement(cluster.capacities(), "tensor", shards), lambda *_: None)

    def microseconds(self) -> float | None:
        """None if any result is wrong."""
        rng, seconds = np.random.default_rng(0), 0.0
        for rows in _ROWS:
            inputs = rng.standard_normal((2, rows, _WIDTH), np.float32)
            for card, own in zip(self._cluster.cards, inputs, strict=True):
                card.write(self._inputs.buffer, own)
            stopwatch = self._cluster.run(self._whole, Batch(Span(0, rows)))
            try:
                self._cluster.wait()
            except DeviceFaultError:
                return None
            expected = (inputs[0] + inputs[1]) * 2 ** (_ALL_REDUCES - 1)
            results = (card.read(self._outputs.buffer, 0, rows) for card in self._cluster.cards)
            if not all(np.array_equal(result, expected) for result in results):
                return None
            seconds = stopwatch.seconds
        return 1e6 * seconds / _ALL_REDUCES

    def _program(self, rank: int) -> Program:
        sums = [Tensor(_WIDTH) for _ in range(_ALL_REDUCES + 1)]
        all_reduces = (ops.AllReduce(Shard(rank, 2), x, out) for x, out in pairwise(sums))
        return Program(
            (ops.LoadHidden(self._inputs, 0, sums[0]), *all_reduces, ops.SaveHidden(sums[-1], None, self._outputs, 0)),
            MAX_DECODE_ROWS,
        )
