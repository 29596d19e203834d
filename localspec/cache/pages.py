"""The paged KV cache as a prefix tree: sequences share the pages of their common prefix."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from localspec.cache.copies import CopyOrder, HostCopy
from localspec.program.cache_layout import TARGET, CacheLayout
from localspec.program.operands import PAGE_TOKENS


@dataclass(eq=False)
class Page:
    """The keys and values of up to PAGE_TOKENS positions, in every layer: in a block of the device's pool, or swapped
    out to the host. The parent of a page on the device is on the device too."""

    parent: "Page | None"
    start: int  # the position of its first token
    tokens: list[int] = field(default_factory=list)  # that the target has computed, as their sequence's `keys`
    drafted: dict[str, int] = field(default_factory=dict)  # how many of them each drafter has computed
    children: list["Page"] = field(default_factory=list)
    block: int | None = None
    host: HostCopy | None = None
    references: int = 0  # running sequences. A page that has any is never evicted
    pins: int = 0  # swapped sequences. A page that has any may leave the device, but is never dropped
    last_used: int = 0  # decides between pages that match a prompt equally far
    on_disk: dict[str, int] = field(default_factory=dict)  # by owner, its tokens that the disk was last known to have
    awaits_disk: bool = False  # it is still to be written, so its copy on the host outlasts it

    def length_of(self, owner: str) -> int:
        return len(self.tokens) if owner == TARGET else self.drafted.get(owner, 0)

    def path(self) -> list["Page"]:
        """From the first page of its sequence to itself."""
        pages, page = [], self
        while page.parent:
            pages.append(page)
            page = page.parent
        return pages[::-1]


class PageTree:
    """Methods that move pages append to `orders`."""

    def __init__(self, layout: CacheLayout, orders: list[CopyOrder]) -> None:
        self._layout, self._orders = layout, orders
        self.root = Page(None, -PAGE_TOKENS)
        # Unreferenced pages in LRU order. A child comes before its parent, so the oldest is always a leaf of its tier.
        # A pinned page on the host is in neither, and so outside the host's budget.
        self._on_device, self._on_host = OrderedDict[Page, None](), OrderedDict[Page, None]()
        self._free_blocks = list(reversed(range(layout.pages)))
        self._clock = 0

    @property
    def host_bytes(self) -> int:
        return len(self._on_host) * self._layout.page_bytes

    @property
    def num_available(self) -> int:
        """The blocks that no running sequence holds."""
        return len(self._free_blocks) + len(self._on_device)

    def matches(self, tokens: list[int]) -> Iterator[tuple[Page, int]]:
        """Every page that holds part of a prefix of the tokens, with the position at which the match ends."""
        waiting = list(self.root.children)
        while waiting:
            page = waiting.pop()
            if length := common_prefix(page.tokens, tokens[page.start : page.start + PAGE_TOKENS]):
                yield page, page.start + length
            if length == PAGE_TOKENS:
                waiting += page.children

    def fork(self, page: Page, end: int) -> Page:
        """Copy on write: the page, if writing from position `end` on harms nobody, else a copy that ends there."""
        length = end - page.start
        is_spare = length == len(page.tokens) and not (page.references or page.pins)
        if page.parent is None or length == PAGE_TOKENS or is_spare:
            return page
        drafted = {name: min(count, length) for name, count in page.drafted.items()}
        copy = Page(page.parent, page.start, page.tokens[:length], drafted, host=page.host or self._save(page))
        copy.on_disk = {owner: min(count, length) for owner, count in page.on_disk.copy().items()}
        page.parent.children.append(copy)
        return copy

    def acquire(self, pages: Sequence[Page]) -> list[int]:
        """References the pages, swaps in those that are not on the device, and returns their blocks."""
        self._clock += 1
        for page in pages:  # all first, so that none is evicted to make room for another
            page.references, page.last_used = page.references + 1, self._clock
            self._on_device.pop(page, None)
            self._on_host.pop(page, None)
        return [self._swap_in(page) if page.block is None else page.block for page in pages]

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.references -= 1
            if not page.tokens:  # reserved, and never filled
                self._remove(page)
            elif not page.references:
                self._on_device[page] = None

    def pin(self, pages: Sequence[Page]) -> None:
        """Of pages that are on the device."""
        for page in pages:
            page.pins += 1

    def unpin(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.pins -= 1
            if page.block is None and not page.pins:
                self._on_host[page] = None

    def append(self, parent: Page) -> tuple[Page, int]:
        """A new, referenced page after `parent`, and its block."""
        parent.children.append(page := Page(parent, parent.start + PAGE_TOKENS, references=1, last_used=self._clock))
        return page, self._swap_in(page)

    def drop_oldest(self) -> Page:
        """Of the pages on the host."""
        page, _ = self._on_host.popitem(last=False)
        assert page.host
        page.host.dropped = not page.awaits_disk
        self._remove(page)
        return page

    def _swap_in(self, page: Page) -> int:
        if not self._free_blocks:
            oldest, _ = self._on_device.popitem(last=False)
            oldest.host = self._save(oldest)
            if not oldest.pins:
                self._on_host[oldest] = None
            self._free_block(oldest)
        page.block = self._free_blocks.pop()
        if page.host:
            self._orders.append(CopyOrder("load", self._layout.page_regions(page.block), page.host))
        page.host = None
        return page.block

    def _save(self, page: Page) -> HostCopy:
        assert page.block is not None
        self._orders.append(CopyOrder("save", self._layout.page_regions(page.block), host := HostCopy()))
        return host

    def _free_block(self, page: Page) -> None:
        if page.block is not None:
            self._free_blocks.append(page.block)
        page.block = None

    def _remove(self, page: Page) -> None:
        assert page.parent and not page.children
        self._free_block(page)
        page.parent.children.remove(page)


def common_prefix(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    for start in range(0, length, PAGE_TOKENS):
        end = min(length, start + PAGE_TOKENS)
        if first[start:end] != second[start:end]:
            return next(index for index in range(start, end) if first[index] != second[index])
    return length
