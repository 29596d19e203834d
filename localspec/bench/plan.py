"""What a benchmark measures, and how much of it."""

from dataclasses import dataclass

from localspec.bench.prompts import Prompts
from localspec.engine.requests import Sampling

TEMPERATURES = (0.0, 0.7)
PASS_ROWS = (1, 2, 4, 8, 16)
DECODE_TOKENS = 32
DEEP_RUNS = 3
PLAIN = "plain"  # the name of each runner's setting without a drafter


@dataclass(frozen=True)
class Plan:
    prompts: Prompts
    reply_tokens: int
    seed: int | None
    quick: bool
    prefill_tokens: int
    repetitions: int  # of the prefill, decode and pass timings
    depth: int | None = None  # tokens in the cache, for a second timing of prefill and decode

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


def make_plan(
    prompts: Prompts, reply_tokens: int | None, seed: int | None, quick: bool, depth: int | None = None
) -> Plan:
    if quick:
        firsts = {category: texts[:1] for category, texts in prompts.items()}
        return Plan(firsts, reply_tokens or 48, seed, quick, prefill_tokens=128, repetitions=1, depth=depth)
    return Plan(prompts, reply_tokens or 128, seed, quick, prefill_tokens=256, repetitions=3, depth=depth)
