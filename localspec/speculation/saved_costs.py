"""Keeps the costs of verify passes between runs, so that a run's first reply need not find them out again."""

import contextlib
import hashlib
import json
from collections.abc import Mapping

import platformdirs
from pydantic_core import core_schema as cs

from localspec.errors import LocalspecError
from localspec.files.validation import number, table
from localspec.files.versioned import read_versioned, write_versioned
from localspec.program.operands import MAX_STEP_ROWS
from localspec.speculation.pass_costs import IDLE, Cost, Load, PassCosts

VERSION = 1
_COST = {
    "rows": number(1, MAX_STEP_ROWS, whole=True),
    "seconds": number(PassCosts.SHORTEST, PassCosts.LONGEST),
    "age": number(0, PassCosts.LIFETIME, whole=True),
}
_SAVED = table({"costs": cs.list_schema(table(_COST, required=True))}, required=True, closed=False)


class SavedCosts:
    """A cache file for each set-up. One that cannot be read or written only means measuring afresh."""

    def __init__(self, setup: Mapping[str, object]) -> None:
        self._setup = setup
        name = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()[:16]
        self.path = platformdirs.user_cache_path("localspec") / "pass-costs" / f"{name}.json"

    def read(self, shares: Load = IDLE) -> PassCosts:
        try:
            costs = read_versioned(self.path, VERSION, _SAVED)["costs"]
        except (OSError, ValueError):
            return PassCosts((), shares)
        return PassCosts({each["rows"]: Cost(**each) for each in costs}.values(), shares)

    def write(self, costs: PassCosts) -> None:
        saved = {"setup": self._setup, "costs": [cost._asdict() for cost in costs.known()]}
        with contextlib.suppress(LocalspecError, OSError):
            write_versioned(self.path, VERSION, saved)
