"""Finds where a prompt can resume, and keeps other conversations within a budget of host memory."""

from dataclasses import dataclass

from localspec.backends.device import Device
from localspec.cache.checkpoints import Checkpoints
from localspec.cache.pages import PageTree
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import PAGE_TOKENS


@dataclass(frozen=True)
class Resumed:
    position: int
    matched: int  # how far the prompt is like an earlier one; a model with a state may have to resume sooner


class PrefixCache:
    """Without a state any cached position will do. With one, only a checkpoint or the current position."""

    def __init__(self, device: Device, layout: CacheLayout, budget: int) -> None:
        self._layout, self._budget = layout, budget
        self.has_state = layout.checkpoint_bytes > 0
        self.pages = PageTree(device, layout, self._trim)
        self._checkpoints = Checkpoints(device, layout)

    @property
    def host_bytes(self) -> int:
        return self.pages.host_bytes + self._checkpoints.host_bytes

    def resume(self, tokens: list[int], current: int) -> Resumed:
        """Makes the best cached start of the tokens the current sequence, which now ends at `current`."""
        checkpoints, ends = self._checkpoints, dict(self.pages.matches(tokens))
        page = max(ends, key=lambda each: (ends[each], each.last_used), default=self.pages.root)
        position = matched = ends.get(page, 0)
        if self.has_state:
            usable = [each for each in checkpoints.kept if each.position <= ends.get(each.page, 0)]
            best = max(usable, key=lambda each: (each.position, each.page.last_used), default=None)
            page, position = (best.page, best.position) if best else (self.pages.root, 0)
            current_page = self.pages.path[(current - 1) // PAGE_TOKENS] if current else self.pages.root
            if position <= current <= ends.get(current_page, 0):
                page, position = current_page, current
            elif best:
                checkpoints.restore(best)
            checkpoints.continue_from(best)
        last = self.pages.cut(page, position)
        for checkpoint in checkpoints.kept:  # those that the copy shares go with it, as it will outlive the original
            if checkpoint.page is page and checkpoint.position <= position:
                checkpoint.page = last
        self.pages.switch(last)
        self._trim()
        return Resumed(position, matched)

    def checkpoint(self, position: int, *, opens_conversations: bool = False) -> None:
        """The current sequence must be recorded, and every state settled, up to this position."""
        latest = self._checkpoints.latest
        if 0 < self._layout.checkpoint_bytes <= self._budget and position > (latest.position if latest else 0):
            page = self.pages.path[(position - 1) // PAGE_TOKENS]
            self._checkpoints.save(position, page, opens_conversations=opens_conversations)
            self._trim()

    def _trim(self) -> None:
        """Checkpoints are thinned while they take more than half the budget, and then pages go, with theirs."""
        checkpoints = self._checkpoints
        while self.host_bytes > self._budget:
            if checkpoints.host_bytes <= self._budget // 2 and (page := self.pages.drop_oldest()):
                for checkpoint in [each for each in checkpoints.kept if each.page is page]:
                    checkpoints.drop(checkpoint)
            elif checkpoints.host_bytes > self._budget // 2:
                checkpoints.thin()
            else:
                return  # the rest is on its way back to the device
