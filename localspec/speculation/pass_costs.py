"""A running estimate of what a pass costs, by its rows, the contexts of its sequences, and the experts it fetches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from localspec.backends.device import ExpertCounts
from localspec.program.operands import MAX_STEP_ROWS


class Load(NamedTuple):
    """What a pass does beside its matmuls."""

    sequences: float = 0  # each has a recurrent state to read and write
    positions: float = 0  # of the KV cache that attention reads
    scores: float = 0  # the positions that each row attends to, summed over the rows
    misses: float = 0  # experts that it fetches from the host's memory

    @classmethod
    def of(cls, contexts: Sequence[int], rows: Sequence[int], misses: int = 0) -> Self:
        scores = sum(each * count for each, count in zip(contexts, rows, strict=True))
        return cls(len(contexts), sum(contexts), scores, misses)


IDLE = Load()

_ROWS = np.arange(1, MAX_STEP_ROWS + 1)
_EXTRA_ROW = 0.04  # the prior of each row's term after the first: hopeful, so that more rows get tried
# How far those may be from it: all alike, by a random walk over the doublings of the rows, and each on its own.
# So what the last timed rows cost carries on to the next, and a kernel's tile may still make a step.
_DOUBLINGS = np.log2(_ROWS[:-1])
_ROW_COVARIANCE = 0.1**2 + 0.04**2 * np.minimum.outer(_DOUBLINGS, _DOUBLINGS) + 0.02**2 * np.eye(len(_DOUBLINGS))


class ExpertMisses:
    """The recent misses of a cache of experts: for each sequence's first row, and those that each draft adds."""

    KEPT_PER_PASS = 0.9
    PRIOR_DRAFTS = 2.0  # which miss as often as a first row. That is all that is left after a long time without drafts

    def __init__(self) -> None:
        self._first_misses = self._sequences = self._draft_misses = self._drafts = 0.0

    def observe(self, counts: ExpertCounts, sequences: int, drafts: int) -> None:
        kept = self.KEPT_PER_PASS
        self._first_misses = kept * self._first_misses + counts.misses - counts.draft_misses
        self._draft_misses = kept * self._draft_misses + counts.draft_misses
        self._sequences, self._drafts = kept * self._sequences + sequences, kept * self._drafts + drafts

    @property
    def a_sequence(self) -> float:
        return self._first_misses / self._sequences if self._sequences else 0

    @property
    def a_draft(self) -> float:
        return (self._draft_misses + self.PRIOR_DRAFTS * self.a_sequence) / (self._drafts + self.PRIOR_DRAFTS)


