"""The order of the measurements. A machine's speed drifts, so whatever is compared is timed side by side."""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Protocol

from localspec.bench.figures import Decoded, Row, Timed, summarize
from localspec.bench.plan import Plan
from localspec.bench.results import Deep, Speeds
from localspec.engine.events import Progress
from localspec.engine.requests import Sampling

PromptIds = Mapping[str, Sequence[Sequence[int]]]  # by category
Announce = Callable[[str], None]
Step = Callable[[int, int], None]  # the replies that are done, and those in all


class Display(Protocol):
    def __call__(self, progress: Progress) -> None: ...
    def note(self, text: str) -> None: ...
    def step(self, activity: str, done: int, total: int) -> None: ...


class Runner(Protocol):
    name: str

    def prefill_per_second(self, tokens: int) -> float: ...
    def decode_per_second(self) -> float: ...
    def pass_seconds(self) -> dict[int, float]: ...
    def at_depth(self, depth: int, prefill_tokens: int) -> Deep: ...
    def reply(self, setting: str, prompt: Sequence[int], sampling: Sampling, tokens: int) -> Decoded: ...


Entrant = tuple[Runner, str]  # with the name of its setting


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


def take_turns(
    entrants: Sequence[Entrant],
    prompts: PromptIds,
    samplings: Sequence[Sampling],
    tokens: int,
    step: Step,
    repetitions: int = 1,
) -> dict[Entrant, list[Timed]]:
    """In a turn every entrant answers one prompt, in a shuffled order. The lists are in the order of the turns.

    A prompt's repetitions lie far apart, so that their spread includes the machine's slow drift.
    """
    cases = list(enumerate((category, prompt) for category, group in prompts.items() for prompt in group))
    turns = list(itertools.product(range(repetitions), cases, samplings))
    replies: dict[Entrant, list[Timed]] = {entrant: [] for entrant in entrants}
    generator = random.Random(0)
    for turn, (_, (number, (category, prompt)), sampling) in enumerate(turns):
        for place, (runner, setting) in enumerate(generator.sample(entrants, len(entrants))):
            step(turn * len(entrants) + place, len(turns) * len(entrants))
            reply = runner.reply(setting, prompt, sampling, tokens)
            replies[runner, setting].append(Timed(category, number, sampling.temperature or 0.0, reply))
    return replies


def rows_of(replies: Mapping[Entrant, Sequence[Timed]], temperature: float) -> list[Row]:
    return [summarize(runner.name, setting, temperature, own) for (runner, setting), own in replies.items()]
