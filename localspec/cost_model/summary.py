"""The figures that `bench --project` leads with, beside their targets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from localspec.cost_model import vision
from localspec.cost_model.pricing import Range
from localspec.cost_model.workloads import (
    AGENT,
    LONG,
    NEW_TOKENS,
    SHORT,
    TOKENS_A_ROUND,
    TURN_ROUNDS,
    Deployment,
    Setup,
)


@dataclass(frozen=True)
class Figure:
    name: str
    unit: Literal["ms", "s", "tok/s", "times"]
    low: float
    high: float
    middle: float
    target: float | None  # the most for a time, and otherwise the least
    met: bool | None


def figure(name: str, unit: Literal["ms", "s", "tok/s", "times"], value: Range, target: float | None = None) -> Figure:
    met = None if target is None else value.middle <= target if unit in ("ms", "s") else value.middle >= target
    low, high = sorted((value.favourable, value.unfavourable))
    return Figure(name, unit, low, high, value.middle, target, met)


def summarize(folder: Path) -> list[Figure]:
    one = Deployment(folder, Setup())
    short, at_turn = (one.round(context).seconds for context in (SHORT, AGENT))
    long, paired = Deployment(folder, Setup(cache_type="q8_0")).round(LONG), Deployment(folder, Setup(cards=2))
    figures = [
        figure("A round at 1k of context", "ms", short * 1000, 33),
        figure("  more at 128k, with a q8_0 cache", "ms", (long.seconds - short) * 1000, 8),
        figure("  on two cards", "ms", paired.round(SHORT).seconds * 1000, 20),
        figure(f"Decoding at 1k, {TOKENS_A_ROUND} tokens a round", "tok/s", TOKENS_A_ROUND / short),
    ]
    for name, alone, pair in (
        ("f16", one, paired),
        ("int8", Deployment(folder, Setup(int8=True)), Deployment(folder, Setup(cards=2, int8=True))),
    ):
        # Attention grows evenly with the context, so a whole prompt goes at the speed of its middle.
        first, halfway, last = (alone.prefill(at).seconds for at in (0, (AGENT - NEW_TOKENS) // 2, AGENT))
        figures += [
            figure(f"Prefill in {name}, of 2k", "tok/s", NEW_TOKENS / first, 3500),
            figure("  of 64k", "tok/s", NEW_TOKENS / halfway, 2700),
            figure("  of 2k after 64k", "tok/s", NEW_TOKENS / last, 2700),
            figure("  of 2k on two cards, over one", "times", first / pair.prefill(0).seconds, 1.5),
            figure(f"An agent's turn, prefill in {name}", "s", last + at_turn * TURN_ROUNDS),
        ]
    encoding = vision.Tower(folder).encode(vision.SIDE, vision.SIDE)
    image, resident = f"Encoding an image of {vision.SIDE**2:,} tokens", encoding.resident.seconds
    streamed = figure("  with the tower streamed from RAM", "ms", (resident + encoding.streaming) * 1000, 400)
    return [*figures, figure(image, "ms", resident * 1000, 400), streamed]
