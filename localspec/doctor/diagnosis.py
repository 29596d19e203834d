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
from localspec.backends.capacity import MAX_CARDS
from localspec.backends.choice import open_device
from localspec.backends.gpu.checks.self_test_record import take_faults
from localspec.backends.gpu.parallel import link_test
from localspec.backends.gpu.parallel.peer_record import forget_peer_faults
from localspec.backends.gpu.runtime import cards, deadlines, libraries, system
from localspec.backends.gpu.runtime.driver import Card, Kind
from localspec.backends.gpu.tuning_file import GRAPHS_SWITCH, PREFETCH_SWITCH, PREFILL_SWITCH
from localspec.doctor import examination
from localspec.doctor.examination import Profile, SelfTest, Sizes
from localspec.doctor.hardware import Hardware, hardware_of, sysfs_folder
from localspec.errors import LocalspecError

REPORT_VERSION = 1

_PACKAGES = ("localspec", "numpy", "gguf", "tokenizers", "torch")
_VARIABLES = (
    *libraries.OVERRIDES.values(),
    *cards.VISIBILITY["hip"],
    cards.ARCHITECTURE_OVERRIDE,
    link_test.SETTING,
    *("ROCM_PATH", "HIP_PATH", *libraries.HIP_SETTINGS),
    *(GRAPHS_SWITCH, PREFILL_SWITCH, PREFETCH_SWITCH, deadlines.TIMEOUT_SETTING),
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


@dataclass
class CardReport:
    card: Card
    unused_because: str | None = None
    self_test: SelfTest | None = None
    hardware: Hardware | None = None
    profile: Profile | None = None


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
    link: SelfTest | None = None  # among each vendor's first four cards, and between the vendors
    problems: list[Finding] = field(default_factory=list)
    advice: list[Finding] = field(default_factory=list)
    earlier_faults: list[dict[str, Any]] = field(default_factory=list)  # the records of loads that stepped down
    running: str | None = "starting"  # the step that was under way; None once all have ended

    def for_bug_report(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **_anonymous(dataclasses.asdict(self))}


def diagnose(
    device: str,
    kernels: str,
    on_step: Callable[[Diagnosis], None],
    on_card: Callable[[str], None],
    *,
    profiled: bool = False,
    sizes: Sizes | None = None,
) -> Diagnosis:
    """`on_step` gets all that is known so far, before each step and after the last. `on_card` gets a line to show."""
    if kernels not in ("fast", "safe"):
        raise LocalspecError(f"--kernels takes fast or safe, not {kernels!r}.")
    named, on_host = cards.named_cards(device), re.fullmatch(r"(cpu|torch)(:.+)?", device.lower())
    if not (named or on_host or device.lower() == "auto"):
        raise LocalspecError(f"Unknown device {device!r}. Use auto, cpu, hip[:N], cuda[:N] or torch[:DEVICE].")
    environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    found = Diagnosis(kernels, _versions(), _processor(), host.total_memory(), environment)
    doctor = _Doctor(found, on_step, on_card, profiled, sizes or Sizes())
    doctor.announce("opening the CPU's kernels")
    try:
        opened = open_device(device if on_host else "cpu")
        found.host_device = opened.description
        opened.close()
    except LocalspecError as error:
        found.problems.append(_finding(str(error)))
    obstacles, by_vendor = [], []
    for kind in () if on_host else cards.KINDS:
        indices = [index for vendor, index in named if vendor == kind]
        if indices or (not named and cards.is_worth_surveying(kind)):
            doctor.announce(f"starting the {kind.upper()} runtime")
            survey = cards.survey(kind)
            obstacles += [] if named else survey.obstacles()
            by_vendor.append(_choose(survey, indices, found.problems) if named else survey.usable())
            doctor.examine(survey, by_vendor[-1])
    forget_peer_faults([card for chosen in by_vendor for card in chosen])
    for together in (*by_vendor, [chosen[0] for chosen in by_vendor if chosen]):
        if len(together) > 1:
            doctor.examine_link(together[:MAX_CARDS])
    # A card that cannot be used is no fault so long as another can.
    (found.advice if any(each.self_test for each in found.cards) else found.problems).extend(map(_finding, obstacles))
    doctor.announce(None)
    return found


def _choose(survey: cards.Survey, indices: list[int | None], problems: list[Finding]) -> list[Card]:
    if indices == [None] and survey.usable():
        return survey.usable()
    chosen = []
    for index in indices:
        try:
            chosen.append(cards.choose_card(survey, index))
        except LocalspecError as error:
            if _finding(str(error)) not in problems:
                problems.append(_finding(str(error)))
    return chosen


@dataclass(frozen=True)
class _Doctor:
    found: Diagnosis
    on_step: Callable[[Diagnosis], None]
    on_card: Callable[[str], None]
    profiled: bool
    sizes: Sizes

    def announce(self, step: str | None) -> None:
        self.found.running = step
        self.on_step(self.found)

    def examine(self, survey: cards.Survey, chosen: list[Card]) -> None:
        found = self.found
        if not (api := survey.api):
            return
        found.runtimes.append(Runtime(survey.kind, api.path, api.version()))
        reports = [CardReport(card, hardware=hardware_of(sysfs_folder(card))) for card in survey.cards]
        found.cards += reports
        for report in reports:
            if report.card in chosen:
                found.earlier_faults += take_faults(report.card)
                self._examine_card(report)
            elif problem := cards.card_problem(report.card):
                report.unused_because = _finding(problem).cause
        if survey.kind == "hip" and chosen:
            found.advice += _advice_for_amd([report for report in reports if report.card in chosen])

    def examine_link(self, together: list[Card]) -> None:
        found, names = self.found, examination.listed(together)
        found.link = found.link or SelfTest()
        self.announce(f"exchanging data among {names}")
        examination.run_link_test(together, found.kernels == "safe", found.link)
        if not found.link.checks[-1].passed:
            found.problems.append(Finding(f"{names} cannot exchange data.", f"Use one card. {deadlines.REPORT_CURE}"))

    def _examine_card(self, report: CardReport) -> None:
        found, card, safe = self.found, report.card, self.found.kernels == "safe"

        def announce(step: str) -> None:
            self.announce(f"{card.kind}:{card.index}: {step}")

        self.on_card(f"Testing the {found.kernels} kernels on {card}...")
        report.self_test = result = SelfTest()
        examination.run_self_test(card, safe, self.sizes, result, announce)
        if failed := [check.name for check in result.checks if not check.passed]:
            cause = f"{card} fails {len(failed)} of {len(result.checks)} checks, the first being: {failed[0]}."
            cure = "Use --device cpu." if safe else "A model that needs what fails will step down, and say so."
            found.problems.append(Finding(cause, f"{cure} {deadlines.REPORT_CURE}"))
        if self.profiled:
            self.on_card(f"Timing {card} at the 27B's shapes...")
            report.profile = profile = Profile()
            examination.run_profile(card, safe, self.sizes, profile, announce)
            found.problems += map(_finding, profile.warnings)
            found.problems += (Finding(f"{card} failed at {step}.", why) for step, why in profile.unfinished.items())


def _advice_for_amd(reports: list[CardReport]) -> list[Finding]:
    advice = [
        Finding(f"With {name}={os.environ[name]}, {effect}.", "Unset it.")
        for name, effect in libraries.HIP_SETTINGS.items()
        if os.environ[name] != "1"
    ]
    for card, hardware in ((each.card, each.hardware) for each in reports):
        if hardware and hardware.bar_bytes and hardware.bar_bytes < card.total_bytes:
            cause = f"{card} has a BAR of {hardware.bar_bytes >> 20:,} MiB, so its kernels' arguments stay on the host."
            advice.append(Finding(cause, "Turn on Above 4G Decoding and Resizable BAR in the board's firmware."))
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
