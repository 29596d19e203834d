"""Tries both ways of exchanging on the user's own pair of cards."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.parallel.cluster import LinkedCards
from localspec.backends.gpu.parallel.link import FastLink, Link, SafeLink
from localspec.errors import LocalspecError
from localspec.program import ops
from localspec.program.operands import MAX_DECODE_ROWS, Ring, Tensor
from localspec.program.parallel.sharding import Shard
from localspec.program.parallel.shards import Shards
from localspec.program.recorder import Program
from localspec.program.step_buffers import Span

SETTING = "LOCALSPEC_EXCHANGE"
_WIDTH, _EXCHANGES = 5120, 8
_ROWS = (MAX_DECODE_ROWS, 1, 8, 3, 8)  # the last pass is timed: the payload of the 27B's usual round
_PATIENCE = 1 << 19


@dataclass(frozen=True)
class LinkReport:
    way: str  # that a tensor split uses: fast or safe
    why_not_fast: str | None
    microseconds: dict[str, float]  # of one exchange, for each way that works


def try_link(open_card: Callable[[int], GpuDevice], *, safe_kernels: bool) -> LinkReport:
    """Opens the two cards for itself, since a card's memory is freed only when it is closed."""
    setting = os.environ.get(SETTING, "auto").lower() or "auto"
    if setting not in ("auto", "safe"):
        raise LocalspecError(f"{SETTING} must be auto or safe, not {setting!r}.")
    with ExitStack() as stack:
        cards = []
        for card in range(2):
            cards.append(open_card(card))
            stack.callback(cards[-1].close)
        for each in cards:
            stack.callback(each.driver.drain)
        trial = _Trial(cards)
        if (safe := trial.microseconds(SafeLink(cards, trial.linked.box_bytes))) is None:
            raise LocalspecError(
                "Data sent between the two cards through the host's memory comes out wrong.\n"
                "Check that both are seated well and that memory is not overclocked, or use one card."
            )
        if setting == "safe" or safe_kernels:
            reason = f"{SETTING} is safe" if setting == "safe" else "--kernels is safe"
        elif not reach_each_other(cards):
            reason = "the cards have no peer access, which needs a large BAR, iommu=pt and two of the CPU's own slots"
        elif (fast := trial.microseconds(FastLink(cards, trial.linked.box_bytes, _PATIENCE))) is None:
            reason = "data written into the other card's memory was damaged, or did not arrive"
        else:
            return LinkReport("fast", None, {"fast": fast, "safe": safe})
        return LinkReport("safe", reason, {"safe": safe})


def reach_each_other(cards: Sequence[GpuDevice]) -> bool:
    return all(cards[card].driver.reach(cards[1 - card].driver.card) for card in range(2))


class _Trial:
    """Each card adds its own rows to a running sum, again and again."""

    def __init__(self, cards: Sequence[GpuDevice]) -> None:
        self._inputs = Ring.of("rows", MAX_DECODE_ROWS, _WIDTH)
        self._outputs = Ring.of("sums", MAX_DECODE_ROWS, _WIDTH)
        programs = [self._program(card) for card in range(2)]
        self._whole = programs[0]
        shards = Shards(tuple({self._whole: program} for program in programs))
        self.linked = LinkedCards(cards, shards, [lambda *_: None] * 2)

    def microseconds(self, link: Link) -> float | None:
        """None if any result is wrong."""
        self.linked.connect(link)
        rng, seconds = np.random.default_rng(0), 0.0
        for rows in _ROWS:
            inputs = rng.standard_normal((2, rows, _WIDTH), np.float32)
            for card, own in zip(self.linked.cards, inputs, strict=True):
                card.write(self._inputs.buffer, own)
            stopwatch = self.linked.run(self._whole, Span(0, rows))
            self.linked.wait()
            expected = (inputs[0] + inputs[1]) * 2 ** (_EXCHANGES - 1)
            results = (card.read(self._outputs.buffer, 0, rows) for card in self.linked.cards)
            if link.failed or not all(np.array_equal(result, expected) for result in results):
                return None
            seconds = stopwatch.seconds
        return 1e6 * seconds / _EXCHANGES

    def _program(self, card: int) -> Program:
        sums = [Tensor(_WIDTH) for _ in range(_EXCHANGES + 1)]
        exchanges = (ops.AllReduce(Shard(card, 2), x, out) for x, out in pairwise(sums))
        return Program(
            (ops.LoadHidden(self._inputs, 0, sums[0]), *exchanges, ops.SaveHidden(sums[-1], None, self._outputs, 0)),
            MAX_DECODE_ROWS,
        )
