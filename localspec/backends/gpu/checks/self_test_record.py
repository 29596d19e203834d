"""What the ladder has found, kept for one set of cards, runtime, kernels, variants and types."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import platformdirs

from localspec.backends.gpu.checks.self_test import FAMILIES, Scope
from localspec.backends.gpu.runtime import libraries
from localspec.backends.gpu.runtime.driver import Card
from localspec.backends.gpu.variants import Variants
from localspec.errors import LocalspecError
from localspec.files.disk import atomic_output

VERSION = 2  # the version is part of a record's name, so another's is never read, and the self-test runs again


@dataclass
class Record:
    subject: dict[str, Any]  # what it vouches for
    safe_families: dict[str, str] | None = None  # each with its fault; None until the self-test has ended
    graph_fault: str | None = None
    unnamed_fault: bool = False

    @classmethod
    def open(cls, cards: Sequence[Card], safe: bool, variants: Variants, scope: Scope) -> Self:
        """A new one, if none was saved or it is damaged."""
        api = libraries.load(cards[0].kind)
        kernels = [hashlib.sha256(api.module_path(card, safe).read_bytes()).hexdigest() for card in cards]
        subject = {"version": VERSION, "cards": list(map(asdict, cards)), "runtime": [api.path, api.version()]}
        new = cls(subject | {"kernels": kernels} | asdict(variants) | asdict(scope))
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            saved = json.loads(new.path.read_bytes())
            if saved["safe_families"].keys() <= FAMILIES.keys():
                return cls(new.subject, saved["safe_families"], saved["graph_fault"], saved["unnamed_fault"])
        return new

    @property
    def path(self) -> Path:
        return _folder() / f"{hashlib.sha256(json.dumps(self.subject).encode()).hexdigest()[:16]}.json"

    def save(self, **changes: Any) -> None:
        """Without a cache folder that can be written to, the self-test runs at every load."""
        findings = asdict(replace(self, **changes))
        text = json.dumps(findings.pop("subject") | findings, indent=2) + "\n"
        with suppress(LocalspecError), atomic_output(self.path, len(text)) as temporary:
            temporary.write_text(text)


def take_faults(card: Card) -> list[dict[str, Any]]:
    """Removes the card's records that hold a fault, and returns them."""
    faults = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError, AttributeError, TypeError):
            saved = json.loads(path.read_bytes())
            found = any(map(saved.get, ("safe_families", "graph_fault", "unnamed_fault")))
            if found and asdict(card) in saved.get("cards", ()):
                faults.append(saved)
                path.unlink()
    return faults


def _folder() -> Path:
    return platformdirs.user_cache_path("localspec") / "self-test"
