"""Caches the token ids of spans of text, so that each turn of a conversation is tokenized once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

CAPACITY = 4_000_000  # characters: several conversations that fill the largest context
_ENTRY_COST = 100  # in characters, so that a great many short spans are bounded too


class IdCache:
    """An LRU cache, bounded by characters. Thread-safe."""

    def __init__(self, encode: Callable[[str], Iterable[int]], capacity: int = CAPACITY) -> None:
        self._encode = encode
        self._room = capacity
        self._ids: OrderedDict[str, Sequence[int]] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, text: str) -> Sequence[int]:
        with self._lock:
            if text in self._ids:
                self._ids.move_to_end(text)
                return self._ids[text]
        ids = tuple(self._encode(text))  # outside the lock, so that a huge text holds up no other
        with self._lock:
            if text not in self._ids:
                self._ids[text] = ids
                self._room -= len(text) + _ENTRY_COST
            while self._room < 0:
                self._room += len(self._ids.popitem(last=False)[0]) + _ENTRY_COST
            return ids
