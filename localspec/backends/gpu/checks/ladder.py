"""At load, steps down from graphs and the fast kernels as far as a card needs, and says so.

1. The self-test, on what this model uses. A family of kernels that fails is taken from the safe build.
2. The model's own launch lists, plainly and then as graphs. Unless the bits are the same, launches stay plain.

Several cards repeat some work and must get the same bits from it, so they step down together.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from localspec.backends.device import Device, LoadProgress
from localspec.backends.gpu.checks import rehearsal, self_test
from localspec.backends.gpu.checks.isolation import Isolated
from localspec.backends.gpu.checks.self_test import FAMILIES, CaseInfo, Scope, Setup
from localspec.backends.gpu.checks.self_test_record import Record
from localspec.backends.gpu.device import GpuDevice
from localspec.backends.gpu.parallel.cluster import Cluster
from localspec.backends.gpu.runtime import deadlines
from localspec.backends.gpu.runtime.deadlines import REPORT_CURE
from localspec.backends.gpu.runtime.driver import LaunchError, Manner
from localspec.backends.placement import Placement
from localspec.errors import LocalspecError

Warn = Callable[[str], None]

_LONGEST_PASS = 20  # as a multiple of the rehearsal's time, which is that of some 150 rows
_RETRY_CURE = f"{REPORT_CURE} After localspec doctor, the next load tests afresh."


class CheckedCluster(Cluster):
    def __init__(self, *arguments: Any, warn: Warn, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._warn = warn

    def load(self, placement: Placement, progress: LoadProgress) -> None:
        ladder = Ladder(self.cards, placement, self._warn)
        ladder.choose_kernels()
        super().load(placement, progress)
        ladder.choose_manner(self, self.cards)


class Ladder:
    def __init__(self, cards: Sequence[GpuDevice], placement: Placement, warn: Warn) -> None:
        self._cards, self._programs, self._warn = cards, placement.programs, warn
        self._name = " and ".join(str(card.driver.card) for card in cards)
        self._safe, self._variants = cards[0].safe, cards[0].variants
        share = max(placement.resident_experts) if placement.resident_experts else None
        tested = [*self._programs, *(placement.vision.programs if placement.vision else ())]
        self._scope = Scope.of(tested, replace(self._variants, resident_experts=share))
        self._record = Record.open([card.driver.card for card in cards], self._safe, self._variants, self._scope)

    def choose_kernels(self) -> None:
        """Before the model takes the card's memory."""
        record = self._record
        if record.safe_families is None:
            with Isolated() as child:
                record.safe_families = self._failing_families(child)
            record.save()
        for family, fault in record.safe_families.items():
            self._warn(
                f"{self._name} STEPPED DOWN to the safe {family} kernels, which are much slower, and launched without "
                f"graphs. The fast ones fail the self-test: {fault}.\n{_RETRY_CURE}"
            )
        for card in self._cards:
            card.stepped_down = self_test.kernels_of(record.safe_families)
            card.description += "".join(f", safe {family} kernels" for family in record.safe_families)
            card.driver.set_manner("marked")

    def choose_manner(self, device: Device, cards: Sequence[GpuDevice]) -> None:
        record, start = self._record, time.monotonic()
        expected = list(rehearsal.rehearse(device, cards, self._programs))  # marked, so a fault here names its kernel
        deadlines.allow(_LONGEST_PASS * (time.monotonic() - start))
        manner: Manner = "plain"
        if self._safe or record.safe_families:
            manner = "marked"  # which also makes the deadline one for each of these slow launches
        elif record.unnamed_fault:
            self._warn(
                f"{self._name} STEPPED DOWN to plain launches, each with a mark, until it is next loaded. Its last run "
                f"ended in a fault or a hang, and another will now name its kernel.\n{REPORT_CURE}"
            )
            manner, record.unnamed_fault = "marked", False
            record.save()
        elif self._variants.graphs:
            if fault := record.graph_fault or self._graph_fault(device, cards, expected):
                self._warn(f"{self._name} STEPPED DOWN to plain launches, which are slower: {fault}.\n{_RETRY_CURE}")
            else:
                manner = "in a graph"
        for card in cards:
            card.driver.set_manner(manner)
            card.driver.on_unnamed_fault = lambda: record.save(unnamed_fault=True)
        rehearsal.clear(cards)
        device.wait()

    def _failing_families(self, child: Isolated) -> dict[str, str]:
        """Each with the fault that it was stepped down for. Raises if the safe kernels fail too."""

        @cache
        def fault_with(case: CaseInfo, safe_families: frozenset[str]) -> str | None:
            for card in self._cards:
                setup = Setup(card.driver.card, self._variants, frozenset(FAMILIES) if self._safe else safe_families)
                if fault := self_test.fault_of(child, setup, self._scope, case, self_test.QUICK_COUNTS):
                    return f"{case.group}: {fault}"
            return None

        failing: dict[str, str] = {}
        cases = self_test.cases_of(self._scope, self._variants)
        # After each step down, the cases that launch those families run again.
        while case := next((each for each in cases if fault_with(each, each.families.intersection(failing))), None):
            fault, needed = fault_with(case, case.families.intersection(failing)), case.families
            if self._safe or fault_with(case, needed):
                raise LocalspecError(
                    f"{self._name} fails its self-test even with the safe kernels, so it would give wrong answers: "
                    f"{fault}.\nUse --device cpu. {REPORT_CURE}"
                )
            for family in sorted(needed - failing.keys()):
                if not fault_with(case, needed - {family}):
                    needed -= {family}
            failing |= {family: str(fault) for family in sorted(needed - failing.keys())}
        return failing

    def _graph_fault(self, device: Device, cards: Sequence[GpuDevice], expected: list[tuple[str, bytes]]) -> str | None:
        """Not remembered unless it ends the process: some runtimes' graphs go wrong in one process of several."""
        for card in cards:
            card.driver.on_unnamed_fault = lambda: self._record.save(graph_fault="its graphs faulted or hung at load")
        try:
            for card in cards:
                card.driver.set_manner("in a graph")
            for ours, theirs in zip(rehearsal.rehearse(device, cards, self._programs), expected, strict=True):
                if ours != theirs:
                    return f"a list of {ours[0]} gives other bits as a graph"
        except LaunchError as error:
            return self_test.cause_of(error)
        return None
