"""Caches the token ids of spans of text, so that each turn of a conversation is tokenized once."""

import threading
from collections.abc import Callable, Iterable, Sequence

from cachetools import LRUCache, cached

CAPACITY = 4_000_000  # characters: several conversations that fill the largest context
_ENTRY_COST = 100  # in characters, so that a great many short spans are bounded too


class IdCache:
    """An LRU cache, bounded by characters. Thread-safe."""

    def __init__(self, encode: Callable[[str], Iterable[int]], capacity: int = CAPACITY) -> None:
        # An entry is a span's cost and its ids. The lock is free while encoding, so a huge span holds up no other.
        entries = LRUCache[object, tuple[int, Sequence[int]]](capacity, getsizeof=lambda entry: entry[0])
        self._entry = cached(entries, lock=threading.Lock())(lambda text: (len(text) + _ENTRY_COST, (*encode(text),)))

    def of(self, text: str) -> Sequence[int]:
        return self._entry(text)[1]
