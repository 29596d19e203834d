"""One request, from its arrival to its last token. Plain data: it knows no device."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from localspec.cache.images import PromptImage, images_within
from localspec.cache.sequence import CachedSequence
from localspec.engine.constraints import Constraints
from localspec.engine.output import Output
from localspec.engine.requests import DraftLength
from localspec.engine.sampling import SamplingParams


@dataclass(eq=False, kw_only=True)
class Sequence(CachedSequence):
    max_tokens: int
    sampling: SamplingParams
    constraints: Constraints
    output: Output
    drafters: Collection[str] | None = None  # that it may use; None is all
    draft_len: DraftLength | None = None
    request_id: int = 0
    aborted: bool = False  # the only field that another thread sets
    admitted: bool = False  # it has a slot
    admitted_at: float | None = None  # the first time, if a failed restore has sent it back
    matched: int = 0  # how far its prompt is that of an earlier one
    checkpoints_ahead: list[int] = field(default_factory=list)  # positions in the prompt, in order
    last_checkpoint: int = 0
    encoding: Iterator[bool] | None = None  # of its next image, if the vision tower has begun that

    @property
    def num_to_prefill(self) -> int:
        return len(self.tokens) - 1 - self.cursor.num_computed

    @property
    def remaining(self) -> int:
        """The most tokens that the reply may still take."""
        return self.max_tokens - self.num_generated

    def next_to_encode(self, end: int) -> PromptImage | None:
        """The first image that a prefill up to that position still needs."""
        needed = images_within(self.images, self.cursor.num_computed, end)
        return next((image for image in needed if image.embeddings is None), None)

    def commit(self, tokens: list[int], drafts_scored: int = 0) -> None:
        """Makes a round's tokens real, and rolls the target and every drafter back to what they got right.

        A draft model's step caches the token before its draft, and the steps after an early stop did nothing.
        """
        drafted_to = len(self.tokens) - 1 + drafts_scored
        self.extend(tokens)
        self.cursor.roll_back(len(self.tokens) - 1)
        for cursor in self.draft_cursors.values():
            cursor.roll_back(min(drafted_to, self.cursor.num_computed))
