"""The live figures: a panel for a wide terminal, and one line for a narrow one."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from rich.text import Text
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from localspec.conversations.totals import Rate
from localspec.engine.events import Progress
from localspec.tui.figures import RECENT_ROUNDS
from localspec.tui.rendering.lines import BLANK, as_strip, wrap
from localspec.tui.rendering.look import Look
from localspec.tui.server_client import ServerClient
from localspec.tui.session import Session
from localspec.tui.wording import counted, describe_activity, describe_amount, describe_rate, describe_size, printable

PANEL_WIDTH = 32

_LEVELS = "▁▂▃▄▅▆▇█"
_UNKNOWN = "–"


class Readout(Widget):
    """Lines of a size that its style fixes, so an update never lays the screen out again."""

    ALLOW_SELECT = False
    DEFAULT_CSS = "Readout { height: 1; padding: 0 1; }"

    class Resized(Message):
        """Its lines were fitted to another size. It is sent beneath a dialog too."""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.lines: list[Text] = []

    def on_resize(self) -> None:
        self.post_message(self.Resized())

    def show(self, *lines: Text) -> None:
        earlier, self.lines = self.lines, list(lines)
        for y, (old, new) in enumerate(zip_longest(earlier, lines, fillvalue=BLANK)):
            if (old, old.style) != (new, new.style):
                self.refresh(Region(0, y, self.size.width, 1))

    def render_line(self, y: int) -> Strip:
        line = Text.assemble(self.lines[y] if y < len(self.lines) else "")
        line.truncate(self.size.width, overflow="ellipsis")
        return as_strip(line, self.size.width, self.rich_style)


class Status:
    """The session's figures at one moment."""

    def __init__(self, session: Session, look: Look) -> None:
        self._session, self._figures, self._look, self._palette = session, session.figures, look, look.palette
        self._totals = totals = self._figures.totals
        self._a_round = f"{totals.tokens / totals.rounds:.2f}" if totals.rounds else _UNKNOWN
        self._speed = f"{totals.tokens / totals.seconds:.1f}" if totals.seconds else _UNKNOWN
        self._used = totals.prompt + totals.tokens
        self._speed_up = f"≈{speed_up:.1f}×" if (speed_up := totals.speed_up) else _UNKNOWN

    def line(self, width: int) -> Text:
        """The first fields that fit."""
        figures, totals, info, muted = self._figures, self._totals, self._session.info, self._palette.muted
        fields = [Text.assemble(("acceptance ", muted), (_percent(totals.acceptance), f"bold {self._palette.good}"))]
        if totals.is_replay:
            fields[0].append(" (a replay)", self._palette.accent)
        elif figures.bars:
            fields[0].append(Text.assemble(" ", self._sparkline(6), (" now ", muted), _percent(figures.recent)))
        if totals.rounds:
            fields.append(Text.assemble(self._speed, (" tok/s", muted)))
            fields += [Text.assemble(self._speed_up, (" est.", muted))] if totals.speed_up else []
            fields += [Text(self._drafting())] if figures.bars else []
            if (hit_rate := figures.expert_hit_rate) is not None:
                fields.append(Text.assemble(("expert hits ", muted), f"{hit_rate:.0%}"))
        elif info:
            fields.append(Text(printable(info.name)))
        fields += [Text.assemble(("ctx ", muted), f"{self._used / info.context:.0%}")] if info else []
        if totals.rounds:
            fields.append(Text.assemble(self._a_round, (" a round", muted)))
            fields += [Text(printable(info.name), muted)] if info else []
        elif info:
            fields.append(Text(printable(self._server() or info.device), muted))
        return fitted(fields, Text(" · ", muted), width)

    def panel(self, height: int) -> list[Text]:
        """When the height is short, the gaps go, then the later positions, then the origins and the model."""
        parts = (self._acceptance(), self._speeds(), self._origins(), self._context(), self._model())
        sections = [list(part) for part in parts]
        for optional in (2, 4):
            if sum(map(len, sections)) >= height:
                sections[optional] = []
        spare = height - sum(map(len, sections))
        gaps = [BLANK] if spare >= len(sections) + 5 else []
        sections.insert(1, self._positions(spare - len(gaps) * len(sections)))
        return [line for section in sections if section for line in (*section, *gaps)]

    def _acceptance(self) -> Iterator[Text]:
        whole = self._totals.acceptance
        counts = f"{whole.accepted:,} of {whole.drafted:,}  " if whole.drafted else ""
        rate = Text.assemble((counts, self._palette.muted), (_percent(whole), f"bold {self._palette.good}"))
        yield _row(Text("Acceptance", "bold"), rate)
        if self._totals.is_replay:
            yield Text("lookup replays an earlier reply", self._palette.accent)
        for name, own in self._totals.by_drafter.items():
            percent, counts = describe_rate(own)
            yield _row(self._swatch(name), Text.assemble((counts, self._palette.muted), f"{percent:>5}"))
        yield self._field(f"last {RECENT_ROUNDS} rounds", _percent(self._figures.recent))
        yield self._sparkline(PANEL_WIDTH)

    def _positions(self, room: int) -> list[Text]:
        rates, muted = self._totals.by_position, self._palette.muted
        if not rates:
            return []
        if room <= min(len(rates), 4):
            return [_row(Text("by position", muted), self._levels(rate if rate.sure else Rate() for rate in rates))]
        lines, widest = [_row(Text("by draft position", muted), Text("rounds", muted))], len(describe_rate(rates[0])[1])
        for number, rate in enumerate(rates[: room - 1], 1):
            percent, counts = describe_rate(rate)
            bar = _bar(rate.sure * (rate.value or 0), PANEL_WIDTH - 9 - widest, self._palette.good, self._palette.faint)
            lines.append(Text.assemble((f"{number:>2} ", muted), bar, f"{percent:>5} ", (counts.rjust(widest), muted)))
        return lines

    def _speeds(self) -> Iterator[Text]:
        yield _row(Text("Speed", "bold"), Text.assemble((self._speed, "bold"), (" tok/s", self._palette.muted)))
        yield self._field("tokens a round", self._a_round)
        yield self._field("over plain (estimate)", self._speed_up)
        yield self._field("drafting", self._drafting())
        if (hit_rate := self._figures.expert_hit_rate) is not None:
            yield self._field("expert cache hits", f"{hit_rate:.0%}")
        prefill, wait = self._totals.prefill_per_second, self._totals.first_token_seconds
        yield self._field("prefill", f"{self._totals.prefilled:,} at {prefill:,.0f} tok/s" if prefill else _UNKNOWN)
        yield self._field("first token", f"{wait:.2f} s" if wait else _UNKNOWN)

    def _origins(self) -> Iterator[Text]:
        counts = self._totals.by_origin
        if total := counts.total():
            yield Text("Tokens from", "bold")
            for name in [*(name for name in self._look.drafters if counts[name]), None]:
                yield _row(self._swatch(name), Text(f"{counts[name] / total:.0%}"))

    def _swatch(self, drafter: str | None) -> Text:
        colour = self._look.colours(drafter)[0] if drafter else self._palette.muted
        return Text.assemble(("■ ", colour), (printable(drafter or "the target"), self._palette.muted))

    def _context(self) -> Iterator[Text]:
        if info := self._session.info:
            yield _row(Text("Context", "bold"), Text(f"{self._used:,} of {info.context:,}"))
            yield _bar(self._used / info.context, PANEL_WIDTH, self._palette.accent, self._palette.faint)
            yield self._field("cached", f"{self._totals.cached:,}")

    def _model(self) -> Iterator[Text]:
        if info := self._session.info:
            yield Text(printable(info.name), "bold")
            for detail in filter(None, (info.device, self._server())):
                yield from wrap(Text(printable(detail), self._palette.muted), PANEL_WIDTH)
            if info.memory_bytes:
                yield self._field("memory", describe_size(info.memory_bytes))

    def _server(self) -> str:
        client = self._session.client
        return client.server.url if isinstance(client, ServerClient) else ""

    def _drafting(self) -> str:
        figures, info, settings = self._figures, self._session.info, self._session.settings
        if settings.draft_len == 0 or (
            info and not (info.drafters if settings.drafters is None else settings.drafters)
        ):
            return "off"
        if figures.paused:
            return f"paused, {counted(figures.rounds_without_draft, 'round')}"
        return f"{printable(figures.drafter)[:17]} ×{figures.length}" if figures.drafter else _UNKNOWN

    def _field(self, label: str, value: str) -> Text:
        return _row(Text(label, self._palette.muted), Text(value))

    def _sparkline(self, width: int) -> Text:
        rates = list(self._figures.bars)[-width:]
        return self._levels(rates).append(" " * (width - len(rates)))

    def _levels(self, rates: Iterable[Rate]) -> Text:
        text = Text()
        for rate in rates:
            if rate.value is None:
                text.append("·", self._palette.faint)
            else:
                text.append(_LEVELS[round(rate.value * (len(_LEVELS) - 1))], self._palette.good)
        return text


