"""Takes prefixes from the device or from RAM to the disk, a few pages a step, and keeps those in use from expiring."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from localspec.cache.copies import CopyOrder, HostCopy
from localspec.cache.disk.entries import Entry, Kind, TokenChain, packed
from localspec.cache.disk.folder import touch
from localspec.cache.disk.store import Part, Store
from localspec.cache.pages import Page
from localspec.program.cache_layout import TARGET, CacheLayout, region_bytes
from localspec.program.operands import PAGE_TOKENS, Region

_STEP_BYTES = 64 << 20  # copied beside one pass: a few ms of a card's bus
_BACKLOG_BYTES = 512 << 20  # copied, and not yet written
_QUEUE_BYTES = 2 << 30  # still to be copied. Beyond it the disk is too slow, and takes no more for now


@dataclass(eq=False)
class Visit:
    """One request's use of the disk."""

    chain: TokenChain
    began_ns: int = field(default_factory=time.time_ns)
    saved: int = 0  # the longest prefix that it has had written
    landmarks: tuple[int, int] = (0, 0)  # where its system prompt ends, and its prompt's last turn
    failed: bool = False  # a write has, so its later entries would be of no use

    def used_ns(self, position: int) -> int:
        """An entry counts as older than those before it. So a conversation is evicted from its end, never by itself."""
        return self.began_ns - position


class _Job(NamedTuple):
    """For the writer's thread, once its copy has landed."""

    run: Callable[[], None]
    host: HostCopy
    size_bytes: int


class _Snapshot(NamedTuple):
    """What a page held when a job was queued, since it may grow meanwhile."""

    page: Page
    tokens: list[int]
    on_disk: dict[str, int]


