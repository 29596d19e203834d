"""The order of the measurements. A machine's speed drifts, so whatever is compared is timed side by side."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Protocol

from localspec.bench.figures import Decoded, Row, summarize
from localspec.bench.plan import Plan
from localspec.bench.results import Deep, Speeds
from localspec.engine.requests import Sampling

PromptIds = Mapping[str, Sequence[Sequence[int]]]  # by category
Announce = Callable[[str], None]


class Runner(Protocol):
    name: str

    def prefill_per_second(self, tokens: int) -> float: ...
    def decode_per_second(self) -> float: ...
    def pass_seconds(self) -> dict[int, float]: ...
    def at_depth(self, depth: int, prefill_tokens: int) -> Deep: ...
    def reply(self, setting: str, prompt: Sequence[int], sampling: Sampling, tokens: int) -> Decoded: ...


def time_speeds(runners: Sequence[Runner], plan: Plan, pass_bytes: int, announce: Announce) -> dict[Runner, Speeds]:
    prefill, decode, passes = [], [], []
    for repetition in range(plan.repetitions):
        announce(f"Prefill, decode and passes: {repetition + 1} of {plan.repetitions}")
        order = runners[::-1] if repetition % 2 else runners
        prefill.append({runner: runner.prefill_per_second(plan.prefill_tokens) for runner in order})
        decode.append({runner: runner.decode_per_second() for runner in order})
        passes.append({runner: runner.pass_seconds() for runner in order})
    deep = {}
    if plan.depth:
        announce(f"Prefill and decode after {plan.depth:,} tokens")
        deep = {runner: runner.at_depth(plan.depth, plan.prefill_tokens) for runner in runners}
    speeds = {}
    for runner in runners:
        per_second = median(turn[runner] for turn in decode)
        speeds[runner] = Speeds(
            prefill_per_second=median(turn[runner] for turn in prefill),
            decode_per_second=per_second,
            decode_gb_per_second=per_second * pass_bytes / 1e9,
            pass_ms={rows: 1000 * median(turn[runner][rows] for turn in passes) for rows in passes[0][runner]},
            deep=deep.get(runner),
        )
    return speeds


def time_replies(
    entrants: Sequence[tuple[Runner, str]], prompts: PromptIds, sampling: Sampling, tokens: int, announce: Announce
) -> list[Row]:
    """Every runner and setting answers a prompt before any sees the next, in an order that reverses each time."""
    cases = [(category, prompt) for category, group in prompts.items() for prompt in group]
    replies = defaultdict(list)
    for number, (category, prompt) in enumerate(cases):
        announce(f"  prompt {number + 1} of {len(cases)} ({category})")
        for runner, setting in entrants[::-1] if number % 2 else entrants:
            replies[runner, setting].append((category, runner.reply(setting, prompt, sampling, tokens)))
    temperature = sampling.temperature or 0.0
    return [summarize(runner.name, setting, temperature, replies[runner, setting]) for runner, setting in entrants]
