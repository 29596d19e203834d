"""A ranking for the terminal: its table, its charts and its verdict, in 80 columns."""

import textwrap

from localspec.bench import curves
from localspec.bench.intervals import Interval
from localspec.bench.plan import TEMPERATURES
from localspec.bench.ranking import Ranking, Standing
from localspec.bench.tables import table
from localspec.tui.wording import describe_rate

TITLES = ["Drafters", "Length", "tok/s", "Over plain (95%)", *(f"T={each:g}" for each in TEMPERATURES), "Accept"]
LEGEND = "* is the winner, and = is within the noise of it."
WHERE = (
    "To keep the winner, put this in ~/.config/localspec/models.toml. If the entry is there already, these replace "
    "its draft_only, draft_len and draft_max."
)

_WIDTH, _BAR = 80, 36
_EIGHTHS = " ▏▎▍▌▋▊▉"


def ranking_sections(ranking: Ranking) -> list[list[str]]:
    sections = [
        [*table([["", *TITLES], *(cells(each, ranking) for each in ranking.standings)], text_columns=3), LEGEND]
    ]
    if lengths := curves.by_length(ranking):
        most = max(each.over_plain.value for each in ranking.standings)
        rows = [["plain", "", _bar(1 / most), "1.00x"]]
        for name, standings in lengths.items():
            for each in standings:
                gain = each.over_plain.value
                rows.append([name * (each is standings[0]), _length(each), _bar(gain / most), f"{gain:.2f}x"])
        sections.append(["Speed-up by draft length", *table(rows, text_columns=3)])
    if drafted := curves.by_position(ranking):
        rows = [
            [each.drafters[0] * (number == 1), str(number), _bar(rate.value or 0), *describe_rate(rate)]
            for each in drafted
            for number, rate in enumerate(each.by_position, 1)
        ]
        sections.append(["Acceptance by draft position, with the rounds that got that far", *table(rows, 3)])
    return sections


def verdict_section(ranking: Ranking, entry: str | None) -> list[str]:
    lines = [*(_wrapped(remark) for remark in ranking.remarks), *[""] * bool(ranking.remarks)]
    return [*lines, _wrapped(f"Verdict: {ranking.verdict}"), *(["", _wrapped(WHERE), "", entry] if entry else [])]


def cells(each: Standing, ranking: Ranking) -> list[str]:
    """A mark, and then those of TITLES."""
    mark = "*" if each.setting == ranking.winner else "=" * each.tied
    drafters = "all" if len(each.drafters) > 1 else "".join(each.drafters) or "none"
    gains = [_interval(each.over_plain), *(f"{gain.value:.2f}x" for gain in each.over_plain_by_temperature.values())]
    accepted = "" if each.acceptance is None else f"{each.acceptance:.0%}"
    figures = [gain * bool(each.drafters) for gain in gains]
    return [mark, drafters, _length(each), f"{each.tokens_per_second:.1f}", *figures, accepted]


def _length(each: Standing) -> str:
    return str(each.draft_len or "policy") if each.drafters else ""


def _interval(ratio: Interval) -> str:
    return f"{ratio.value:.2f}x {ratio.low:.2f}-{ratio.high:.2f}"


def _bar(share: float) -> str:
    whole, eighths = divmod(round(8 * _BAR * share), 8)
    return ("█" * whole + _EIGHTHS[eighths].strip()).ljust(_BAR)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False)
