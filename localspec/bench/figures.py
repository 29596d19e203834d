"""Measurements, and the figures made from them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from localspec.conversations.totals import Rate
from localspec.errors import LocalspecError


@dataclass(frozen=True)
class Decoded:
    """The decoding of one reply, without its prefill."""

    tokens: int
    seconds: float
    rounds: int
    drafted: int
    accepted: int
    by_position: tuple[Rate, ...] = ()


class Timed(NamedTuple):
    """A reply in its turn."""

    category: str
    prompt: int  # its number among all the prompts
    temperature: float
    reply: Decoded


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    ms_per_round: float
    tokens_per_round: float
    acceptance: float | None  # None when nothing was drafted


@dataclass(frozen=True)
class Row:
    """One runner with one setting, at one temperature."""

    runner: str
    setting: str
    temperature: float
    categories: dict[str, Figures]  # over the summed tokens, rounds and time of the category's replies
    mean: Figures  # geometric, over the categories; its acceptance is over all drafted tokens


def summarize(runner: str, setting: str, temperature: float, replies: Iterable[Timed]) -> Row:
    """Of those at this temperature."""
    grouped: dict[str, list[Decoded]] = defaultdict(list)
    for timed in replies:
        if timed.temperature == temperature:
            grouped[timed.category].append(timed.reply)
    categories = {category: _pooled(category, group) for category, group in grouped.items()}
    mean = Figures(
        geometric_mean(figures.tokens_per_second for figures in categories.values()),
        geometric_mean(figures.ms_per_round for figures in categories.values()),
        geometric_mean(figures.tokens_per_round for figures in categories.values()),
        acceptance([reply for group in grouped.values() for reply in group]),
    )
    return Row(runner, setting, temperature, categories, mean)


def fastest(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.mean.tokens_per_second)


def _pooled(category: str, replies: list[Decoded]) -> Figures:
    tokens = sum(reply.tokens for reply in replies)
    seconds = sum(reply.seconds for reply in replies)
    rounds = sum(reply.rounds for reply in replies)
    if not (tokens and seconds and rounds):
        raise LocalspecError(f"The replies in the category {category!r} are too short to time. Use other prompts.")
    return Figures(tokens / seconds, 1000 * seconds / rounds, tokens / rounds, acceptance(replies))


def acceptance(replies: list[Decoded]) -> float | None:
    drafted = sum(reply.drafted for reply in replies)
    return sum(reply.accepted for reply in replies) / drafted if drafted else None
