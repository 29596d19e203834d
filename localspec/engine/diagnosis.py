"""What `localspec doctor` finds: the machine, the runtimes, the cards and each card's self-test."""

import dataclasses
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from localspec.backends import host
from localspec.backends.choice import open_device
from localspec.backends.gpu import cards, link_trial, runtime, system
from localspec.backends.gpu.driver import Card, Kind
from localspec.backends.gpu.isolation import isolated_report
from localspec.backends.gpu.self_test import SelfTest
from localspec.backends.gpu.tuning_file import GRAPHS_SWITCH, PREFILL_SWITCH
from localspec.errors import LocalspecError

REPORT_VERSION = 1

_PACKAGES = ("localspec", "numpy", "gguf", "tokenizers", "torch")
_VARIABLES = (
    *runtime.OVERRIDES.values(),
    *cards.VISIBILITY["hip"],
    cards.ARCHITECTURE_OVERRIDE,
    link_trial.SETTING,
    *("ROCM_PATH", "HIP_PATH", "GPU_MAX_HW_QUEUES", GRAPHS_SWITCH, PREFILL_SWITCH),
)


@dataclass(frozen=True)
class Finding:
    cause: str
    cure: str


@dataclass(frozen=True)
class Runtime:
    kind: Kind
    path: str
    version: str


@dataclass(frozen=True)
class CardReport:
    card: Card
    unused_because: str | None = None
    self_test: SelfTest | None = None


@dataclass
class Diagnosis:
    kernels: str
    versions: dict[str, str]
    processor: str
    memory_bytes: int
    environment: dict[str, str]
    host_device: str | None = None  # such as "cpu (avx2, 8 threads)"
    runtimes: list[Runtime] = field(default_factory=list)
    cards: list[CardReport] = field(default_factory=list)
    link: SelfTest | None = None  # between the first two cards that were tested
    problems: list[Finding] = field(default_factory=list)
    advice: list[Finding] = field(default_factory=list)

    def for_bug_report(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **_anonymous(dataclasses.asdict(self))}


def diagnose(device: str, kernels: str, on_self_test: Callable[[Card], None]) -> Diagnosis:
    if kernels not in ("fast", "safe"):
        raise LocalspecError(f"--kernels takes fast or safe, not {kernels!r}.")
    choice = re.fullmatch(r"auto|(cpu|torch)(?::.+)?|(hip|cuda)(?::([0-9]{1,4}(?:,[0-9]{1,4})*))?", device.lower())
    if not choice:
        raise LocalspecError(f"Unknown device {device!r}. Use auto, cpu, hip[:N], cuda[:N] or torch[:DEVICE].")
    on_host, asked_kind, indices = choice.groups()
    environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    found = Diagnosis(kernels, _versions(), _processor(), host.total_memory(), environment)
    try:
        opened = open_device(device if on_host else "cpu")
        found.host_device = opened.description
        opened.close()
    except LocalspecError as error:
        found.problems.append(_finding(str(error)))
    obstacles = []
    for kind in () if on_host else cards.KINDS:
        if kind == asked_kind:
            survey = cards.survey(kind)
            _examine(found, survey, _choose(survey, indices, found.problems), on_self_test)
        elif asked_kind is None and cards.is_worth_surveying(kind):
            survey = cards.survey(kind)
            obstacles += survey.obstacles()
            _examine(found, survey, survey.usable(), on_self_test)
    # A card that cannot be used is no fault so long as another can.
    (found.advice if any(each.self_test for each in found.cards) else found.problems).extend(map(_finding, obstacles))
    return found


def _choose(survey: cards.Survey, indices: str | None, problems: list[Finding]) -> list[Card]:
    if indices is None and survey.usable():
        return survey.usable()
    chosen = []
    for index in map(int, indices.split(",")) if indices else [None]:
        try:
            chosen.append(cards.choose_card(survey, index))
        except LocalspecError as error:
            if _finding(str(error)) not in problems:
                problems.append(_finding(str(error)))
    return chosen


def _examine(found: Diagnosis, survey: cards.Survey, chosen: list[Card], on_self_test: Callable[[Card], None]) -> None:
    if survey.api:
        found.runtimes.append(Runtime(survey.kind, survey.api.path, survey.api.version()))
    for card in survey.cards:
        if card not in chosen:
            problem = cards.card_problem(card)
            found.cards.append(CardReport(card, _finding(problem).cause if problem else None))
            continue
        on_self_test(card)
        result = isolated_report(card.kind, card.index, found.kernels == "safe")
        found.cards.append(CardReport(card, self_test=result))
        if failed := [check.name for check in result.checks if not check.passed]:
            other = "Try --kernels safe" if found.kernels == "fast" else "Use --device cpu"
            cause = f"{card} fails {len(failed)} of {len(result.checks)} checks, the first being: {failed[0]}."
            found.problems.append(
                Finding(cause, f"{other}, and report a bug with the output of localspec doctor --json.")
            )
    if len(chosen) > 1:
        found.link = isolated_report(survey.kind, chosen[0].index, found.kernels == "safe", chosen[1].index)
        if not all(check.passed for check in found.link.checks):
            cause = f"{chosen[0]} and {chosen[1]} cannot exchange data."
            found.problems.append(Finding(cause, "Use one card, and report a bug with localspec doctor --json."))
    if survey.kind == "hip" and chosen:
        found.advice.extend(_advice_for_amd())


def _advice_for_amd() -> list[Finding]:
    advice = []
    if (queues := os.environ.get("GPU_MAX_HW_QUEUES")) != "1":
        cause = f"With GPU_MAX_HW_QUEUES={queues}, the card may never idle, and some runs may go at half speed."
        advice.append(Finding(cause, "Unset it."))
    if system.suspends_when_idle():
        cause = "The driver may suspend an idle card, and some cards lock up on waking."
        advice.append(Finding(cause, "If yours does, add amdgpu.runpm=0 to the kernel's command line."))
    return advice


def _finding(message: str) -> Finding:
    cause, _, cure = message.partition("\n")
    return Finding(cause, cure)


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions | {"python": platform.python_version(), platform.system().lower(): platform.release()}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"^model name\s*: (.*)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return name[1] if name else platform.machine()


def _anonymous(value: Any) -> Any:
    """Paths are the only place where a user's name can appear."""
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_anonymous(item) for item in value]
    if not isinstance(value, str):
        return value
    if (home := Path.home()).name:
        value = re.sub(rf"(?<![\w/]){re.escape(str(home))}(?![\w.-])", "~", value)
    for name in filter(None, (home.name, os.environ.get("USER"), os.environ.get("LOGNAME"))):
        value = re.sub(rf"(?<=/){re.escape(name)}(?![^\W_])", "USER", value)
    return re.sub(r"(?<=/home/)[^/\s]+", "USER", value)