class PassCosts:
    """A pass's time is a sum of terms: one for each of its rows, and one for each unit of each kind of its load.

    A Kalman filter tracks them, as shares of the first row's, which reads the weights. The machine's drift scales all
    alike, so it is not taken for a cost of rows, and every pass teaches something of row counts that never recur.
    `shares` is the prior of the load's terms. `earlier` has another run's seconds by rows, to start from.
    """

    SHORTEST, LONGEST = 1e-9, 1e6  # seconds. Anything else is a timer's failure
    NOISE, DRIFT = 0.05, 0.03  # standard deviations: of one pass's time, and of the machine's speed between two
    FORGOTTEN = 0.001  # the way back to the prior at each pass, so that no slow moment bars drafts for good
    # In standard deviations. A pass can be slow by accident, but one that is too fast shows that the estimate is wrong.
    SLOW, FAST = 2.5, -4.0
    LOST = 100  # times its prior. No real term is that large, so noise has led the filter astray, and it starts again

    def __init__(self, earlier: Mapping[int, float] | None = None, shares: Load = IDLE) -> None:
        self._prior = np.array([1, *[_EXTRA_ROW] * (MAX_STEP_ROWS - 1), *shares])
        self._prior_covariance = np.diag(np.square([*[0] * MAX_STEP_ROWS, *shares], dtype=float))
        self._prior_covariance[1:MAX_STEP_ROWS, 1:MAX_STEP_ROWS] = _ROW_COVARIANCE
        self._terms, self._covariance = self._prior.copy(), self._prior_covariance.copy()
        # The relative change of the terms between two passes, as a covariance.
        self._change = np.full_like(self._covariance, self.DRIFT**2)
        # A load's term wanders by a share of its prior, not of itself. While the contexts stay alike, nothing tells it
        # from the first row's, and slow passes would make it grow exponentially.
        self._load_change = self.FORGOTTEN * np.diag(np.square([*[0.0] * MAX_STEP_ROWS, *shares]))
        self._change[1:MAX_STEP_ROWS, 1:MAX_STEP_ROWS] += self.FORGOTTEN * _ROW_COVARIANCE / _ROW_COVARIANCE[0, 0]
        self._unit = 0.0  # the first row's seconds
        self.passes = 0  # timed in this run
        self.misses = ExpertMisses()
        if earlier:
            rows, seconds = zip(*sorted(earlier.items()), strict=True)
            self._unit = seconds[0] / self._prior[: rows[0]].sum()
            between = np.interp(_ROWS[rows[0] - 1 : rows[-1]], rows, seconds)
            self._terms[rows[0] : rows[-1]] = np.diff(between).clip(0) / self._unit

    def __bool__(self) -> bool:
        return bool(self._unit)

    @property
    def score_seconds(self) -> float:
        """What a row costs for each position that it attends to."""
        return float(self._unit * self._terms[MAX_STEP_ROWS + Load._fields.index("scores")])

    def up_to(self, most_rows: int, contexts: Sequence[int] = ()) -> list[float]:
        """The seconds of 1, 2, ... most_rows rows, each at the mean context. Until a pass is timed they are 0."""
        sequence, position, score, miss = self._terms[MAX_STEP_ROWS:]
        fixed, row = sequence * len(contexts) + position * sum(contexts), score * sum(contexts) / max(1, len(contexts))
        if contexts:  # every row is charged as a draft, and then the first rows the difference
            fixed += miss * len(contexts) * (self.misses.a_sequence - self.misses.a_draft)
            row += miss * self.misses.a_draft
        seconds: list[float] = (self._unit * (fixed + np.cumsum(self._terms[:most_rows] + row))).tolist()
        return seconds

    def observe(self, rows: int, seconds: float, load: Load = IDLE) -> None:
        if not self.SHORTEST <= seconds <= self.LONGEST:
            return
        self.passes += 1
        terms = self._terms - self.FORGOTTEN * np.maximum(self._terms - self._prior, 0)
        covariance = (1 - self.FORGOTTEN) * self._covariance + self._change * np.outer(terms, terms) + self._load_change
        counts = np.concatenate([rows >= _ROWS, load])
        expected, spread = counts @ terms, covariance @ counts
        variance = counts @ spread + (self.NOISE * expected) ** 2
        if self.passes == 1 or (surprise := seconds / self._unit - expected) < self.FAST * variance**0.5:
            # Keeps only the proportions, and those as unsure as ever. It is sure of this pass's time alone.
            self._unit, surprise = seconds / expected, 0.0
            covariance = self._prior_covariance + np.outer(terms, terms)
            spread = covariance @ counts
            variance = counts @ spread + (self.NOISE * expected) ** 2
        variance = max(variance, surprise * variance**0.5 / self.SLOW)
        terms = np.maximum(terms + spread * surprise / variance, 0)
        terms[0] = first = max(terms[0], 0.5)
        self._unit, self._terms = self._unit * first, terms / first
        self._covariance = (covariance - np.outer(spread, spread) / variance) / first**2
        if (self._terms > self.LOST * self._prior).any():
            self._unit *= (counts @ self._terms) / (counts @ self._prior)
            self._terms, self._covariance = self._prior.copy(), self._prior_covariance.copy()
