"""The cache's pages, as a tree in which conversations share their common beginnings."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS


@dataclass(eq=False)
class Page:
    """On the device, in a slot, or else saved on the host. The parent of one on the device is there too."""

    parent: "Page | None"
    start: int  # the position of its first token
    tokens: list[int] = field(default_factory=list)  # that the target has evaluated
    drafted: dict[str, int] = field(default_factory=dict)  # how many of them each drafter has
    children: list["Page"] = field(default_factory=list)
    slot: int | None = None
    saved: list[NDArray[Any]] = field(default_factory=list)
    last_used: int = 0  # never less than a child's

    def lineage(self) -> list["Page"]:
        """From the first page of its sequence to itself."""
        pages, page = [], self
        while page.parent:
            pages.append(page)
            page = page.parent
        return pages[::-1]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next((index for index in range(length) if first[index] != second[index]), length)


class PageTree:
    """`path` is the current sequence, and the device's page table. `on_save` hears when host memory has been taken."""

    def __init__(self, device: Device, layout: CacheLayout, on_save: Callable[[], None]) -> None:
        self._device, self._layout, self._on_save = device, layout, on_save
        self.root = Page(None, -PAGE_TOKENS)
        self.path: list[Page] = []
        # The pages off the path, on the device and on the host: the least recently used first, each before its parent.
        self._idle = OrderedDict[Page, None]()
        self._saved = OrderedDict[Page, None]()
        self._returning = 0  # pages of the path that are still on the host
        self._recorded: dict[str | None, int] = {}  # how far the path is, for each drafter and for the target (None)
        self._free_slots = list(reversed(range(layout.pages)))
        self._clock = 0

    @property
    def host_bytes(self) -> int:
        return (len(self._saved) + self._returning) * self._layout.page_bytes

    def matches(self, tokens: list[int]) -> Iterator[tuple[Page, int]]:
        """Every page that holds some of the tokens, with the position at which it stops doing so."""
        waiting = list(self.root.children)
        while waiting:
            page = waiting.pop()
            if length := shared_length(page.tokens, tokens[page.start : page.start + PAGE_TOKENS]):
                yield page, page.start + length
            if length == PAGE_TOKENS:
                waiting += page.children

    def cut(self, page: Page, end: int) -> Page:
        """The page, if it can be continued from position `end`; else a copy of it that ends there."""
        length = end - page.start
        if page.parent is None or length == len(page.tokens):
            return page
        drafted = {name: min(count, length) for name, count in page.drafted.items()}
        contents = page.saved if page.slot is None else self._read(page)
        copy = Page(page.parent, page.start, page.tokens[:length], drafted, saved=contents)
        page.parent.children.append(copy)
        self._saved[copy] = None
        return copy

    def switch(self, last: Page) -> None:
        """Makes the sequence that ends with this page the current one."""
        for page in reversed(self.path):
            self._idle[page] = None
            if not page.tokens:
                self._remove(page)
        self.path, self._recorded = last.lineage(), {}
        self._clock += 1
        for page in self.path:
            page.last_used = self._clock
            del (self._saved if page.slot is None else self._idle)[page]
        returning = [page for page in self.path if page.slot is None]
        self._returning = len(returning)
        for page in returning:
            self._returning -= 1
            self._place(page)
        self._write_table(0)

    def reserve(self, end: int) -> None:
        """Gives the current sequence pages for the positions before `end`."""
        held = len(self.path)
        for start in range(held * PAGE_TOKENS, min(end, self._layout.pages * PAGE_TOKENS), PAGE_TOKENS):
            parent = self.path[-1] if self.path else self.root
            parent.children.append(page := Page(parent, start, last_used=self._clock))
            self.path.append(page)
            self._place(page)
        self._write_table(held)

    def record(self, tokens: list[int], evaluated: int, drafted: Mapping[str, int]) -> None:
        """Notes how far the target and each drafter have got in the current sequence."""
        for page in self._unrecorded(None, evaluated):
            if len(page.tokens) < PAGE_TOKENS:
                page.tokens = tokens[page.start : min(evaluated, page.start + PAGE_TOKENS)]
        for name, end in drafted.items():
            for page in self._unrecorded(name, min(end, evaluated)):
                page.drafted[name] = max(page.drafted.get(name, 0), min(end - page.start, len(page.tokens)))

    def drafted(self, name: str) -> int:
        """The positions of the current sequence that a drafter's part of the cache holds."""
        ends = (page.start + page.drafted.get(name, 0) for page in self.path if page.drafted.get(name) != PAGE_TOKENS)
        return next(ends, len(self.path) * PAGE_TOKENS)

    def drop_oldest(self) -> Page | None:
        """Forgets the saved page that was used least recently, if any is not in use."""
        page = next(iter(self._saved), None)
        if page:
            self._remove(page)
        return page

    def _unrecorded(self, drafter: str | None, end: int) -> list[Page]:
        start, self._recorded[drafter] = self._recorded.get(drafter, 0), end
        return self.path[start // PAGE_TOKENS : -(-end // PAGE_TOKENS)]

    def _place(self, page: Page) -> None:
        evicted = not self._free_slots
        if evicted:
            oldest = next(iter(self._idle))
            oldest.saved = self._read(oldest)
            self._release(oldest)
            self._saved[oldest] = None
        page.slot = self._free_slots.pop()
        for buffer, contents in zip(self._layout.paged, page.saved, strict=False):
            self._device.write(buffer, contents, page.slot)
        page.saved = []
        if evicted:
            self._on_save()

    def _read(self, page: Page) -> list[NDArray[Any]]:
        assert page.slot is not None
        return [self._device.read(buffer, page.slot, 1) for buffer in self._layout.paged]

    def _release(self, page: Page) -> None:
        if page.slot is not None:
            self._free_slots.append(page.slot)
            del self._idle[page]
        page.slot = None

    def _remove(self, page: Page) -> None:
        assert page.parent and not page.children
        self._release(page)
        self._saved.pop(page, None)
        page.parent.children.remove(page)

    def _write_table(self, first: int) -> None:
        if self._layout.paged and first < len(self.path):
            slots = np.array([page.slot for page in self.path[first:]], np.int32)
            self._device.write(self._layout.page_table, slots, first)