class WriteBack:
    def __init__(self, store: Store, parts: Sequence[Part], layout: CacheLayout) -> None:
        self._store, self._parts, self._layout = store, parts, layout
        self._paged = [each for each in parts if each.page_bytes]
        self._queue: deque[tuple[Visit, Page] | _Job] = deque()  # a page becomes a job when it is copied
        self._landing: deque[_Job] = deque()

    @property
    def has_work(self) -> bool:
        """For `orders`. The writer's thread may have more."""
        return bool(self._queue or self._landing)

    @property
    def is_overloaded(self) -> bool:
        sizes = (each.size_bytes if isinstance(each, _Job) else self._layout.page_bytes for each in self._queue)
        return sum(sizes) > _QUEUE_BYTES

    def reset(self) -> None:
        """What has not landed may come from a faulty pass."""
        self._queue.clear()
        self._landing.clear()

    def length_on_disk(self, pages: Sequence[Page]) -> int:
        """As far as they are known to be there or on their way, with every part that is required."""
        owners = [each.owner for each in self._paged if each.required]
        for page in (each for each in pages if not each.awaits_disk):
            if (length := min((page.on_disk.get(each, 0) for each in owners), default=0)) < PAGE_TOKENS:
                return page.start + length
        return sum(len(page.tokens) for page in pages)

    def save_pages(self, visit: Visit, pages: Sequence[Page]) -> None:
        for page in pages:
            if not page.awaits_disk and self._unsaved(page):
                page.awaits_disk = True
                self._queue.append((visit, page))

    def save_state(self, visit: Visit, position: int, host: HostCopy) -> None:
        """After its pages."""
        parts = [each for each in self._parts if each.state_bytes]
        entries = {part: visit.chain.entry(part.namespace, "state", position) for part in parts}
        self._queue.append(self._job(visit, position, entries, self._layout.state_regions(0, position), host))

    def orders(self) -> list[CopyOrder]:
        """Saves that may run beside the next pass. All of the cache's own orders must have been run."""
        while self._landing and self._landing[0].host.landed:
            job = self._landing.popleft()
            self._store.submit(job.run, job.size_bytes)
        orders: list[CopyOrder] = []
        backlog = self._store.backlog_bytes + sum(each.size_bytes for each in self._landing)
        room = min(_STEP_BYTES, _BACKLOG_BYTES - backlog)
        while self._queue and room > 0:
            queued = self._queue.popleft()
            if coming := queued if isinstance(queued, _Job) else self._copy_page(*queued, orders):
                self._landing.append(coming)
                room -= coming.size_bytes
        return orders

    def refresh(self, visit: Visit, pages: Sequence[Page], gap: int) -> None:
        """Marks a cached prefix as used, and finds out which of its pages the disk has lost.

        Its checkpoints are thinned to be `gap` apart, but for the system prompt's and the last two.
        """
        self._after_writes(partial(self._refresh, visit, gap), visit, pages)

    def discard(self, visit: Visit, pages: Sequence[Page]) -> None:
        """Deletes every entry that these pages' tokens would find."""
        self._after_writes(partial(self._discard, visit), visit, pages)

    def _unsaved(self, page: Page) -> dict[Part, int]:
        """The parts that have more of the page than the disk, and how much."""
        lengths = ((each, page.length_of(each.owner)) for each in self._paged)
        return {part: length for part, length in lengths if length > page.on_disk.get(part.owner, 0)}

    def _copy_page(self, visit: Visit, page: Page, orders: list[CopyOrder]) -> _Job | None:
        page.awaits_disk = False
        if visit.failed or not (unsaved := self._unsaved(page)):
            return None
        regions, host = self._layout.page_regions(page.block or 0), page.host
        if page.block is not None:
            regions = [region for part in unsaved for region in self._layout.owned(regions, part.owner)]
            orders.append(CopyOrder("save", regions, host := HostCopy()))
        elif host is None or host.dropped:
            return None
        page.on_disk |= {part.owner: length for part, length in unsaved.items()}
        entries = {part: _entry(visit, part, page, page.tokens[:length], "page") for part, length in unsaved.items()}
        return self._job(visit, page.start + 1, entries, regions, host, page)

    def _job(
        self,
        visit: Visit,
        position: int,
        entries: dict[Part, Entry],
        regions: list[Region],
        host: HostCopy,
        page: Page | None = None,
    ) -> _Job:
        """Writes the parts' shares of a copy. Their page holds the token before `position`."""
        owners, start = (
            [self._layout.owners[buffer] for buffer, _, _ in regions],
            (position - 1) // PAGE_TOKENS * PAGE_TOKENS,
        )
        before = [
            visit.chain.entry(each.namespace, "page", start) for each in self._paged if each.owner == TARGET and start
        ]

        def run() -> None:
            # Without the page before, as after `localspec cache clear`, no prompt could reach it.
            if visit.failed or not all(touch(each.path, 0) for each in before):
                if page:
                    page.on_disk = {}
                return
            arrays = host.arrays()
            try:
                for part, entry in entries.items():
                    own = [array for array, owner in zip(arrays, owners, strict=True) if owner == part.owner]
                    self._store.write(part, entry, own, visit.used_ns(position))
            except Exception:
                visit.failed = True
                raise

        return _Job(run, host, sum(map(region_bytes, regions)))

    def _after_writes(self, job: Callable[[list[_Snapshot]], None], visit: Visit, pages: Sequence[Page]) -> None:
        visit.chain.before(len(pages) - 1)  # the writer's thread then only reads the chain
        run = partial(job, [_Snapshot(each, each.tokens, each.on_disk.copy()) for each in pages])
        self._queue.append(_Job(run, HostCopy(landed=True), 0))

    def _refresh(self, visit: Visit, gap: int, pages: list[_Snapshot]) -> None:
        for page, tokens, on_disk in pages:
            for part in (each for each in self._paged if on_disk.get(each.owner)):
                stored = self._store.finder.covering(_entry(visit, part, page, tokens[: on_disk[part.owner]], "page"))
                if not (stored and touch(stored.path, visit.used_ns(page.start + 1))):
                    page.on_disk.pop(part.owner, None)
        states = self._states_within(visit, pages)
        for position in _thinned(sorted(states), gap, visit.landmarks):
            for path in states.pop(position):
                touch(path, visit.used_ns(position))
        if states:
            self._store.folder.delete(chain(*states.values()))

    def _discard(self, visit: Visit, pages: list[_Snapshot]) -> None:
        wanted = (_entry(visit, part, page, tokens, "page") for page, tokens, _ in pages for part in self._paged)
        paths = [found[0].path for found in map(self._store.finder.longest, wanted) if found]
        self._store.folder.delete(chain(paths, *self._states_within(visit, pages).values()))

    def _states_within(self, visit: Visit, pages: list[_Snapshot]) -> dict[int, list[str]]:
        """The paths of the parts' checkpoints, by position."""
        states: dict[int, list[str]] = {}
        for (page, tokens, _), part in product(pages, (each for each in self._parts if each.state_bytes)):
            for entry in self._store.finder.prefixes(_entry(visit, part, page, tokens, "state")):
                states.setdefault(page.start + entry.length, []).append(entry.path)
        return states


def _entry(visit: Visit, part: Part, page: Page, tokens: list[int], kind: Kind) -> Entry:
    """The tokens are the page's own, which may part from the request's."""
    return Entry(part.namespace, visit.chain.before(page.start // PAGE_TOKENS), packed(tokens), kind)


def _thinned(positions: list[int], gap: int, landmarks: Collection[int]) -> list[int]:
    kept: list[int] = []
    for position in positions:
        if not kept or position - kept[-1] >= gap or position in landmarks or position in positions[-2:]:
            kept.append(position)
    return kept
