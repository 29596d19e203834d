"""The names and the format of entries, and the search for those that match a prompt.

An entry is one model's share of a page or of a checkpoint. Its directory is named by a hash chained over the full pages
before it, and its file by its own tokens: those of its page, up to its position. The file is a header, those tokens as
uint32, and the device's bytes, region by region.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from localspec.cache.pages import common_prefix
from localspec.files.direct import Data, read_direct
from localspec.program.operands import PAGE_TOKENS

VERSION = 1
_MAGIC = b"LSPC"
_HEADER = struct.Struct("<4sI16sI")  # magic, version, the entry's key, and the CRC-32 of the device's bytes
_TOKEN_BYTES = 4
_MOST_SIBLINGS_READ = 64  # for a page that the prompt parts from. Among more, a better one may be missed

Kind = Literal["page", "state"]


class DamagedEntryError(Exception):
    """It is cut off, altered, of another version, or not the entry that its name says."""


class TokenChain:
    """The hashes of a sequence's prefixes, a page at a time. The list may grow."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self._hashes = tokens, [bytes(16)]

    def before(self, page: int) -> str:
        while (done := len(self._hashes) - 1) < page:
            self._hashes.append(
                _hash(self._hashes[-1] + packed(self.tokens[done * PAGE_TOKENS : (done + 1) * PAGE_TOKENS]))
            )
        return self._hashes[page].hex()

    def entry(self, namespace: str, kind: Kind, end: int) -> "Entry":
        """Of the page that holds the token before `end`, cut there."""
        page = (end - 1) // PAGE_TOKENS
        return Entry(namespace, self.before(page), packed(self.tokens[page * PAGE_TOKENS : end]), kind)


@dataclass(frozen=True)
class Entry:
    namespace: str  # the path of its directory, whose name is a hash of all that decides the bytes
    prefix: str
    tokens: bytes
    kind: Kind

    @property
    def length(self) -> int:
        return len(self.tokens) // _TOKEN_BYTES

    @cached_property
    def key(self) -> bytes:
        return _hash(f"{self.namespace.rpartition('/')[2]}/{self.prefix}/{self.kind}".encode() + self.tokens)

    @property
    def name(self) -> str:
        return f"{self.length}-{self.key.hex()}.{self.kind}"

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.prefix}/{self.name}"

    def encode(self, arrays: Sequence[NDArray[Any]]) -> list[Data]:
        views, checksum = [np.ascontiguousarray(each).reshape(-1).view(np.uint8).data for each in arrays], 0
        for view in views:
            checksum = zlib.crc32(view, checksum)
        return [_HEADER.pack(_MAGIC, VERSION, self.key, checksum), self.tokens, *views]

    def read(self, size: int) -> NDArray[np.uint8]:
        """The device's bytes, of which there must be `size`. Raises OSError or DamagedEntryError."""
        start = _HEADER.size + len(self.tokens)
        content = read_direct(self.path, start + size + 1)
        head, data = bytes(content[:start]), content[start:]
        if len(data) != size or head != _HEADER.pack(_MAGIC, VERSION, self.key, zlib.crc32(data)) + self.tokens:
            raise DamagedEntryError
        return np.frombuffer(data, np.uint8)


class Finder:
    """Looks at names, and at no entry's checksum. It passes over the entries in `unusable`."""

    def __init__(self) -> None:
        self.unusable: set[str] = set()  # paths. On a read-only disk a damaged entry cannot be deleted

    def prefixes(self, wanted: Entry) -> list[Entry]:
        """The entries whose tokens are a start of the wanted one's, or all of them. The shortest comes first."""
        return self._prefixes(wanted, self._names(wanted))

    def longest(self, wanted: Entry) -> tuple[Entry, int] | None:
        """The page that shares the most tokens with the wanted one, and how many."""
        if os.access(wanted.path, os.F_OK) and wanted.path not in self.unusable:
            return wanted, wanted.length
        names, tokens = self._names(wanted), _unpacked(wanted.tokens)
        found = [(each, each.length) for each in self._prefixes(wanted, names)]
        for sibling in filter(None, (_identify(wanted, name) for name in islice(names, _MOST_SIBLINGS_READ))):
            if sibling.path not in self.unusable and (shared := common_prefix(_unpacked(sibling.tokens), tokens)):
                found.append((sibling, shared))
        return max(found, key=lambda each: each[1], default=None)

    def covering(self, wanted: Entry) -> Entry | None:
        """A page that has all of the wanted one's tokens, and perhaps more."""
        found = self.longest(wanted)
        return found[0] if found and found[1] == wanted.length else None

    def _prefixes(self, wanted: Entry, names: set[str]) -> list[Entry]:
        listed = {name.partition("-")[0] for name in names}
        lengths = (length for length in range(1, wanted.length + 1) if str(length) in listed) if names else ()
        cut = (replace(wanted, tokens=wanted.tokens[: _TOKEN_BYTES * length]) for length in lengths)
        return [each for each in cut if each.name in names and each.path not in self.unusable]

    def _names(self, wanted: Entry) -> set[str]:
        try:
            listed = os.listdir(f"{wanted.namespace}/{wanted.prefix}")  # noqa: PTH208 (a Path for each is too slow)
        except OSError:
            return set()
        return {name for name in listed if name.endswith(wanted.kind)}


def packed(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def _unpacked(tokens: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(tokens) // _TOKEN_BYTES}I", tokens))


def _identify(beside: Entry, name: str) -> Entry | None:
    """From the tokens that the file holds, if they agree with its name."""
    try:
        with open(f"{beside.namespace}/{beside.prefix}/{name}", "rb", 0, opener=_without_blocking) as file:
            head = file.read(_HEADER.size + _TOKEN_BYTES * PAGE_TOKENS) or b""
        found = replace(beside, tokens=head[_HEADER.size :][: _TOKEN_BYTES * int(name.partition("-")[0])])
    except (OSError, ValueError):
        return None
    return found if found.name == name else None


def _without_blocking(path: str, flags: int) -> int:
    """Opening a named pipe would wait for ever."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
