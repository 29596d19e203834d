"""Checkpoints: host copies of a state slot at chosen positions, from which a recurrent model can resume."""

from dataclasses import dataclass

from localspec.cache.copies import HostCopy
from localspec.cache.pages import Page

_LANDMARK_WORTH = 16


@dataclass(eq=False)
class Checkpoint:
    position: int  # the tokens that the state has seen
    page: Page  # that holds the last of them
    previous: "Checkpoint | None"  # the nearest earlier one of the same sequence
    host: HostCopy
    after_system_prompt: bool  # so other conversations start from it too
    last_used: int


class Checkpoints:
    def __init__(self) -> None:
        self.kept: list[Checkpoint] = []
        self.latest: dict[int, Checkpoint | None] = {}  # of the sequence in each slot
        self._clock = 0

    def add(self, slot: int, position: int, page: Page, *, after_system_prompt: bool) -> Checkpoint:
        self._clock += 1
        added = Checkpoint(position, page, self.latest.get(slot), HostCopy(), after_system_prompt, self._clock)
        self.kept.append(added)
        self.latest[slot] = added
        return added

    def resume(self, slot: int, checkpoint: Checkpoint | None) -> None:
        self.latest[slot] = earlier = checkpoint
        while earlier:
            if earlier is checkpoint or earlier.after_system_prompt:
                earlier.last_used = self._clock
            earlier = earlier.previous

    def thin(self) -> None:
        """Drops the one that saves the least prefill for its age, so the gaps between old ones widen first."""
        inner = {checkpoint.previous for checkpoint in self.kept}

        def worth(checkpoint: Checkpoint) -> float:
            tokens_saved = checkpoint.position - (checkpoint.previous.position if checkpoint.previous else 0)
            is_landmark = checkpoint.after_system_prompt or checkpoint not in inner
            return tokens_saved * (_LANDMARK_WORTH if is_landmark else 1) / (1 + self._clock - checkpoint.last_used)

        self.drop(min(self.kept, key=worth))

    def drop(self, checkpoint: Checkpoint) -> None:
        self.kept.remove(checkpoint)
        checkpoint.host.dropped = True
        for later in self.kept:
            if later.previous is checkpoint:
                later.previous = checkpoint.previous
        self.latest |= {slot: checkpoint.previous for slot, each in self.latest.items() if each is checkpoint}
