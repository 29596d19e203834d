"""What the ladder has found, kept for one set of cards, runtime, kernels, variants and types."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import platformdirs
from pydantic_core import core_schema as cs

from localspec.backends.gpu.checks.self_test import FAMILIES, Scope
from localspec.backends.gpu.runtime import libraries
from localspec.backends.gpu.runtime.driver import Card
from localspec.backends.gpu.variants import Variants
from localspec.errors import MALFORMED, LocalspecError
from localspec.files.validation import table
from localspec.files.versioned import read_versioned, write_versioned

VERSION = 2  # the version is part of a record's name, so another's is never read, and the self-test runs again

_FINDINGS: dict[str, cs.CoreSchema] = {
    "safe_families": cs.dict_schema(cs.literal_schema([*FAMILIES]), cs.str_schema()),
    "graph_fault": cs.nullable_schema(cs.str_schema()),
    "unnamed_fault": cs.bool_schema(),
}


@dataclass
class Record:
    subject: dict[str, Any]  # what it vouches for
    safe_families: dict[str, str] | None = None  # each with its fault; None until the self-test has ended
    graph_fault: str | None = None
    unnamed_fault: bool = False

    @classmethod
    def open(cls, cards: Sequence[Card], safe: bool, variants: Variants, scope: Scope) -> Self:
        """A new one, if none was saved or it is damaged."""
        apis = {card.kind: libraries.load(card.kind) for card in cards}
        kernels = [apis[card.kind].module_digest(card, safe) for card in cards]
        runtimes = [each for api in apis.values() for each in (api.path, api.version())]
        subject = {"version": VERSION, "cards": list(map(asdict, cards)), "runtime": runtimes}
        new = cls(subject | {"kernels": kernels} | asdict(variants) | asdict(scope))
        with suppress(OSError, ValueError):
            saved = read_versioned(new.path, VERSION, table(_FINDINGS, required=True, closed=False))
            return cls(new.subject, **{name: saved[name] for name in _FINDINGS})
        return new

    @property
    def path(self) -> Path:
        return _folder() / f"{hashlib.sha256(json.dumps(self.subject).encode()).hexdigest()[:16]}.json"

    def save(self, **changes: Any) -> None:
        """Without a cache folder that can be written to, the self-test runs at every load."""
        findings = asdict(replace(self, **changes))
        with suppress(LocalspecError):
            write_versioned(self.path, VERSION, findings.pop("subject") | findings)


def take_faults(card: Card) -> list[dict[str, Any]]:
    """Removes the card's records that hold a fault, and returns them."""
    faults = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, *MALFORMED):
            saved = json.loads(path.read_bytes())
            found = any(map(saved.get, _FINDINGS))
            if found and asdict(card) in saved.get("cards", ()):
                faults.append(saved)
                path.unlink()
    return faults


def _folder() -> Path:
    return platformdirs.user_cache_path("localspec") / "self-test"
