"""A conversation's settings: as /set shows and changes them, and as a request takes them."""

import math
from dataclasses import replace
from typing import Any

from localspec.conversations.records import Settings
from localspec.conversations.store import Saved
from localspec.engine.events import LONGEST_DRAFT, ModelSummary
from localspec.engine.requests import EngineOptions, Request
from localspec.errors import LocalspecError
from localspec.files.suggestions import suggest
from localspec.hub.sampler_settings import NO_SEED, SAMPLER_SETTINGS, missed_bound
from localspec.tui.commands import SETTINGS

_FLAG_NAMES = {"temp": "temperature", "n": "max_tokens", "n_predict": "max_tokens"}
_RANGES = {"max_tokens": (1, math.inf), "draft_len": (0, LONGEST_DRAFT)}


def drafter_names(wanted: str) -> tuple[str, ...] | None:
    """A --draft list, as a request takes it."""
    return None if wanted == "auto" else () if wanted == "none" else tuple(map(str.strip, wanted.split(",")))


def with_flags(saved: Saved, flags: Request, options: EngineOptions, *, local: bool) -> Saved:
    """The command line wins over what was saved. A model that is loaded here has only the drafters that it names."""
    setup, settings = saved.conversation.setup, saved.conversation.setup.settings
    given = {name: value for name in SAMPLER_SETTINGS if (value := getattr(flags.sampling, name)) is not None}
    settings = replace(settings, sampling=settings.sampling | given, max_tokens=flags.max_tokens or settings.max_tokens)
    if "draft" in options.chosen:
        settings = replace(settings, drafters=None if local else drafter_names(options.draft))
    if options.chosen & {"draft_len", "draft_max"}:
        settings = replace(settings, draft_len=options.draft_len)
    if settings != setup.settings:
        saved.amend(replace(setup, settings=settings))
    return saved


def as_request(settings: Settings, flags: Request) -> Request:
    """`flags` gives what lasts for this run only, such as stop strings."""
    values: dict[str, Any] = {name: settings.sampling.get(name) for name in SAMPLER_SETTINGS}
    return replace(
        flags,
        sampling=replace(flags.sampling, **values),
        max_tokens=settings.max_tokens,
        drafters=settings.drafters,
        draft_len=settings.draft_len,
    )


def describe_settings(settings: Settings, info: ModelSummary | None) -> str:
    """Every value that the next reply will get."""
    defaults: dict[str, object] = {"max_tokens": "no limit", "draft_len": "auto", "effort": "the template's"}
    if info:
        defaults |= {**info.sampling, **(info.sampling_without_thinking if settings.effort == "none" else {})}
        defaults |= {"draft_len": "auto" if info.draft_len is None else info.draft_len, "drafters": info.drafters}
    given, lines = _given(settings), []
    for name in (*SETTINGS, "drafters", "effort"):
        value = _shown(name, given.get(name, defaults.get(name, "the model's")))
        lines.append(f"{name:18} {value:8} {'← set' * (name in given)}".rstrip())
    return "\n".join(lines)


def describe_given(settings: Settings) -> str:
    return ", ".join(f"{name} {_shown(name, value)}" for name, value in _given(settings).items())


def with_setting(settings: Settings, argument: str) -> Settings:
    """`argument` is like "top_k 20", or "top_k default"."""
    words = argument.lower().replace("=", " ").split()
    if len(words) != 2:
        raise LocalspecError("Write it as: /set temperature 0.7, or /set temperature default")
    name = words[0].replace("-", "_").lstrip("_")
    name = _FLAG_NAMES.get(name, name)
    if name not in SETTINGS:
        raise LocalspecError(f"There is no setting {name}. {suggest(name, SETTINGS)}")
    is_auto = (name, words[1]) == ("draft_len", "auto")
    value: Any = "auto" if is_auto else None if words[1] == "default" else _number(name, words[1])
    if name not in SAMPLER_SETTINGS:
        return replace(settings, **{name: value})
    sampling = {key: each for key, each in (settings.sampling | {name: value}).items() if each is not None}
    return replace(settings, sampling=sampling)


def _given(settings: Settings) -> dict[str, object]:
    values = {**settings.sampling, **vars(settings)}
    return {name: value for name, value in values.items() if value is not None and name != "sampling"}


def _shown(name: str, value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    return "none" if (name, value) == ("seed", NO_SEED) else f"{value:g}" if isinstance(value, float) else str(value)


def _number(name: str, text: str) -> float:
    setting = SAMPLER_SETTINGS.get(name)
    whole, low, high = (setting.whole, setting.low, setting.high) if setting else (True, *_RANGES[name])
    try:
        value = int(text) if whole else float(text)
    except ValueError:
        raise LocalspecError(f"{name} takes a {'whole ' * whole}number, not {text!r}.") from None
    if not whole and not math.isfinite(value):
        raise LocalspecError(f"{name} takes a finite number.")
    if bound := missed_bound(value, low, high):
        raise LocalspecError(f"{name} must be {bound}.")
    return value
