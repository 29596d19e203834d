"""Running estimates of acceptance and of cost. Old evidence fades, so no early judgement lasts for ever."""

import bisect
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple


class AcceptanceRate:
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


class Trust:
    """Scales down the probabilities of a drafter that has only ever missed, as it may not fit its target at all."""

    PRIOR_ODDS = 9.0
    MISS_PROBABILITY = 0.4  # of a first draft, from a drafter that fits
    MISSES_KEPT_PER_IDLE_TOKEN = 0.99

    def __init__(self) -> None:
        self._misses, self._has_hit = 0.0, False

    @property
    def doubted(self) -> bool:
        return self._misses > 0 and not self._has_hit

    def estimate(self) -> float:
        odds = self.PRIOR_ODDS * self.MISS_PROBABILITY**self._misses
        return (1 + 1 / self.PRIOR_ODDS) * odds / (odds + 1) if self.doubted else 1

    def observe(self, hit: bool) -> None:
        self._misses, self._has_hit = self._misses + 1, self._has_hit or hit

    def fade(self, idle_tokens: int) -> None:
        self._misses *= self.MISSES_KEPT_PER_IDLE_TOKEN**idle_tokens


class Cost(NamedTuple):
    rows: int
    seconds: float
    age: int  # in passes


class PassCosts:
    """Seconds for a pass of each number of rows: the median of recent passes, and straight lines between those.

    An earlier run's costs fill the gaps. Only their proportions are trusted, since its context and load were others.
    """

    SAMPLES = 5
    LIFETIME = 200  # in passes. Costs grow with the context, and one slow pass must not bar its row count for good
    EXTRA_ROW = 0.04  # a hopeful guess, as a share of a pass, so that row counts not yet measured get tried
    SHORTEST, LONGEST = 1e-9, 1e6  # seconds. Anything else is a timer's failure

    def __init__(self, earlier: Iterable[Cost] = ()) -> None:
        self._earlier = list(earlier)
        self._samples: dict[int, deque[float]] = {}
        self._medians: dict[int, float] = {}
        self._measured_at: dict[int, int] = {}
        self.passes = 0  # timed in this run

    def __bool__(self) -> bool:
        return bool(self._medians or self._earlier)

    def observe(self, rows: int, seconds: float) -> None:
        if not self.SHORTEST <= seconds <= self.LONGEST:
            return
        self.passes += 1
        samples = self._samples.setdefault(rows, deque(maxlen=self.SAMPLES))
        samples.append(seconds)
        self._medians[rows], self._measured_at[rows] = statistics.median_low(samples), self.passes
        for stale in [count for count, at in self._measured_at.items() if self.passes - at > self.LIFETIME]:
            del self._samples[stale], self._medians[stale], self._measured_at[stale]
        self._earlier = [cost for cost in self._earlier if cost.age + self.passes <= self.LIFETIME]

    def known(self) -> list[Cost]:
        """In order of rows."""
        fresh = [Cost(rows, each, self.passes - self._measured_at[rows]) for rows, each in self._medians.items()]
        changes = [self._medians[cost.rows] / cost.seconds for cost in self._earlier if cost.rows in self._medians]
        if fresh and not changes:  # nothing relates the two runs
            return sorted(fresh)
        scale = statistics.median_low(changes or [1])
        gaps = (cost for cost in self._earlier if cost.rows not in self._medians)
        return sorted([*fresh, *(Cost(rows, scale * seconds, age + self.passes) for rows, seconds, age in gaps)])

    def up_to(self, most_rows: int) -> list[float]:
        """The cost of 1, 2, ... most_rows rows. Until one is timed, the prior is that they are free, so one is run."""
        known = self.known() or [Cost(1, 0.0, 0)]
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
