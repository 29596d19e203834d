"""Checks the kernels on the user's own card."""

from dataclasses import dataclass, field

from localspec.backends.gpu.cards import open_driver
from localspec.backends.gpu.driver import Driver, Kind
from localspec.backends.gpu.probe import wrong_primitives


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Speed:
    name: str
    gigabytes_per_second: float


@dataclass
class SelfTest:
    checks: list[Check] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)


def full_report(kind: Kind, index: int, safe: bool) -> SelfTest:
    with open_driver(kind, index) as driver:
        driver.load_kernels(safe)
        return SelfTest([check_primitives(driver, graph) for graph in ((False,) if safe else (False, True))])


def check_primitives(driver: Driver, graph: bool) -> Check:
    wrong = wrong_primitives(driver, graph)
    name = f"primitives, {'in a graph' if graph else 'launched plainly'}"
    return Check(name, not wrong, f"wrong results from {', '.join(wrong)}" if wrong else "")
