"""What the disk is asked to keep, and when.

A page is written once and stays of use. A checkpoint is as large as thousands of tokens, and the next turn outdates it.
So a recurrent model's prefix is written only every few thousand tokens, and the ends of conversations at closing.
"""

from collections import deque
from collections.abc import Sequence

from localspec.cache.copies import HostCopy
from localspec.cache.disk.store import Part, Store
from localspec.cache.disk.write_back import Visit, WriteBack
from localspec.cache.pages import Page
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS

CHECKPOINT_GAP = 4096  # at least
_WRITTEN_BYTES_A_TOKEN = 64 << 10  # larger checkpoints are further apart, so they wear the disk no more than pages do
RECENT_CONVERSATIONS = 8  # whose ends are written at closing
_CHECKPOINT_BYTES_A_TOKEN = 256 << 10  # reading so much costs a fraction of a token's prefill on a card


class DiskTier:
    def __init__(self, store: Store, parts: Sequence[Part], layout: CacheLayout) -> None:
        self.store, self.parts, self.write_back = store, parts, WriteBack(store, parts, layout)
        self._has_state = any(each.state_bytes for each in parts)
        self.shortest = max(PAGE_TOKENS, layout.checkpoint_bytes // _CHECKPOINT_BYTES_A_TOKEN)  # prefix worth writing
        self._gap = max(CHECKPOINT_GAP, layout.checkpoint_bytes // _WRITTEN_BYTES_A_TOKEN)
        self.recent: deque[Visit] = deque(maxlen=RECENT_CONVERSATIONS)  # the latest first

    def reset(self) -> None:
        self.write_back.reset()
        self.recent.clear()

    def started(self, visit: Visit, pages: Sequence[Page]) -> None:
        """With these pages cached."""
        if pages:
            self.write_back.refresh(visit, pages, self._gap // 2)

    def published(self, visit: Visit, pages: Sequence[Page], position: int) -> None:
        """Without a state, each full page is of use at once."""
        if not self._has_state and position // PAGE_TOKENS > visit.saved // PAGE_TOKENS and self._takes_more(visit):
            self.write_back.save_pages(visit, pages[visit.saved // PAGE_TOKENS : position // PAGE_TOKENS])
            visit.saved = position

    def wants_checkpoint(self, visit: Visit, pages: Sequence[Page], position: int) -> bool:
        gain = position - max(visit.saved, self.write_back.length_on_disk(pages))
        is_due = gain >= self._gap or (position == visit.landmarks[0] and position >= self.shortest)
        return self._has_state and is_due and self._takes_more(visit)

    def save(self, visit: Visit, pages: Sequence[Page], position: int, state: HostCopy | None) -> None:
        self.write_back.save_pages(visit, pages[: -(-position // PAGE_TOKENS)])
        if state:
            self.write_back.save_state(visit, position, state)
        visit.saved = position

    def finished(self, visit: Visit, pages: Sequence[Page], position: int) -> None:
        """A draft model may have caught up on pages since they were written."""
        if position < self.shortest:
            return
        if self._takes_more(visit):
            end = self.write_back.length_on_disk(pages) if self._has_state else position
            self.write_back.save_pages(visit, pages[: end // PAGE_TOKENS])
        for earlier in [each for each in self.recent if _continues(visit, each)]:
            self.recent.remove(earlier)
        self.recent.appendleft(visit)

    def discard(self, visit: Visit, pages: Sequence[Page]) -> None:
        """A card's fault may have spoilt them, with checksums that are sound. A restart must still cure that."""
        visit.failed = True
        self.write_back.discard(visit, [page for page in pages if page.tokens])

    def _takes_more(self, visit: Visit) -> bool:
        return not (visit.failed or self.write_back.is_overloaded)


def _continues(visit: Visit, earlier: Visit) -> bool:
    _, end = earlier.landmarks
    return visit.chain.tokens[:end] == earlier.chain.tokens[:end]
