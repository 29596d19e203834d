"""How far a sequence has got, in the target and in each drafter. Plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from localspec.cache.disk.restore import Restore
from localspec.cache.disk.write_back import Visit
from localspec.cache.images import PromptImage, cache_keys
from localspec.cache.pages import Page
from localspec.program.batch import Span


@dataclass
class Cursor:
    """One model's progress through one sequence."""

    num_computed: int = 0  # positions whose keys and values are cached
    num_committed: int = 0  # positions that the recurrent state has taken in. It cannot be rolled back

    def advance(self, end: int, real: int) -> Span:
        """The span of a pass up to position `end`. Only the positions below `real` are sure not to be rolled back."""
        start, replayed = self.num_computed, self.num_computed - self.num_committed
        self.num_computed, self.num_committed = end, min(real, end)
        return Span(start, end - start, replayed, end - self.num_committed)

    def roll_back(self, end: int) -> None:
        """Later passes overwrite what was cached from there on."""
        self.num_computed = min(self.num_computed, end)


@dataclass(eq=False)
class CachedSequence:
    """The part of a sequence that the KV cache and the drafters see.

    Between rounds the target has computed every token but the last, which is the next round's anchor.
    """

    tokens: list[int]  # the prompt, then the reply so far
    cache_prompt: bool = True  # False takes nothing from earlier requests
    cursor: Cursor = field(default_factory=Cursor)  # the target's
    draft_cursors: dict[str, Cursor] = field(default_factory=dict)  # by drafter
    slot: int = 0  # of its recurrent state and sampler
    pages: list[Page] = field(default_factory=list)
    block_table: list[int] = field(default_factory=list)  # the block of each of the pages
    swapped: bool = False  # it keeps its slot and its pages, but not their blocks
    visit: Visit | None = None  # if it uses the disk
    restore: Restore | None = None  # what the disk adds to its cached prefix. Until that is loaded it has no state
    images: Sequence[PromptImage] = ()  # of the prompt, in order

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)
        self.keys = cache_keys(self.tokens, self.images) if self.images else self.tokens  # what is cached by

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if self.images:
            self.keys += tokens

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens
