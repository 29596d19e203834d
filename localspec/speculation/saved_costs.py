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
from localspec.speculation.pass_costs import IDLE, Load, PassCosts

VERSION = 2  # version 1 also gave each cost an age
_COST = {
    "rows": number(1, MAX_STEP_ROWS, whole=True),
    "seconds": number(PassCosts.SHORTEST, PassCosts.LONGEST),
}
_SAVED = table({"costs": cs.list_schema(table(_COST, required=True, closed=False))}, required=True, closed=False)


class SavedCosts:
    """A cache file for each set-up. One that cannot be read or written only means measuring afresh."""

    def __init__(self, setup: Mapping[str, object]) -> None:
        self._setup = setup
        name = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()[:16]
        self.path = platformdirs.user_cache_path("localspec") / "pass-costs" / f"{name}.json"

    def read(self, shares: Load = IDLE) -> PassCosts:
        try:
            costs = read_versioned(self.path, VERSION, _SAVED, oldest=1)["costs"]
        except (OSError, ValueError):
            return PassCosts(shares=shares)
        return PassCosts({each["rows"]: each["seconds"] for each in costs}, shares)

    def write(self, costs: PassCosts) -> None:
        by_rows = enumerate(costs.up_to(MAX_STEP_ROWS), 1)
        saved = {"setup": self._setup, "costs": [{"rows": rows, "seconds": seconds} for rows, seconds in by_rows]}
        with contextlib.suppress(LocalspecError, OSError):
            write_versioned(self.path, VERSION, saved)
