"""The sampler's settings, as /set shows and changes them."""

import math
from dataclasses import replace
from typing import Any

from localspec.engine.requests import Request
from localspec.errors import LocalspecError
from localspec.files.suggestions import suggest
from localspec.hub.sampler_settings import SAMPLER_SETTINGS, missed_bound
from localspec.tui.commands import SETTINGS

_FLAG_NAMES = {"temp": "temperature", "n": "max_tokens", "n_predict": "max_tokens"}


def describe_settings(request: Request) -> str:
    values = vars(request.sampling) | {"max_tokens": request.max_tokens}
    given = [f"{name} {values[name]}" for name in SETTINGS if values[name] is not None]
    others = [name for name in SETTINGS if values[name] is None]
    return f"Set: {', '.join(given) or 'nothing'}.\nAt the model's default: {', '.join(others) or 'nothing'}."


def with_setting(request: Request, argument: str) -> Request:
    """`argument` is like "top_k 20", or "top_k default"."""
    words = argument.lower().replace("=", " ").split()
    if len(words) != 2:
        raise LocalspecError("Write it as: /set temperature 0.7, or /set temperature default")
    name = words[0].replace("-", "_").lstrip("_")
    name = _FLAG_NAMES.get(name, name)
    if name not in SETTINGS:
        raise LocalspecError(f"There is no setting {name}. {suggest(name, SETTINGS)}")
    value: Any = None if words[1] == "default" else _number(name, words[1])
    if name == "max_tokens":
        return replace(request, max_tokens=value)
    return replace(request, sampling=replace(request.sampling, **{name: value}))


def _number(name: str, text: str) -> float:
    setting = SAMPLER_SETTINGS.get(name)  # max_tokens has none
    whole, low, high = (setting.whole, setting.low, setting.high) if setting else (True, 1, math.inf)
    try:
        value = int(text) if whole else float(text)
    except ValueError:
        raise LocalspecError(f"{name} takes a {'whole ' * whole}number, not {text!r}.") from None
    if not whole and not math.isfinite(value):
        raise LocalspecError(f"{name} takes a finite number.")
    if bound := missed_bound(value, low, high):
        raise LocalspecError(f"{name} must be {bound}.")
    return value
