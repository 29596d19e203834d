"""Remembers that peer access hung a set of cards, or the whole machine, so that no later start tries it again."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path

import platformdirs
from pydantic_core import core_schema as cs

from localspec.backends.capacity import MAX_CARDS
from localspec.backends.gpu.runtime.driver import Card
from localspec.errors import LocalspecError
from localspec.files.validation import table
from localspec.files.versioned import read_versioned, write_versioned

_VERSION = 1
_FIELDS = table({"boot": cs.str_schema(), "fault": cs.nullable_schema(cs.str_schema())}, required=True, closed=False)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_CURE = "localspec doctor tries it again"


class PeerRecord:
    """Without a cache folder that can be written to, it remembers nothing."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self._path = _folder() / f"{hashlib.sha256(repr(sorted(map(str, cards))).encode()).hexdigest()[:16]}.json"

    def fault(self) -> str | None:
        """An attempt that never ended counts only if the machine has restarted since. Else its process was killed."""
        with suppress(OSError, ValueError):
            saved = read_versioned(self._path, _VERSION, _FIELDS)
            if saved["fault"] or saved["boot"] != _BOOT_ID.read_text():
                return f"{saved['fault'] or 'the machine went down while peer access was tested'}; {_CURE}"
        return None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._save(None)
        try:
            yield
        finally:
            self.forget()

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def remember(self, fault: str) -> str:
        self._save(fault)
        return f"{fault}; {_CURE}"

    def _save(self, fault: str | None) -> None:
        with suppress(OSError, LocalspecError):
            write_versioned(self._path, _VERSION, {"boot": _BOOT_ID.read_text(), "fault": fault})


def forget_peer_faults(cards: Sequence[Card]) -> None:
    """Of every set of those cards."""
    for count in range(2, MAX_CARDS + 1):
        for some in combinations(cards, count):
            PeerRecord(some).forget()


def _folder() -> Path:
    return platformdirs.user_cache_path("localspec") / "peer-access"
