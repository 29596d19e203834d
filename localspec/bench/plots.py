"""A ranking's plots, as inline SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from localspec.bench import curves
from localspec.bench.intervals import Interval
from localspec.bench.ranking import Ranking

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for any colour vision
_MIX, _PLAIN = "#7e57c2", "#888"
_WIDTH, _HEIGHT, _MARGIN, _ROW = 760, 300, 48, 24

Point = tuple[float, Interval | float]


def ranking_plot(ranking: Ranking) -> str:
    """A bar for each setting, with its interval."""
    left, bottom, colours = 320, _ROW * len(ranking.standings), _colours(ranking)
    ticks = _ticks(max(min(each.over_plain.high, 2 * each.over_plain.value) for each in ranking.standings))

    def x_of(gain: float) -> float:
        return left + min(gain / ticks[-1], 1) * (_WIDTH - left - 20)

    parts = [_line(x_of(tick), 0, x_of(tick), bottom, "one" if tick == 1 else "grid") for tick in ticks]
    parts += [_text(x_of(tick), bottom + 18, f"{tick:g}×") for tick in ticks]
    for row, each in enumerate(ranking.standings):
        y, gain = _ROW * (row + 0.5), each.over_plain
        colour = colours[each.drafters[0]] if len(each.drafters) == 1 else _MIX if each.drafters else _PLAIN
        words = each.words if len(each.words) < 46 else f"…{each.words[-44:]}"
        parts += [
            _text(left - 10, y + 4, "★ " * (each.setting == ranking.winner) + words, "end"),
            f'<rect x="{left}" y="{y - 8}" width="{x_of(gain.value) - left:.1f}" height="16" fill="{colour}"/>',
            _line(x_of(gain.low), y, x_of(gain.high), y, "interval"),
        ]
    return _svg(bottom + 28, "Speed-up of each setting over plain decoding", parts)


def length_plot(ranking: Ranking) -> str:
    """The policy has a place of its own, after the longest length."""
    if not (groups := curves.by_length(ranking)):
        return ""
    lengths = [each.draft_len or 0 for each in next(iter(groups.values()))[:-1]]
    places = {**{float(length): str(length) for length in lengths}, 1.2 * lengths[-1] + 1: "policy"}
    series = {name: [(x, each.over_plain) for x, each in zip(places, own, strict=True)] for name, own in groups.items()}
    most = max(min(gain.high, 2 * gain.value) for points in series.values() for _, gain in points)
    ticks = {tick: f"{tick:g}×" for tick in _ticks(max(most, 1))}
    return _line_plot(ranking, "Draft length", places, ticks, list(series.items()), joined=len(lengths))


def position_plot(ranking: Ranking) -> str:
    series = [
        (each.drafters[0], [(number, rate.value or 0) for number, rate in enumerate(each.by_position, 1) if rate.sure])
        for each in curves.by_position(ranking)
    ]
    if not (count := max((len(points) for _, points in series), default=0)):
        return ""
    places = {float(number): str(number) for number in range(1, count + 1)}
    return _line_plot(
        ranking, "Draft position", places, {n / 4: f"{n / 4:.0%}" for n in range(5)}, series, joined=count
    )


def _line_plot(
    ranking: Ranking,
    title: str,
    places: dict[float, str],
    ticks: dict[float, str],
    series: Sequence[tuple[str, Sequence[Point]]],
    joined: int,
) -> str:
    """A line goes through the first `joined` points of each series."""
    right, bottom = _WIDTH - 200, _HEIGHT - _MARGIN

    def x_of(value: float) -> float:
        return _MARGIN + value / (max(places) + 0.5) * (right - _MARGIN)

    def y_of(value: float) -> float:
        return bottom - min(value / max(ticks), 1) * (bottom - 12)

    def marks(number: int, name: str, points: Sequence[Point]) -> Iterator[str]:
        shift = 5 * (number - (len(series) - 1) / 2)  # so that no interval hides another
        centres = [(x_of(x) + shift, y_of(y.value if isinstance(y, Interval) else y)) for x, y in points]
        yield f'<g stroke="{(colour := _colours(ranking)[name])}" fill="{colour}" stroke-width="2">'
        yield f'<polyline fill="none" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in centres[:joined])}"/>'
        for (x, y), (_, value) in zip(centres, points, strict=True):
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"/>'
            yield _line(x, y_of(value.low), x, y_of(value.high)) if isinstance(value, Interval) else ""
        yield f'<circle cx="{right + 20}" cy="{20 + _ROW * number}" r="4"/></g>'
        yield _text(right + 32, 24 + _ROW * number, name[-24:], "start")

    parts = [_text((_MARGIN + right) / 2, _HEIGHT - 8, title)]
    for tick, label in ticks.items():
        parts += [_line(_MARGIN, y_of(tick), right, y_of(tick), "one" if label == "1×" else "grid")]
        parts += [_text(_MARGIN - 8, y_of(tick) + 4, label, "end")]
    parts += [_text(x_of(place), bottom + 18, label) for place, label in places.items()]
    parts += [mark for number, each in enumerate(series) for mark in marks(number, *each)]
    return _svg(_HEIGHT, title, parts)


def _colours(ranking: Ranking) -> dict[str, str]:
    names = sorted({name for each in ranking.standings for name in each.drafters})
    return {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(names)}


def _ticks(most: float) -> list[float]:
    step = 0.25 if most < 1.5 else 0.5 if most < 4 else math.ceil(most / 8)
    return [step * number for number in range(math.ceil(most / step) + 1)]


def _line(x1: float, y1: float, x2: float, y2: float, kind: str = "") -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(height: float, label: str, parts: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
