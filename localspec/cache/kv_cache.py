"""The KV cache's manager: pages, state slots and the prefix cache, within a budget of host memory and
with a tier on disk under that.

It touches no device. A method that moves data returns copy orders, which must run before the next pass.
"""

from typing import NamedTuple

from localspec.cache.checkpoints import Checkpoint, Checkpoints
from localspec.cache.copies import CopyOrder, HostCopy
from localspec.cache.disk.entries import TokenChain
from localspec.cache.disk.restore import Restore, find_restore
from localspec.cache.disk.tier import DiskTier
from localspec.cache.disk.write_back import Visit
from localspec.cache.pages import Page, PageTree
from localspec.cache.sequence import CachedSequence, Cursor
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS


class _Prefix(NamedTuple):
    page: Page  # that holds its last token
    length: int


class _Match(NamedTuple):
    length: int  # of the longest match with an earlier prompt
    prefix: _Prefix  # from which the sequence can resume, which for a recurrent model may be shorter
    slot: int
    checkpoint: Checkpoint | None  # the last before that
    in_slot: bool  # the slot has the state already


class KVCache:
    """A transformer resumes at any cached position. A recurrent model needs a checkpoint, or a slot's own state."""

    def __init__(self, layout: CacheLayout, host_budget: int, disk: DiskTier | None = None) -> None:
        self.layout, self.host_budget, self.disk = layout, host_budget, disk
        self._checkpoint_bytes = layout.checkpoint_bytes
        self.has_state = self._checkpoint_bytes > 0
        self.shares_prefixes = self._checkpoint_bytes <= host_budget  # between sequences that run together
        self.reset()

    def reset(self) -> None:
        """Forgets all that is in memory, the running sequences too."""
        if self.disk:
            self.disk.reset()
        self._orders: list[CopyOrder] = []
        self.pages, self._checkpoints = PageTree(self.layout, self._orders), Checkpoints()
        # In LRU order. A free slot keeps its last sequence's state, which is saved only when the slot is taken again.
        self._free_slots = dict.fromkeys(range(self.layout.slots), _Prefix(self.pages.root, 0))

    @property
    def host_bytes(self) -> int:
        return self.pages.host_bytes + len(self._checkpoints.kept) * self._checkpoint_bytes

    def lookup(self, sequence: CachedSequence) -> tuple[int, int]:
        """The positions that a waiting or swapped sequence finds in memory, and its pages that running ones hold.

        It also finds what the disk adds, which `allocate` goes by.
        """
        if sequence.swapped:
            length, pages = sequence.cursor.num_computed, sequence.pages
        else:
            match = self._match_in_memory(sequence)
            sequence.restore = self._find_on_disk(sequence, match)
            page, length = (self._match_of(sequence) if sequence.restore else match).prefix
            pages = page.path()
        return length, sum(page.references > 0 for page in pages[: length // PAGE_TOKENS])

    def allocate(self, sequence: CachedSequence) -> tuple[int, list[CopyOrder]]:
        """Gives the sequence a free slot, and the longest cached prefix of its prompt that it can resume from.

        The number is how far the prompt matches an earlier one. A recurrent model may have to resume sooner.
        If the sequence has a `restore`, it gets the pages for that too.
        """
        matched, prefix, slot, best, in_slot = self._match_of(sequence)
        sequence.slot = slot
        saved = self._save_state(slot, self._free_slots.pop(slot))
        if best and not (in_slot or sequence.restore):
            self._orders.append(CopyOrder("load", self.layout.state_regions(slot, best.position), best.host))
        self._checkpoints.resume(slot, saved if in_slot and saved else best)
        last = self.pages.fork(*prefix)
        for checkpoint in self._checkpoints.kept:  # those within a copy go with it, as it will outlive the original
            if checkpoint.page is prefix.page and checkpoint.position <= prefix.length:
                checkpoint.page = last
        sequence.pages, sequence.cursor = last.path(), Cursor(prefix.length, prefix.length)
        sequence.block_table = self.pages.acquire(sequence.pages)
        if not (restore := sequence.restore):
            return matched, self._take_orders()
        start = prefix.length // PAGE_TOKENS * PAGE_TOKENS
        restore.leave_out({name for name in self.layout.owners.values() if self.num_drafted(sequence, name) < start})
        return matched, self.reserve(sequence, restore.position) + self._take_orders()

    def restore(self, sequence: CachedSequence) -> list[CopyOrder]:
        """One step of it. If it fails, the sequence must be freed, and may be allocated again."""
        restore = sequence.restore
        assert restore
        orders = restore.step(self.layout, sequence.pages, sequence.slot)
        loaded = sum(len(page.tokens) for page in sequence.pages)
        sequence.cursor = Cursor(loaded, loaded)
        if restore.is_over and not restore.failed:
            sequence.restore = None
        return orders

    def start(self, sequence: CachedSequence, system_prompt_end: int, last_turn_end: int) -> None:
        """The sequence has all that is cached of its prompt."""
        if self.disk and sequence.visit:
            sequence.visit = Visit(sequence.visit.chain, landmarks=(system_prompt_end, last_turn_end))
            self.disk.started(sequence.visit, sequence.pages)

    def num_drafted(self, sequence: CachedSequence, drafter: str) -> int:
        """The positions of a newly allocated sequence that a drafter finds cached."""
        short = (page for page in sequence.pages if page.drafted.get(drafter) != PAGE_TOKENS)
        return next((page.start + page.drafted.get(drafter, 0) for page in short), sequence.cursor.num_computed)

    def reserve(self, sequence: CachedSequence, end: int) -> list[CopyOrder]:
        """Gives the sequence pages for the positions before `end`. As many must be available."""
        pages = sequence.pages
        if len(pages) * PAGE_TOKENS >= end:
            return []
        while len(pages) * PAGE_TOKENS < end:
            page, block = self.pages.append(pages[-1] if pages else self.pages.root)
            pages.append(page)
            sequence.block_table.append(block)
        return self._take_orders()

    def publish(self, sequence: CachedSequence) -> _Prefix:
        """Lets later sequences share what this one has computed. It works backwards, to a page that was full."""
        end = sequence.cursor.num_computed
        pages = sequence.pages[: -(-end // PAGE_TOKENS)]
        for page in reversed(pages):
            if len(page.tokens) == PAGE_TOKENS:
                break
            page.tokens = sequence.keys[page.start : min(end, page.start + PAGE_TOKENS)]
        for name, cursor in sequence.draft_cursors.items():
            for page in reversed(pages[: -(-cursor.num_computed // PAGE_TOKENS)]):
                if (held := page.drafted.get(name, 0)) == PAGE_TOKENS:
                    break
                page.drafted[name] = max(held, min(cursor.num_computed - page.start, len(page.tokens)))
        if self.disk and sequence.visit and not sequence.restore:
            self.disk.published(sequence.visit, pages, end)
        return _Prefix(pages[-1] if pages else self.pages.root, end)

    def checkpoint(self, sequence: CachedSequence, *, after_system_prompt: bool = False) -> list[CopyOrder]:
        """Publishes the sequence with its states, which must all be committed."""
        prefix, visit = self.publish(sequence), sequence.visit
        saved = self._save_state(sequence.slot, prefix, after_system_prompt=after_system_prompt)
        orders = self._take_orders()
        if self.disk and visit and self.disk.wants_checkpoint(visit, sequence.pages, prefix.length):
            if not saved or (host := saved.host).dropped:
                orders.append(self._saving(sequence.slot, prefix.length, host := HostCopy()))
            self.disk.save(visit, sequence.pages, prefix.length, host)
        return orders

    def save_end(self, visit: Visit) -> list[CopyOrder]:
        """Has the disk keep a conversation to its end. None may be running."""
        assert self.disk
        tokens, (_, last_turn_end) = visit.chain.tokens, visit.landmarks
        matches = (self._match(tokens[:end]) for end in (last_turn_end, -1)[not self.has_state :])
        for _, (page, length), slot, best, in_slot in {each.prefix.length: each for each in matches}.values():
            if length >= self.disk.shortest:
                host = best.host if best else None
                if in_slot:
                    self._orders.append(self._saving(slot, length, host := HostCopy()))
                self.disk.save(visit, page.path(), length, host)
        return self._take_orders()

    def swap_out(self, sequence: CachedSequence) -> None:
        """Its pages move to the host as others need their blocks, and stay there whatever the budget."""
        filled = self.publish(sequence).page.path()
        self.pages.pin(filled)
        self.pages.release(sequence.pages)
        sequence.pages, sequence.block_table, sequence.swapped = filled, [], True

    def swap_in(self, sequence: CachedSequence) -> list[CopyOrder]:
        sequence.block_table, sequence.swapped = self.pages.acquire(sequence.pages), False
        self.pages.unpin(sequence.pages)
        return self._take_orders()

    def free(self, sequence: CachedSequence) -> None:
        """What it computed stays cached, as far as the budget goes. Its states must all be committed."""
        prefix = self.publish(sequence)
        self._free_slots[sequence.slot] = _Prefix(self.pages.root, 0) if sequence.restore else prefix
        if self.disk and sequence.visit and not sequence.restore:
            self.disk.finished(sequence.visit, sequence.pages, prefix.length)
        (self.pages.unpin if sequence.swapped else self.pages.release)(sequence.pages)
        sequence.pages, sequence.block_table, sequence.swapped, sequence.restore = [], [], False, None
        self._evict()

    def _find_on_disk(self, sequence: CachedSequence, in_memory: _Match) -> Restore | None:
        if not (self.disk and sequence.cache_prompt):
            return None
        visit = sequence.visit = sequence.visit or Visit(TokenChain(sequence.keys))
        return find_restore(self.disk.store, self.disk.parts, visit.chain, in_memory.prefix.length, in_memory.length)

    def _match_of(self, sequence: CachedSequence) -> _Match:
        """The disk brings its own checkpoint, so a restore takes every page that memory has."""
        if not (restore := sequence.restore):
            return self._match_in_memory(sequence)
        match = self._match(sequence.keys[: restore.position], pages_alone=True)
        return match._replace(length=restore.matched)

    def _match_in_memory(self, sequence: CachedSequence) -> _Match:
        return self._match(sequence.keys[:-1] if sequence.cache_prompt else [])

    def _match(self, tokens: list[int], *, pages_alone: bool = False) -> _Match:
        ends = dict(self.pages.matches(tokens))

        def usable(prefix: _Prefix) -> int:
            return prefix.length * (prefix.length <= ends.get(prefix.page, 0))

        slot = max(self._free_slots, key=lambda each: usable(self._free_slots[each]))
        page = max(ends, key=lambda each: (ends[each], each.last_used), default=self.pages.root)
        matched, resident = ends.get(page, 0), self._free_slots[slot]
        found = [each for each in self._checkpoints.kept if usable(_Prefix(each.page, each.position))]
        best = max(found, key=lambda each: (each.position, each.page.last_used), default=None)
        if pages_alone or not self.has_state:
            return _Match(matched, _Prefix(page, matched), slot, best, False)
        prefix = _Prefix(best.page, best.position) if best else _Prefix(self.pages.root, 0)
        in_slot = usable(resident) >= max(prefix.length, 1)
        return _Match(matched, resident if in_slot else prefix, slot, best, in_slot)

    def _save_state(self, slot: int, prefix: _Prefix, *, after_system_prompt: bool = False) -> Checkpoint | None:
        latest = self._checkpoints.latest.get(slot)
        if not (self.has_state and self.shares_prefixes and prefix.length > (latest.position if latest else 0)):
            return None
        added = self._checkpoints.add(slot, prefix.length, prefix.page, after_system_prompt=after_system_prompt)
        self._orders.append(self._saving(slot, prefix.length, added.host))
        return added

    def _saving(self, slot: int, position: int, host: HostCopy) -> CopyOrder:
        return CopyOrder("save", self.layout.state_regions(slot, position), host)

    def _take_orders(self) -> list[CopyOrder]:
        self._evict()
        orders = [order for order in self._orders if order.direction == "load" or not order.host.dropped]
        self._orders.clear()
        return orders

    def _evict(self) -> None:
        """Down to the budget: checkpoints while they take over half of it, and then pages, with theirs."""
        checkpoints = self._checkpoints
        while self.host_bytes > self.host_budget:
            if len(checkpoints.kept) * self._checkpoint_bytes > self.host_budget // 2:
                checkpoints.thin()
                continue
            page = self.pages.drop_oldest()
            for checkpoint in [each for each in checkpoints.kept if each.page is page]:
                checkpoints.drop(checkpoint)
            lost = [slot for slot, resident in self._free_slots.items() if resident.page is page]
            self._free_slots |= dict.fromkeys(lost, _Prefix(self.pages.root, 0))
