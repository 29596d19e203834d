"""Fields that localspec cannot honour. Each has a test of whether it changes nothing in its request, and may pass."""

from collections.abc import Callable, Mapping
from typing import Any

IsIdle = Callable[[Any, Any], bool]  # of the field's value and the request
Unsupported = Mapping[str, IsIdle]

_SAMPLER_ORDER = ["penalties", "top_k", "top_p", "min_p", "temperature"]


def empty_or(*values: object) -> IsIdle:
    return lambda value, _: not value or value in values


def _at_most(limit: float) -> IsIdle:
    return lambda value, _: isinstance(value, int | float) and value <= limit


def _unless_drawing(is_idle: IsIdle) -> IsIdle:
    """For a sampler that always keeps the likeliest token."""
    return lambda value, request: request.temperature == 0 or is_idle(value, request)


def _has_our_order(samplers: object, _: object) -> bool:
    """llama.cpp's other samplers may stand among them, as their own fields must turn them off."""
    names = samplers.split(";") if isinstance(samplers, str) else samplers
    return not samplers or (isinstance(names, list) and [n for n in names if n in _SAMPLER_ORDER] == _SAMPLER_ORDER)


def _no_adapter(adapters: object, _: object) -> bool:
    return isinstance(adapters, list) and all(isinstance(each, dict) and each.get("scale") == 0 for each in adapters)


EVERY_API: Unsupported = {
    "n": empty_or(1),
    "best_of": empty_or(1),
    "n_probs": empty_or(),
    "grammar": empty_or(),
    "lora": _no_adapter,
    "samplers": _has_our_order,
    "mirostat": _unless_drawing(empty_or()),
    "typical_p": lambda value, _: isinstance(value, int | float) and value >= 1,
    "top_n_sigma": _unless_drawing(_at_most(0)),
    "dry_multiplier": empty_or(),
    "xtc_probability": _at_most(0),
    "dynatemp_range": _at_most(0),
}
