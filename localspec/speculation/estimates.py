"""Running estimates of acceptance and of cost. Old evidence fades, so no early verdict lasts for ever."""

import bisect
import statistics
from collections import deque


class Chance:
    """How often one kind of draft is accepted: recent outcomes, which a prior joins as a few of the oldest."""

    PRIOR_WEIGHT = 4.0  # in outcomes
    KEPT_PER_OUTCOME = 0.97
    KEPT_PER_IDLE_TOKEN = 0.998  # sets what retrying a useless drafter costs: about 0.6% of the time

    def __init__(self) -> None:
        self._hits = self._tries = 0.0
        self._prior_weight = self.PRIOR_WEIGHT

    def estimate(self, prior: float) -> float:
        return (self._hits + self._prior_weight * prior) / (self._tries + self._prior_weight)

    def observe(self, hit: float) -> None:
        self._hits = self._hits * self.KEPT_PER_OUTCOME + hit
        self._tries = self._tries * self.KEPT_PER_OUTCOME + 1
        self._prior_weight *= self.KEPT_PER_OUTCOME

    def fade(self, idle_tokens: int) -> None:
        """Drifts back to the prior, which is hopeful. That is what gets a paused drafter tried again."""
        kept = self.KEPT_PER_IDLE_TOKEN**idle_tokens
        self._hits *= kept
        self._tries *= kept
        self._prior_weight += (1 - kept) * (self.PRIOR_WEIGHT - self._prior_weight)


class PassCosts:
    """Seconds for a pass of each number of rows: the median of recent passes, and straight lines between those."""

    SAMPLES = 5
    LIFETIME = 200  # in passes. Costs grow with the context, and one slow pass must not bar its row count for good
    EXTRA_ROW = 0.04  # a hopeful guess, as a share of a pass, so that row counts not yet measured get tried

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._medians: dict[int, float] = {}
        self._measured_at: dict[int, int] = {}
        self._passes = 0

    def __bool__(self) -> bool:
        return bool(self._medians)

    def observe(self, rows: int, seconds: float) -> None:
        self._passes += 1
        samples = self._samples.setdefault(rows, deque(maxlen=self.SAMPLES))
        samples.append(seconds)
        self._medians[rows], self._measured_at[rows] = statistics.median_low(samples), self._passes
        for stale in [count for count, at in self._measured_at.items() if self._passes - at > self.LIFETIME]:
            del self._samples[stale], self._medians[stale], self._measured_at[stale]

    def up_to(self, most_rows: int) -> list[float]:
        """The cost of 1, 2, ... most_rows rows."""
        counts = sorted(self._medians)
        costs = [self._medians[count] for count in counts]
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
