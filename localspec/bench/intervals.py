"""Confidence intervals for the ratio of two settings' speeds, from replies that were timed in turns."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from localspec.bench.figures import Timed

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


def speed_ratio(ours: Sequence[Timed], theirs: Sequence[Timed], confidence: float = CONFIDENCE) -> Interval:
    """The two lists are of the same turns, in which each prompt came at least twice at each temperature.

    The interval is for these prompts: only how the repetitions differ is noise. That is the variance of a stratified
    sample, by the delta method. Drift that both replies of a turn share cancels.
    """
    (own, own_influences), (rival, rival_influences) = log_speed(ours), log_speed(theirs)
    strata = defaultdict(list)
    for timed, difference in zip(ours, own_influences - rival_influences, strict=True):
        strata[timed.prompt, timed.temperature].append(difference)
    variance = sum(len(each) * np.var(each, ddof=1) for each in strata.values())
    margin = t_quantile((1 + confidence) / 2, len(ours) - len(strata)) * math.sqrt(variance)
    return Interval(*(math.exp(own - rival + offset) for offset in (0, -margin, margin)))


def geometric_mean(ratios: Sequence[float]) -> Interval:
    """Of independent ratios. One alone bounds nothing."""
    logs, count = np.log(ratios), len(ratios)
    margin = (
        t_quantile((1 + CONFIDENCE) / 2, count - 1) * logs.std(ddof=1) / math.sqrt(count) if count > 1 else math.inf
    )
    return Interval(*(math.exp(logs.mean() + offset) for offset in (0, -margin, margin)))


def log_speed(replies: Sequence[Timed]) -> tuple[float, NDArray[np.float64]]:
    """The log of the geometric mean tok/s, over categories and temperatures, and each reply's influence on that."""
    groups: dict[tuple[str, float], int] = {}
    group = np.array([groups.setdefault((each.category, each.temperature), len(groups)) for each in replies])
    tokens, seconds = np.array([(each.reply.tokens, each.reply.seconds) for each in replies]).T
    all_tokens, all_seconds = np.bincount(group, tokens), np.bincount(group, seconds)
    influences = (tokens / all_tokens[group] - seconds / all_seconds[group]) / len(groups)
    return float(np.log(all_tokens / all_seconds).mean()), influences


def t_quantile(probability: float, freedom: int) -> float:
    """Of Student's t, above the median. With t = sqrt(n) tan x, the density of x goes as cos(x) ^ (n - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.concatenate([[0], np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))])
    return math.sqrt(freedom) * math.tan(np.interp((2 * probability - 1) * mass[-1], mass, edges))
