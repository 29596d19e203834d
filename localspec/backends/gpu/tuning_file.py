"""The variants that a card is to use: those that `localspec tune` saved, under the environment's switches."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from localspec.backends.gpu.runtime.driver import Card
from localspec.backends.gpu.variants import CHOICES, Variants
from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output

VERSION = 1
GRAPHS_SWITCH, PREFILL_SWITCH = "LOCALSPEC_GRAPHS", "LOCALSPEC_PREFILL"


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
    fixed: dict[str, Any] = {"graphs": graphs == "1"} if graphs else {}
    return fixed | ({"int8_prefill": True} if prefill == "int8" else {})


def saved_variants(card: Card) -> Variants | None:
    return read_tuning().get(_model_of(card))


def save_variants(card: Card, variants: Variants) -> None:
    tuned = read_tuning() | {_model_of(card): variants}
    cards = {model: {name: getattr(each, name) for name in CHOICES} for model, each in tuned.items()}
    text = json.dumps({"version": VERSION, "cards": cards}, indent=2) + "\n"
    with atomic_output(tuning_path(), len(text)) as temporary:
        temporary.write_text(text)


def read_tuning() -> dict[str, Variants]:
    """By the model of card."""
    path = tuning_path()
    try:
        return _parse(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise LocalspecError(
            f"The tuning in {path} cannot be used: {error}.\nCorrect it, or remove it with localspec tune --reset."
        ) from None


def _parse(saved: object) -> dict[str, Variants]:
    if not isinstance(saved, dict) or saved.get("version") != VERSION:
        raise ValueError(f"it is not a tuning file of version {VERSION}")
    cards = saved.get("cards")
    if not isinstance(cards, dict) or not all(isinstance(each, dict) for each in cards.values()):
        raise ValueError('"cards" must have an object for each card')
    for each in cards.values():
        each.pop("f16_rows", None), each.pop("narrow_rows", None)
    for name, value in (pair for each in cards.values() for pair in each.items()):
        if name not in CHOICES:
            raise ValueError(f"there is no variant {name!r}, only {', '.join(CHOICES)}")
        if (written := json.dumps(value)) not in (allowed := [json.dumps(choice) for choice in CHOICES[name]]):
            raise ValueError(f"{name} takes {', '.join(allowed)}, not {written[:40]}")
    return {model: Variants(**each) for model, each in cards.items()}


def _model_of(card: Card) -> str:
    return f"{card.name}, {card.architecture}, {card.compute_units} compute units"
