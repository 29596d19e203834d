"""Running estimates of what a pass costs, by its rows and by the contexts of its sequences."""

import bisect
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np


class Load(NamedTuple):
    """What a pass does beside its matmuls."""

    sequences: float = 0  # each has a recurrent state to read and write
    positions: float = 0  # of the KV cache that attention reads
    scores: float = 0  # the positions that each row attends to, summed over the rows

    @classmethod
    def of(cls, contexts: Sequence[int], rows: Sequence[int]) -> Self:
        return cls(len(contexts), sum(contexts), sum(each * count for each, count in zip(contexts, rows, strict=True)))

    def times(self, other: "Load") -> float:
        return self.sequences * other.sequences + self.positions * other.positions + self.scores * other.scores


IDLE = Load()


class Cost(NamedTuple):
    rows: int
    seconds: float
    age: int  # in passes


class _Sample(NamedTuple):
    seconds: float
    load: Load


class _LoadShares:
    """What a unit of each kind of load costs, as a share of reading the weights.

    Two passes of equal rows differ only by their loads. A Kalman filter scales the `prior` by such differences.
    """

    NOISE = 0.1  # of a pass's time
    DRIFT = 1e-3  # the variance that each difference adds to the scales
    LEAST_EFFECT = 0.02  # on a pass's time, of a difference that is worth learning from
    SCALES = 0.05, 20.0

    def __init__(self, prior: Load) -> None:
        self.estimate, self._prior = prior, prior
        self._scales, self._covariance = np.ones(3), np.eye(3)

    def learn(self, before: _Sample, after: _Sample, weights_seconds: float) -> None:
        unit = weights_seconds / before.seconds
        effects = [unit * share * (b - a) for share, a, b in zip(self._prior, before.load, after.load, strict=True)]
        if max(map(abs, effects)) < self.LEAST_EFFECT:
            return
        gradient, noise = np.array(effects), self.NOISE * max(1, 1 + sum(effects))
        spread = self._covariance @ gradient
        variance = gradient @ spread + noise**2
        surprise = after.seconds / before.seconds - 1 - gradient @ self._scales
        surprise = np.clip(surprise, -3 * variance**0.5, 3 * variance**0.5)  # a hiccup of the machine teaches little
        self._scales = np.clip(self._scales + spread * surprise / variance, *self.SCALES)
        self._covariance += self.DRIFT * np.eye(3) - np.outer(spread, spread) / variance
        self.estimate = Load(*(self._scales * self._prior).tolist())


