"""The variants that a card is to use: those that `localspec tune` saved, under the environment's switches."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs
from pydantic_core import core_schema as cs

from localspec.backends.gpu.runtime.driver import Card
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.errors import LocalspecError
from localspec.files.validation import one_of, table
from localspec.files.versioned import read_versioned, write_versioned

VERSION = 1
GRAPHS_SWITCH, PREFILL_SWITCH = "LOCALSPEC_GRAPHS", "LOCALSPEC_PREFILL"
PREFETCH_SWITCH = "LOCALSPEC_EXPERT_PREFETCH"

_IGNORED = dict.fromkeys(("f16_rows", "narrow_rows"), cs.any_schema())  # files of this version may hold them
_CARD = table({name: one_of(choices) for name, choices in CHOICES.items()} | _IGNORED)
_TUNING = table({"cards": cs.dict_schema(values_schema=_CARD)}, required=True, closed=False)


def tuning_path() -> Path:
    return platformdirs.user_config_path("localspec") / "tuning.json"


def variants_for(card: Card, safe: bool = False) -> Variants:
    """The safe kernels are not tuned."""
    if safe:
        return replace(Variants(**switched()), graphs=False)
    return replace(saved_variants(card) or Variants(), **switched())


def switched() -> dict[str, Any]:
    """The variants that the environment fixes."""
    graphs, prefill = os.environ.get(GRAPHS_SWITCH, ""), os.environ.get(PREFILL_SWITCH, "")
    if graphs not in ("", "0", "1"):
        raise LocalspecError(f"{GRAPHS_SWITCH} takes 0 (plain launches) or 1 (graphs), not {graphs!r}.")
    if prefill not in ("", "auto", "f16", "int8"):
        raise LocalspecError(f"{PREFILL_SWITCH} takes auto, f16 or int8, not {prefill!r}.")
    if (prefetch := os.environ.get(PREFETCH_SWITCH, "")) not in ("", "0", "1"):
        raise LocalspecError(f"{PREFETCH_SWITCH} takes 0 or 1, not {prefetch!r}.")
    switches = {"graphs": graphs, "prefetch_experts": prefetch}
    fixed: dict[str, Any] = {name: value == "1" for name, value in switches.items() if value}
    return fixed | ({"int8_prefill": True} if prefill == "int8" else {})


def saved_variants(card: Card) -> Variants | None:
    return read_tuning().get(_model_of(card))


def save_variants(card: Card, variants: Variants) -> None:
    tuned = read_tuning() | {_model_of(card): variants}
    cards = {model: {name: getattr(each, name) for name in CHOICES} for model, each in tuned.items()}
    write_versioned(tuning_path(), VERSION, {"cards": cards})


def read_tuning() -> dict[str, Variants]:
    """By the model of card."""
    path = tuning_path()
    try:
        cards = read_versioned(path, VERSION, _TUNING)["cards"]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        cure = "Correct it, or remove it with localspec tune --reset."
        raise LocalspecError(f"The tuning in {path} cannot be used: {error}\n{cure}") from None
    return {model: Variants(**{name: each[name] for name in CHOICES if name in each}) for model, each in cards.items()}


def _model_of(card: Card) -> str:
    return f"{card.name}, {card.architecture}, {card.compute_units} compute units"
