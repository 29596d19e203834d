"""Keeps the costs of verify passes between runs, so that a run's first reply need not find them out again."""

import contextlib
import hashlib
import json
from collections.abc import Mapping

import platformdirs

from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.speculation.estimates import Cost, PassCosts

VERSION = 1


class SavedCosts:
    """A cache file for each set-up. One that cannot be read or written only means measuring afresh."""

    def __init__(self, setup: Mapping[str, object]) -> None:
        self._setup = setup
        name = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()[:16]
        self.path = platformdirs.user_cache_path("localspec") / "pass-costs" / f"{name}.json"

    def read(self) -> PassCosts:
        try:
            saved = json.loads(self.path.read_bytes())
            costs = {each["rows"]: Cost(**each) for each in saved["costs"]}.values()
            return PassCosts(costs if saved["version"] == VERSION and all(map(_is_possible, costs)) else ())
        except (OSError, ValueError, TypeError, KeyError, RecursionError, OverflowError):
            return PassCosts()

    def write(self, costs: PassCosts) -> None:
        saved = {"version": VERSION, "setup": self._setup, "costs": [cost._asdict() for cost in costs.known()]}
        text = json.dumps(saved) + "\n"
        with contextlib.suppress(LocalspecError), atomic_output(self.path, len(text)) as temporary:
            temporary.write_text(text)


def _is_possible(cost: Cost) -> bool:
    is_a_count = isinstance(cost.rows, int) and 1 <= cost.rows <= MAX_DECODE_ROWS
    is_a_time = PassCosts.SHORTEST <= cost.seconds <= PassCosts.LONGEST
    return is_a_count and is_a_time and 0 <= cost.age <= PassCosts.LIFETIME
