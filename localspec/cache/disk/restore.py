"""Finds the longest prefix of a prompt that the disk can restore, and loads it a step at a time."""

from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from localspec.cache.copies import CopyOrder, HostCopy
from localspec.cache.disk.entries import Entry, TokenChain
from localspec.cache.disk.store import Part, Store
from localspec.cache.pages import Page
from localspec.program.cache_layout import TARGET, CacheLayout, region_bytes
from localspec.program.operands import PAGE_TOKENS, Region

STEP_BYTES = 128 << 20  # that one step loads, so that other replies go on. As much again is read ahead


class _Share(NamedTuple):
    part: Part
    entry: Entry
    size_bytes: int
    length: int  # of a page: its tokens that match the prompt's


@dataclass
class _Piece:
    """A page, or the checkpoint. It is loaded with all its shares, or not at all."""

    page: int | None
    shares: list[_Share]
    reads: list[Future[NDArray[np.uint8] | None]] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return sum(share.size_bytes for share in self.shares)


class Restore:
    """The pages after those that memory has, and then a recurrent model's checkpoint."""

    def __init__(
        self, store: Store, parts: Sequence[Part], chain: TokenChain, position: int, matched: int, pieces: list[_Piece]
    ) -> None:
        self._unpaged = [each.owner for each in parts if not each.page_bytes and each.owner != TARGET]
        self._store, self._tokens, self._pieces = store, chain.tokens, deque(pieces)
        self.position = position  # at which the sequence resumes
        self.matched = matched  # as far as pages go
        self.failed = False  # an entry has gone or is damaged. The pages before it are sound

    @property
    def is_over(self) -> bool:
        return self.failed or not self._pieces

    def leave_out(self, owners: Collection[str]) -> None:
        """Drafters that lack earlier pages, so that they must catch up from there anyway."""
        for piece in self._pieces:
            piece.shares = [each for each in piece.shares if each.part.required or each.part.owner not in owners]

    def step(self, layout: CacheLayout, pages: Sequence[Page], slot: int) -> list[CopyOrder]:
        """Publishes the pages that it loads. They must have their blocks."""
        self._read_ahead()
        orders, room = list[CopyOrder](), STEP_BYTES
        while room > 0 and self._pieces and self._pieces[0].reads:
            piece = self._pieces.popleft()
            contents = [data for read in piece.reads if (data := read.result()) is not None]
            if len(contents) < len(piece.reads):
                self.failed = True
                break
            if piece.page is None:
                regions = layout.state_regions(slot, self.position)
            else:
                regions = layout.page_regions(self._publish(pages[piece.page], piece.shares))
            for share, data in zip(piece.shares, contents, strict=True):
                own = layout.owned(regions, share.part.owner)
                orders.append(CopyOrder("load", own, HostCopy(_split(data, own).copy, landed=True)))
            room -= piece.size_bytes
        return orders

    def _read_ahead(self) -> None:
        room = 2 * STEP_BYTES
        for piece in self._pieces:
            piece.reads = piece.reads or [self._store.read(each.entry, each.size_bytes) for each in piece.shares]
            if (room := room - piece.size_bytes) <= 0:
                break

    def _publish(self, page: Page, shares: list[_Share]) -> int:
        """Returns its block."""
        page.tokens = self._tokens[page.start : min(self.position, page.start + PAGE_TOKENS)]
        page.drafted |= dict.fromkeys(self._unpaged, len(page.tokens))  # the checkpoint has all of their cache
        for part, _, _, length in shares:
            page.on_disk[part.owner] = length = min(length, len(page.tokens))
            if part.owner != TARGET:
                page.drafted[part.owner] = length
        assert page.block is not None
        return page.block


def find_restore(store: Store, parts: Sequence[Part], chain: TokenChain, resumable: int, paged: int) -> Restore | None:
    """If the disk takes a prompt beyond `resumable`, which memory does. Memory has its pages as far as `paged`."""
    first, matched, shares = paged // PAGE_TOKENS, len(chain.tokens) - 1, []
    for part in sorted((each for each in parts if each.page_bytes), key=lambda each: not each.required):
        shares.append(found := _page_shares(store, part, chain, first, matched) if matched > paged else [])
        if part.required:
            matched = max(paged, first * PAGE_TOKENS + sum(each.length for each in found))
    stateful = [each for each in parts if each.state_bytes]
    position = _latest_checkpoint(store, stateful, chain, resumable, matched) if stateful else matched
    if position <= resumable:
        return None
    pieces = [
        _Piece(page, [own[page - first] for own in shares if page - first < len(own)])
        for page in (range(first, -(-position // PAGE_TOKENS)) if position > paged else ())
    ]
    if stateful:
        states = [
            _Share(each, chain.entry(each.namespace, "state", position), each.state_bytes, 0) for each in stateful
        ]
        pieces.append(_Piece(None, states))
    return Restore(store, parts, chain, position, matched, pieces)


def _page_shares(store: Store, part: Part, chain: TokenChain, first: int, end: int) -> list[_Share]:
    shares = []
    for start in range(first * PAGE_TOKENS, end, PAGE_TOKENS):
        if found := store.finder.longest(chain.entry(part.namespace, "page", min(end, start + PAGE_TOKENS))):
            shares.append(_Share(part, found[0], part.page_bytes, found[1]))
        if not found or found[1] < PAGE_TOKENS:
            break
    return shares


def _latest_checkpoint(store: Store, parts: Sequence[Part], chain: TokenChain, after: int, end: int) -> int:
    """Of those that every part has; 0 if there is none."""
    for start in reversed(range(after // PAGE_TOKENS * PAGE_TOKENS, end, PAGE_TOKENS)):
        wanted = (chain.entry(part.namespace, "state", min(end, start + PAGE_TOKENS)) for part in parts)
        if lengths := set.intersection(*({each.length for each in store.finder.prefixes(one)} for one in wanted)):
            return start + max(lengths)
    return 0


def _split(data: NDArray[np.uint8], regions: list[Region]) -> list[NDArray[Any]]:
    chunks = np.split(data, np.cumsum([region_bytes(each) for each in regions[:-1]], dtype=int))
    return [
        chunk.view(buffer.dtype).reshape(-1, *buffer.shape[1:])
        for chunk, (buffer, _, _) in zip(chunks, regions, strict=True)
    ]
