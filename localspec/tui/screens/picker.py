"""Chooses a model from the catalogue, the paths used before and other runners' folders, by what fits this machine."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.widgets import OptionList

from localspec.engine.requests import EngineOptions
from localspec.errors import USER_ERRORS
from localspec.hub.catalogue import load_catalogue
from localspec.hub.installed import installed_models
from localspec.hub.side_files import is_drafter, is_named_for_embedding
from localspec.tui import preferences
from localspec.tui.screens.dialogs import Dialog, confirmed, one_line, plain
from localspec.tui.wording import describe_error, describe_size, printable

if TYPE_CHECKING:
    from localspec.engine.loading.fitting import Fit

LARGE_DOWNLOAD = 10**9
_WIDEST_NAME = 24
# The first that fits is recommended. On a CPU a larger model may fit, but answers too slowly for a chat.
FOR_A_CARD = ("qwen3.8-27b", "qwen3.5-4b", "qwen3.5-2b", "qwen3.5-0.8b")
FOR_A_CPU = ("smollm2-360m", "smollm2-135m")  # after the catalogue's default


def try_fit(options: EngineOptions) -> "Fit | str":
    """The fit, or an error's message. Slow, so not for the screen's thread."""
    from localspec.engine.loading.fitting import fit

    try:
        return fit(options)
    except USER_ERRORS as error:
        return describe_error(error)


def download_question(name: str, fit: "Fit | str") -> str | None:
    """What to ask before loading it."""
    if isinstance(fit, str) or (fit.fits and fit.download_bytes < LARGE_DOWNLOAD):
        return None
    parts = [f"{name} needs a download of {describe_size(fit.download_bytes)}."] if fit.download_bytes else []
    parts += [] if fit.fits else [f"At {describe_size(fit.total_bytes)}, {name} does not fit on {fit.where}."]
    return " ".join([*parts, "Go on?"])


def recommend(fits: Mapping[str, "Fit | str"], default: str) -> str | None:
    places = {name: fit.where for name, fit in fits.items() if not isinstance(fit, str) and fit.fits}
    on_card = [name for name in FOR_A_CARD if places.get(name, "cpu") != "cpu"]
    return next((name for name in (*on_card, default, *FOR_A_CPU) if name in places), None)


class Picker(Dialog[str]):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__()
        catalogue = load_catalogue()
        self._options, self._default = options, catalogue.default.lower()
        listed = [name for name, entry in catalogue.entries.items() if not is_drafter(entry.source)]
        others = [*preferences.model_paths(), *installed_models()]
        self._names = [name for name in dict.fromkeys(listed + others) if not is_named_for_embedding(name)]
        self._in_catalogue = sum(name in catalogue.entries for name in self._names)
        self._width = min(max(map(len, self._names)), _WIDEST_NAME)
        self.fits: dict[str, Fit | str] = {}
        self._list = OptionList()
        self._note = plain("Looking at this machine…", "note")

    def compose(self) -> ComposeResult:
        header = plain(f"{'Model':{self._width}}  {'Download':>8}  {'Memory':>8}  Fits", "header")
        yield self.frame("Choose a model", "Enter load · Esc back", header, self._list, self._note)

    @work
    async def on_mount(self) -> None:
        """Each file takes a moment to plan, and other runners may have dozens. So their rows are filled in later."""
        for name in self._names[: self._in_catalogue]:
            await self._fit(name)
        best = recommend(self.fits, self._default)
        self._list.set_options(self._row(name, name == best) for name in self._names)
        self._list.highlighted = self._names.index(best) if best else 0
        for index, name in list(enumerate(self._names))[self._in_catalogue :]:
            await self._fit(name)
            self._list.replace_option_prompt_at_index(index, self._row(name, False))
            self._explain()

    async def _fit(self, name: str) -> "Fit | str":
        if name not in self.fits:
            self.fits[name] = await asyncio.to_thread(try_fit, replace(self._options, model=name))
        return self.fits[name]

    def on_option_list_option_highlighted(self) -> None:
        self._explain()

    def _explain(self) -> None:
        name = self._names[self._list.highlighted or 0]
        if not isinstance(fit := self.fits.get(name, "Reading its file…"), str):
            fit = f"With its drafters and a context of {fit.context:,} tokens." + " ≈ is an estimate." * fit.estimated
        self._note.update(printable(f"{name}\n{fit}" if len(name) > self._width else fit))

    @work
    async def on_option_list_option_selected(self, chosen: OptionList.OptionSelected) -> None:
        name = self._names[chosen.option_index]
        fit = await self._fit(name)
        question = f"{fit}\nLoad it all the same?" if isinstance(fit, str) else download_question(name, fit)
        if question is None or await confirmed(self.app, question):
            self.dismiss(name)

    def _row(self, name: str, recommended: bool) -> Text:
        shown = name if len(name) <= self._width else f"…{name[1 - self._width :]}"  # the end has the weight type
        row = Text(f"{one_line(shown).plain:{self._width}}  ")
        if name not in self.fits:
            return row.append(f"{'on disk':>8}  {'…':>8}", "dim")
        if isinstance(fit := self.fits[name], str):
            return row.append(f"{'?':>8}  {'?':>8}  ?", "dim")
        download = describe_size(fit.download_bytes) if fit.download_bytes else "on disk"
        row.append(f"{download:>8}  {'≈' * fit.estimated + describe_size(fit.total_bytes):>8}  ")
        row.append(f"yes, on {fit.where}" if fit.fits else "no")
        row.stylize("" if fit.fits else "dim")
        return row.append("  ★ recommended" * recommended, "bold")