def progress_line(progress: Progress, look: Look) -> Text:
    bar = _bar(progress.done / max(progress.total, 1), 20, look.palette.accent, look.palette.faint)
    return Text.assemble(bar, f" {describe_amount(progress)}  ", (describe_activity(progress), look.palette.muted))


def legend(look: Look) -> Text:
    keys = [Text(f" {printable(name)} ", f"on {look.colours(name)[1]}") for name in look.drafters]
    return Text(" ").join([Text("Tokens from", look.palette.muted), *keys, Text(" the target")])


def fitted(fields: list[Text], separator: Text, width: int) -> Text:
    """The first field, and as many of the others as fit."""
    line = Text.assemble(fields[0])
    for field in fields[1:]:
        if line.cell_len + separator.cell_len + field.cell_len <= width:
            line.append(separator).append(field)
    return line


def _bar(share: float, width: int, colour: str, rest: str) -> Text:
    cells = min(width, round(share * width))
    return Text.assemble(("━" * cells, colour), ("━" * (width - cells), rest))


def _row(label: Text, value: Text) -> Text:
    label = Text.assemble(label)
    label.truncate(PANEL_WIDTH - value.cell_len - 1, overflow="ellipsis", pad=True)
    return Text.assemble(label, " ", value)


def _percent(rate: Rate) -> str:
    return _UNKNOWN if rate.value is None else f"{rate.value:.0%}"
