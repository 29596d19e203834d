"""How long it takes to find a prompt among many entries on disk. The entries are real but for their size."""

import random
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, count, islice
from pathlib import Path

from localspec.cache.disk.entries import Entry, TokenChain
from localspec.cache.disk.folder import Folder
from localspec.cache.disk.restore import find_restore
from localspec.cache.disk.store import Part, Store
from localspec.cache.disk.tier import CHECKPOINT_GAP
from localspec.errors import LocalspecError
from localspec.program.operands import PAGE_TOKENS

ENTRIES = 10_000
PROMPT_TOKENS = 100_000
_TRIES = 5


def slowest_lookup_seconds(path: Path) -> float:
    """For a hybrid with MTP and DFlash: of a long prompt that is cached, and of one that is not.

    All other entries are first pages, which share one directory. That is the worst case.
    """
    generator, folder = random.Random(0), Folder(path, -1)
    shapes = (("", 1), ("mtp", 1), ("dflash", 0))
    parts = [Part(name, str(path / f"{index:032x}"), {}, paged, 1, True) for index, (name, paged) in enumerate(shapes)]
    cached, new = (generator.choices(range(1 << 17), k=PROMPT_TOKENS) for _ in range(2))
    lengths = (generator.randint(1, PAGE_TOKENS) for _ in count())
    others = (TokenChain(generator.choices(cached, k=each)).entry(parts[0].namespace, "page", each) for each in lengths)
    for entry in islice(chain(_entries_of(TokenChain(cached), parts), others), ENTRIES):
        folder.add(entry.path, entry.encode([]), 0, time.time_ns(), {})
    with closing(Store(folder, lambda _: None)) as store:
        store.wait(60, for_all=True)
        seconds = []
        for prompt in (cached, new) * _TRIES:
            start = time.perf_counter()
            restore = find_restore(store, parts, TokenChain(prompt), 0, 0)
            seconds.append(time.perf_counter() - start)
            if bool(restore) != (prompt is cached):
                raise LocalspecError("A lookup on disk gave the wrong result.")
    return max(seconds)


def _entries_of(tokens: TokenChain, parts: list[Part]) -> Iterator[Entry]:
    for end in range(PAGE_TOKENS, len(tokens.tokens), PAGE_TOKENS):
        yield from (tokens.entry(part.namespace, "page", end) for part in parts if part.page_bytes)
        yield from (tokens.entry(part.namespace, "state", end) for part in parts if not end % CHECKPOINT_GAP)
