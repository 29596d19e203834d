"""Which cards there are, which can be used, and why the others cannot."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from localspec.backends.gpu import modules
from localspec.backends.gpu.runtime import libraries, system
from localspec.backends.gpu.runtime.api import Api
from localspec.backends.gpu.runtime.cuda_build import missing_compiler
from localspec.backends.gpu.runtime.driver import Card, Driver, Kind
from localspec.backends.gpu.runtime.native_driver import NativeDriver
from localspec.errors import LocalspecError

KINDS: tuple[Kind, ...] = ("hip", "cuda")
VISIBILITY: dict[Kind, tuple[str, ...]] = {
    "hip": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    "cuda": ("CUDA_VISIBLE_DEVICES",),
}
ARCHITECTURE_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"

_OLDEST_CUDA_CARD = 70  # before Volta, neither the f16 arithmetic nor the warp synchronisation is there in full


@dataclass
class Survey:
    """One vendor's cards. Each problem is a line for the cause and a line for the cure."""

    kind: Kind
    api: Api | None = None
    cards: list[Card] = field(default_factory=list)
    problem: str | None = None  # why a card is not listed, or why none is
    runtime_problem: str | None = None  # one that waits behind `problem`, so that one reboot can cure both
    expects_card: bool = False  # Linux shows one that should have been listed

    def usable(self) -> list[Card]:
        return [card for card in self.cards if card_problem(card) is None]

    def obstacles(self) -> list[str]:
        """What stands between the user and a card. To have none, or only an integrated GPU, is no obstacle."""
        problems = [card_problem(card) for card in self.cards if not card.integrated]
        if self.expects_card or (self.api is None and os.environ.get(libraries.OVERRIDES[self.kind])):
            problems += [self.problem, self.runtime_problem]
        return list(filter(None, problems))


def survey(kind: Kind) -> Survey:
    found = Survey(kind)
    gpus = [gpu for gpu in system.amd_gpus() if kind == "hip" and gpu.architecture in modules.ARCHITECTURES]
    hiding = [f"{name}={os.environ[name]}" for name in VISIBILITY[kind] if name in os.environ]
    try:
        found.api = libraries.load(kind)
        found.cards = found.api.cards()
    except LocalspecError as error:
        found.problem = str(error) if "\n" in str(error) else f"{error}\n{_driver_cure(kind)}"
    if any(not card.integrated for card in found.cards):
        return found
    found.expects_card = (bool(gpus) if kind == "hip" else system.has_nvidia_card()) and not hiding
    if hiding and found.api:
        found.problem = f"{' and '.join(hiding)} leaves no card to use.\nCorrect it, or unset it."
    elif denied := next(filter(None, map(system.access_problem, gpus)), None):
        found.problem, found.runtime_problem = denied, None if found.api else found.problem
    elif found.api and not found.problem:
        cure = _driver_cure(kind) if found.expects_card else "Check that one is fitted, or use --device cpu."
        found.problem = f"The {kind.upper()} runtime, version {found.api.version()}, finds no graphics card.\n{cure}"
    return found


def card_problem(card: Card) -> str | None:
    if card.kind == "cuda":
        if int(card.architecture.removeprefix("sm_")) < _OLDEST_CUDA_CARD:
            return f"{card} is too old: the kernels need sm_{_OLDEST_CUDA_CARD} or later.\nUse --device cpu."
        return missing_compiler(card.architecture)
    if card.integrated:
        return f"{card} is an integrated GPU, which localspec does not use.\nChoose a graphics card, or --device cpu."
    real = {gpu.architecture for gpu in system.amd_gpus()}
    if os.environ.get(ARCHITECTURE_OVERRIDE) and (card.architecture not in real & set(modules.ARCHITECTURES)):
        return f"{ARCHITECTURE_OVERRIDE} disguises the card as {card}, and would load the wrong code.\nUnset it."
    if card.architecture not in modules.ARCHITECTURES:
        return (
            f"{card} is not an RDNA4 card, and there are kernels only for {' and '.join(modules.ARCHITECTURES)}.\n"
            "Use --device cpu."
        )
    return None


def named_cards(name: str) -> list[tuple[Kind, int | None]]:
    """Of a --device value such as hip, hip:0,1 or hip:0,cuda:0. It is empty for any other kind of device."""
    if (bare := (name := name.lower()).removesuffix(":")) in KINDS:
        return [(bare, None)]
    if name.partition(":")[0] not in KINDS:
        return []
    cards: list[tuple[Kind, int | None]] = []
    for item in name.split(","):
        if not (found := re.fullmatch(r" ?(?:(hip|cuda):)?([0-9]{1,4})", item)):
            raise LocalspecError(f"Unknown device {name!r}. Name cards as in hip:0, hip:0,1 or hip:0,cuda:0.")
        cards.append((cast(Kind, found[1] or cards[-1][0]), int(found[2])))
    if len(set(cards)) < len(cards):
        raise LocalspecError(f"{name} names one card twice. Name different cards.")
    return cards


def is_worth_surveying(kind: Kind) -> bool:
    return bool(os.environ.get(libraries.OVERRIDES[kind])) or system.may_have_card(kind)


def find_card(warn: Callable[[str], None]) -> tuple[Kind, int] | None:
    """The card for --device auto. Warns of each card that is passed over for a worse choice."""
    for kind in filter(is_worth_surveying, KINDS):
        found = survey(kind)
        if usable := found.usable():
            return kind, _best(usable).index
        for problem in found.obstacles():
            warn(f"A graphics card cannot be used. {problem}")
    return None


def open_driver(kind: Kind, index: int | None) -> Driver:
    """Without an index, takes the best card of the kind."""
    found = survey(kind)
    card = choose_card(found, index)
    assert found.api is not None
    return NativeDriver(found.api, card)


def choose_card(found: Survey, index: int | None) -> Card:
    if index is None and (usable := found.usable()):
        return _best(usable)
    if found.problem and not (index is not None and 0 <= index < len(found.cards)):
        raise LocalspecError(found.problem)
    if index is None:
        index = _best([card for card in found.cards if not card.integrated]).index
    if not 0 <= index < len(found.cards):
        raise LocalspecError(f"There is no {found.kind}:{index}.\nChoose from {', '.join(map(str, found.cards))}.")
    if problem := card_problem(found.cards[index]):
        raise LocalspecError(problem)
    return found.cards[index]


def _best(cards: list[Card]) -> Card:
    """The largest, and the first of its equals. Twin cards differ by a few megabytes."""
    return max(cards, key=lambda card: (not card.integrated, round(card.total_bytes / (1 << 30)), card.compute_units))


def _driver_cure(kind: Kind) -> str:
    if kind == "hip":
        return "RDNA4 needs ROCm 6.4 or later and a matching amdgpu driver. Update them, and restart the machine."
    return "Check that nvidia-smi works. After an update of the driver, restart the machine."
