"""The live figures, and the progress of slow work."""

from textual.content import Content
from textual.widgets import Static

from localspec.engine.events import ModelInfo, Progress
from localspec.tui.reply import Tally
from localspec.tui.wording import describe_acceptance, describe_activity, describe_amount, printable

_BAR_CELLS = 16


class StatusPanel(Static):
    """Two lines in a frame. Its height is fixed, so an update never lays the screen out again."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self.border_title = Content(printable(model))
        self._info: ModelInfo | None = None

    def show_model(self, info: ModelInfo) -> None:
        self._info = info
        self.border_title = Content(printable(info.name))
        self.border_subtitle = Content(printable(info.device))

    def show(self, tally: Tally, progress: Progress | None = None) -> None:
        figures = _fields(
            ("acceptance", describe_acceptance(tally.accepted, tally.drafted)),
            ("tokens a round", f"{tally.tokens / tally.rounds:.2f}" if tally.rounds else "–"),
            ("tok/s", f"{tally.tokens / tally.seconds:.1f}" if tally.seconds else "–"),
        )
        second_line = _progress_bar(progress) if progress else self._details(tally)
        self.update(Content.assemble(figures, "\n", second_line), layout=False)

    def _details(self, tally: Tally) -> Content:
        if self._info is None:
            return Content("Starting the engine")
        reply = tally.finished
        used = f"{len(reply.prompt_ids) + len(reply.ids):,}" if reply else "–"
        return _fields(
            ("context", f"{used}/{self._info.context:,}"),
            ("cached", f"{reply.timings.cache_n:,}" if reply else "–"),
            ("drafter", tally.drafter or "–")
            if tally.rounds
            else ("drafters", ", ".join(self._info.drafters) or "none"),
        )


def _fields(*fields: tuple[str, str]) -> Content:
    parts = (Content.assemble((f"{label} ", "$text-muted"), (printable(value), "bold")) for label, value in fields)
    return Content("   ").join(parts)


def _progress_bar(progress: Progress) -> Content:
    filled = min(_BAR_CELLS, _BAR_CELLS * progress.done // max(progress.total, 1))
    return Content.assemble(
        ("━" * filled, "$accent"),
        ("─" * (_BAR_CELLS - filled), "$text-muted"),
        f" {describe_amount(progress)}  {describe_activity(progress)}",
    )
