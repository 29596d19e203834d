"""Copies of the recurrent and drafter state at chosen positions, in host memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from localspec.backends.device import Device
from localspec.cache.pages import Page
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Buffer

_LANDMARK_WORTH = 16


@dataclass(eq=False)
class Checkpoint:
    position: int  # the tokens that the state has seen
    page: Page  # that holds the last of them
    previous: "Checkpoint | None"  # the nearest on the way to it
    parts: list[NDArray[Any]]
    opens_conversations: bool  # it follows a system text
    last_used: int


class Checkpoints:
    def __init__(self, device: Device, layout: CacheLayout) -> None:
        self._device, self._layout = device, layout
        self.kept: list[Checkpoint] = []
        self.latest: Checkpoint | None = None  # of the current sequence
        self._clock = 0

    @property
    def host_bytes(self) -> int:
        return len(self.kept) * self._layout.checkpoint_bytes

    def save(self, position: int, page: Page, *, opens_conversations: bool) -> None:
        parts = [self._device.read(*place) for place in self._places(position)]
        self._clock += 1
        self.latest = Checkpoint(position, page, self.latest, parts, opens_conversations, self._clock)
        self.kept.append(self.latest)

    def restore(self, checkpoint: Checkpoint) -> None:
        for (buffer, start, _), part in zip(self._places(checkpoint.position), checkpoint.parts, strict=True):
            self._device.write(buffer, part, start)

    def continue_from(self, checkpoint: Checkpoint | None) -> None:
        self.latest = earlier = checkpoint
        while earlier:
            if earlier is checkpoint or earlier.opens_conversations:
                earlier.last_used = self._clock
            earlier = earlier.previous

    def thin(self) -> None:
        """Drops the one that saves the least work for its age, so the gaps between old ones widen first."""
        inner = {checkpoint.previous for checkpoint in self.kept}

        def worth(checkpoint: Checkpoint) -> float:
            tokens_saved = checkpoint.position - (checkpoint.previous.position if checkpoint.previous else 0)
            is_landmark = checkpoint.opens_conversations or checkpoint not in inner
            return tokens_saved * (_LANDMARK_WORTH if is_landmark else 1) / (1 + self._clock - checkpoint.last_used)

        self.drop(min(self.kept, key=worth))

    def drop(self, checkpoint: Checkpoint) -> None:
        self.kept.remove(checkpoint)
        for later in self.kept:
            if later.previous is checkpoint:
                later.previous = checkpoint.previous
        if self.latest is checkpoint:
            self.latest = checkpoint.previous

    def _places(self, position: int) -> Iterator[tuple[Buffer, int, int]]:
        """The runs of rows that make up the state, as (buffer, first row, rows)."""
        for state in self._layout.states:
            yield state, 0, state.shape[0]
        for ring, rows in self._layout.tails:
            first = (position - rows) % ring.rows
            before_wrap = min(rows, ring.rows - first)
            yield ring.buffer, first, before_wrap
            if before_wrap < rows:
                yield ring.buffer, 0, rows - before_wrap
