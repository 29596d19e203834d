"""What a benchmark measures, and how much of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from localspec.bench.prompts import Prompts
from localspec.engine.requests import Sampling

TEMPERATURES = (0.0, 0.7)
PASS_ROWS = (1, 2, 4, 8, 16)
DECODE_TOKENS = 32
DEEP_RUNS = 3
DRAFT_LENGTHS = (2, 4, 8)
PLAIN = "plain"  # the name of each runner's setting without a drafter
ALL_DRAFTERS = "all drafters"


@dataclass(frozen=True)
class Setting:
    """One of localspec's ways to decode."""

    setting: str
    drafters: tuple[str, ...]
    draft_len: int | None  # None is the policy's

    @property
    def words(self) -> str:
        if not self.drafters:
            return "plain decoding"
        return " + ".join(self.drafters) + (f" at length {self.draft_len}" if self.draft_len else " under the policy")


@dataclass(frozen=True)
class Plan:
    prompts: Prompts
    reply_tokens: int
    seed: int | None
    quick: bool
    prefill_tokens: int
    repetitions: int  # of the prefill, decode and pass timings
    reply_repetitions: int  # of each reply in the ranking
    depth: int | None  # tokens in the cache: for the ranking, and for a second timing of prefill and decode
    draft_lengths: Sequence[int]

    @property
    def screening_tokens(self) -> int:
        return min(self.reply_tokens, 64)

    def sampling(self, temperature: float) -> Sampling:
        """Every setting is spelled out, so that no catalogue's or runner's default can differ between the sides."""
        return Sampling(
            temperature=temperature,
            top_k=20,
            top_p=0.95,
            min_p=0.0,
            repeat_penalty=1.0,
            presence_penalty=0.0,
            frequency_penalty=0.0,
            seed=self.seed,
        )

    def settings(self, loaded: tuple[str, ...]) -> list[Setting]:
        """Plain decoding, the default, and then the others in the order in which they are preferred in a tie."""
        settings = [Setting(PLAIN, (), None), *[Setting(ALL_DRAFTERS, loaded, None)] * bool(loaded)]
        settings += [Setting(f"{name} alone", (name,), None) for name in loaded if len(loaded) > 1]
        return settings + [Setting(f"{name}, length {n}", (name,), n) for name in loaded for n in self.draft_lengths]


def make_plan(
    prompts: Prompts,
    reply_tokens: int | None,
    seed: int | None,
    quick: bool,
    depth: int | None = None,
    draft_lengths: Sequence[int] = DRAFT_LENGTHS,
    reply_repetitions: int | None = None,
) -> Plan:
    """Few prompts are repeated more often, so that the confidence intervals have enough degrees of freedom."""
    tokens, prefill, repetitions, freedom = (48, 128, 1, 6) if quick else (128, 256, 3, 16)
    cases = len(TEMPERATURES) * max(sum(map(len, prompts.values())), 1)
    replies = reply_repetitions or 1 + math.ceil(freedom / cases)
    return Plan(prompts, reply_tokens or tokens, seed, quick, prefill, repetitions, replies, depth, draft_lengths)