class PassCosts:
    """Seconds for a pass of each number of rows: the median of recent passes, and straight lines between those.

    Each pass is first brought to the load that is asked about. `shares` are a prior for that: see _LoadShares.
    An earlier run's costs fill the gaps. Only their proportions are trusted, since its context and load were others.
    """

    SAMPLES, SLOPES = 5, 32
    LIFETIME = 200  # in passes. One slow pass must not bar its row count for good
    EXTRA_ROW = 0.04  # of a pass, for a row more of each sequence: hopeful, so that unmeasured row counts get tried
    SHORTEST, LONGEST = 1e-9, 1e6  # seconds. Anything else is a timer's failure
    LEAST_KEPT = 0.05  # of a pass's time, however much of its load is taken away

    def __init__(self, earlier: Iterable[Cost] = (), shares: Load = IDLE) -> None:
        self._earlier, self._shares = list(earlier), _LoadShares(shares)
        self._samples: dict[int, deque[_Sample]] = {}
        self._medians: dict[int, _Sample] = {}
        self._measured_at: dict[int, int] = {}
        self._weights_seconds = 0.0  # of a pass with no load
        self._recent: deque[tuple[int, _Sample]] = deque(maxlen=self.SAMPLES)  # with their rows
        self._slopes: deque[tuple[float, int, int]] = deque(maxlen=self.SLOPES)  # seconds a row, rows, and when
        self.passes = 0  # timed in this run

    def __bool__(self) -> bool:
        return bool(self._medians or self._earlier)

    def age(self, rows: int) -> float:
        """The passes since the last of that many rows."""
        return self.passes - self._measured_at.get(rows, -math.inf)

    @property
    def score_seconds(self) -> float:
        """What a row costs for each position that it attends to."""
        return self._weights_seconds * self._shares.estimate.scores

    def observe(self, rows: int, seconds: float, load: Load = IDLE) -> None:
        if not self.SHORTEST <= seconds <= self.LONGEST:
            return
        self.passes += 1
        samples = self._samples.setdefault(rows, deque(maxlen=self.SAMPLES))
        samples.append(sample := _Sample(seconds, load))
        if len(samples) > 1:
            self._shares.learn(samples[-2], sample, self._weights_seconds)
        self._medians[rows] = sorted(samples, key=lambda each: self._at(each, load))[(len(samples) - 1) // 2]
        self._measured_at[rows] = self.passes
        if self._recent and (more := rows - self._recent[-1][0]):
            self._slopes.append(((seconds - self._at(self._recent[-1][1], load)) / more, abs(more), self.passes))
        while self._slopes and self.passes - self._slopes[0][2] > self.LIFETIME:
            self._slopes.popleft()
        self._recent.append((rows, sample))
        for stale in [count for count, at in self._measured_at.items() if self.passes - at > self.LIFETIME]:
            del self._samples[stale], self._medians[stale], self._measured_at[stale]
        self._earlier = [cost for cost in self._earlier if cost.age + self.passes <= self.LIFETIME]
        fewest = self._medians[min(self._medians)]
        self._weights_seconds = fewest.seconds / (1 + self._shares.estimate.times(fewest.load))

    def known(self, contexts: Sequence[int] | None = None) -> list[Cost]:
        """In order of rows, for sequences with these contexts, or the latest pass's. Each row has their mean."""
        latest = self._recent[-1][1].load if self._recent else IDLE
        count, positions = latest[:2] if contexts is None else (len(contexts), sum(contexts))
        mean = positions / max(1, count)
        now = {rows: self._at(each, Load(count, positions, rows * mean)) for rows, each in self._medians.items()}
        fresh = [Cost(rows, each, self.passes - self._measured_at[rows]) for rows, each in now.items()]
        changes = [now[cost.rows] / cost.seconds for cost in self._earlier if cost.rows in now]
        if fresh and not changes:  # nothing relates the two runs
            return sorted(fresh)
        scale = statistics.median_low(changes or [1])
        gaps = (cost for cost in self._earlier if cost.rows not in now)
        return sorted([*fresh, *(Cost(rows, scale * seconds, age + self.passes) for rows, seconds, age in gaps)])

    def up_to(self, most_rows: int, contexts: Sequence[int] | None = None) -> list[float]:
        """The cost of 1, 2, ... most_rows rows. Until one is timed, the prior is that they are free, so one is run."""
        known = self.known(contexts) or [Cost(1, 0.0, 0)]
        counts, costs = [cost.rows for cost in known], [cost.seconds for cost in known]
        for index in reversed(range(len(costs) - 1)):  # fewer rows are never slower: such a measurement is noise
            costs[index] = min(costs[index], costs[index + 1])
        mean_slope = (costs[-1] - costs[0]) / max(1, counts[-1] - counts[0])

        def cost(rows: int) -> float:
            if rows <= counts[0]:
                return costs[0] / (1 + self.EXTRA_ROW * (counts[0] - rows))
            if rows > counts[-1]:
                return costs[-1] + max(mean_slope, self.EXTRA_ROW * costs[0]) * (rows - counts[-1])
            above = bisect.bisect_left(counts, rows)
            share = (rows - counts[above - 1]) / (counts[above] - counts[above - 1])
            return costs[above - 1] + share * (costs[above] - costs[above - 1])

        return [cost(rows) for rows in range(1, most_rows + 1)]

    def batched_up_to(self, most_rows: int, contexts: Sequence[int]) -> list[float]:
        """The same for several sequences, as a straight line through the latest passes. One must have been timed.

        Few of a batch's row counts recur, and their times would differ by the machine's drift as much as by their rows.
        So the slope is a median over consecutive passes, weighted by how far their rows differ.
        """
        count, mean = len(contexts), sum(contexts) / len(contexts)
        latest = [(rows, self._at(each, Load(count, count * mean, rows * mean))) for rows, each in self._recent]
        slopes = [(slope + self.score_seconds * mean, rows) for slope, rows, _ in self._slopes]
        slopes = sorted([*slopes, (self.EXTRA_ROW / count * min(seconds for _, seconds in latest), count)])
        weights = list(accumulate(rows for _, rows in slopes))
        slope = max(0.0, slopes[bisect.bisect_left(weights, weights[-1] / 2)][0])
        plain = statistics.median(seconds + slope * (count - rows) for rows, seconds in latest)
        plain = max(plain, slope * count, self.SHORTEST)  # a pass costs at least what its rows do
        return [plain + slope * (rows - count) for rows in range(1, most_rows + 1)]

    def _at(self, sample: _Sample, load: Load) -> float:
        """What that pass would have taken under this load."""
        shares = self._shares.estimate
        change = self._weights_seconds * (shares.times(load) - shares.times(sample.load))
        return max(sample.seconds + change, self.LEAST_KEPT * sample.seconds)
