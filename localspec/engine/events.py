"""The events that the engine sends to a front end. Cheap to import, and safe to send from the worker process."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal

from localspec.errors import ContextOverflowError
from localspec.text.parts import Candidate as Candidate
from localspec.text.parts import Part as Part
from localspec.text.parts import Token as Token

LOOKUP = "lookup"  # the one drafter without weights
LONGEST_DRAFT = 15  # the kernels' MAX_DRAFTS, for front ends
SAVE_SECONDS = 8.0  # the longest that closing an engine spends on the prefix cache


@dataclass(frozen=True)
class Progress:
    """Slow work under way. Amounts are bytes, except in prefill, where they are tokens."""

    stage: Literal["download", "convert", "hash", "load", "prefill"]
    subject: str
    done: int
    total: int
    seconds: float = field(default=0.0, compare=False)  # of prefill, since the request started


@dataclass(frozen=True)
class ModelSummary:
    """What was loaded, as far as a server's /props shows it."""

    name: str
    path: Path
    device: str  # such as "cpu (avx2, 8 threads)"
    threads: int
    context: int
    drafters: tuple[str, ...]  # "lookup", "mtp", and the name of each other drafter
    _: KW_ONLY
    parallel: int = 1  # slots
    warnings: tuple[str, ...] = ()  # that the user must see, such as a GPU that is present but unusable
    chat_template: str = ""
    memory_bytes: int = 0  # that the models, their cache and their scratch take on their devices
    sampling: Mapping[str, float] = field(default_factory=dict)  # of a request that sets nothing
    sampling_without_thinking: Mapping[str, float] = field(default_factory=dict)  # where that differs
    draft_len: int | None = None  # likewise; None is the policy's
    vision: bool = False  # it sees images


@dataclass(frozen=True)
class ModelInfo(ModelSummary):
    file_bytes: int  # of the target and its drafters
    pass_bytes: int  # of the weights, as the file stores them, that one pass of the target reads
    cache_bytes_per_token: int  # of the target and its drafters
    # The first file of each kind of drafter: model, mtp or dflash. An embedded head's is the target's own.
    drafter_files: tuple[tuple[str, Path], ...] = ()
    template_caps: Mapping[str, bool] = field(default_factory=dict)  # llama-server's chat_template_caps
    drafter_sources: Mapping[str, str] = field(default_factory=dict)  # how --draft names each that has weights
    cache_disk_bytes: int | None = (
        None  # the most that the prefix cache could take of the disk, at loading; None is off
    )


@dataclass(frozen=True)
class Started:
    """The first event of every reply that is not refused."""

    prompt_n: int  # the whole prompt
    cache_n: int
    seconds: float  # to find and restore what was cached
    slot: int = 0  # which it keeps until it ends


@dataclass(frozen=True)
class Swapped:
    """The KV cache was full, so the reply is paused and its pages go to host memory; or it has resumed."""

    out: bool


@dataclass(frozen=True)
class Round:
    """One pass of the target: the first `accepted` ids came from the drafter, and any other from the target."""

    text: str  # new text that is safe to show: whole characters that cannot begin a stop string
    ids: tuple[int, ...]
    drafter: str | None  # None when nothing was drafted
    drafted: int
    accepted: int
    seconds: float
    parts: tuple[Part, ...] = ()  # the text as thinking, content and tool calls, which may lag behind it
    tokens: tuple[Token, ...] = ()  # one for each id, if the request gave top_logprobs
    plain_seconds: float | None = None  # what it would take without its own drafts, in the same company
    extended: int = 0  # the last so many drafts are lookup's, which extended the drafter's own
    replayed: bool = False  # lookup copied the draft from an earlier reply that the prompt does not hold
    # Its equal share of the experts that the pass found in the card's cache, and of those that it had to fetch.
    expert_hits: int = 0
    expert_misses: int = 0

    @property
    def proposers(self) -> list[str]:
        """The drafter of each draft."""
        return [self.drafter or ""] * (self.drafted - self.extended) + [LOOKUP] * self.extended

    def origin(self, index: int) -> str | None:
        """The drafter that token `index` came from, or None for the target."""
        return self.proposers[index] if index < self.accepted else None


# That a server sends.
ROUND_FIGURES = (
    *("drafter", "drafted", "accepted", "seconds", "plain_seconds", "extended", "replayed"),
    *("expert_hits", "expert_misses"),
)


@dataclass(frozen=True)
class Timings:
    """llama-server's timings, plus the number of rounds."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int
    rounds: int


@dataclass(frozen=True)
class Finished:
    """The last event of every reply. Its text is the text of all the rounds."""

    text: str
    prompt_ids: tuple[int, ...]
    ids: tuple[int, ...]  # with the end-of-sequence token
    logprobs: tuple[float, ...]  # of each id, before any sampler
    finish_reason: Literal["stop", "length", "cancelled"]
    timings: Timings
    parts: tuple[Part, ...] = ()
    thinking_n: int = 0  # of the ids
    stop_string: str | None = None  # the one that ended the reply
    violation: str | None = None  # how the answer or its last call broke its schema. The reason is then "length"
    filled_context: bool = False
    prompt: str = ""  # its ids spelled out, if the request asked
    sampling: Mapping[str, float] = field(default_factory=dict, compare=False)  # the settings that were used


Event = Progress | Started | Swapped | Round | Finished


@dataclass(frozen=True)
class TokenizedText:
    """The answer to a query. Control tokens are spelled out."""

    ids: tuple[int, ...]
    text: str = ""  # for Detokenize and Render
    pieces: tuple[bytes, ...] = ()  # for Tokenize


class PromptTooLongError(ContextOverflowError):
    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(tokens, context)  # what pickle makes it from again
        self.tokens, self.context = tokens, context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.tokens:,} tokens, which leaves no room in a context of {self.context:,}. "
            "Shorten it, or raise -c."
        )
