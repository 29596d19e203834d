"""Timings of localspec's engine."""

import itertools
import statistics
from collections.abc import Sequence
from functools import cached_property, partial

from localspec.bench.figures import Decoded
from localspec.bench.plan import DECODE_TOKENS, DEEP_RUNS, PASS_ROWS, PLAIN
from localspec.bench.results import Deep
from localspec.engine.engine import Engine
from localspec.engine.events import Finished
from localspec.engine.requests import Chat, Request, Sampling

ALL_DRAFTERS = "all drafters"

_greedy = partial(Request, sampling=Sampling(temperature=0), drafters=())
_prefill = partial(_greedy, max_tokens=1)
_decode = partial(_greedy, max_tokens=DECODE_TOKENS, ignore_eos=True)


class OwnRunner:
    name = "localspec"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.longest_sequence = 0  # in tokens
        self.bandwidths: list[float] = []  # memory bandwidth, measured after each decode timing
        loaded = engine.info.drafters
        self.settings: dict[str, tuple[str, ...]] = {PLAIN: ()}
        if loaded:
            self.settings[ALL_DRAFTERS] = loaded
        if len(loaded) > 1:
            self.settings |= {f"{name} alone": (name,) for name in loaded if name != "lookup"}

    def prompt_ids(self, text: str) -> tuple[int, ...]:
        """The ids of a user's message in the chat template. Both runners get these, and so the very same prompt."""
        return self._finish(_prefill(Chat([{"role": "user", "content": text}]))).prompt_ids

    def prefill_per_second(self, tokens: int) -> float:
        # The prompt's last token belongs to the first round.
        return self._finish(_prefill(self._filling(tokens + 1))).timings.prompt_per_second

    def decode_per_second(self) -> float:
        reply = self._finish(_decode(self._filler[:1]))
        if bandwidth := self._engine.device.read_bandwidth():
            self.bandwidths.append(bandwidth)
        return reply.timings.predicted_per_second

    def at_depth(self, depth: int, prefill_tokens: int) -> Deep:
        context = self._filling(depth + 1)
        self._finish(_prefill(context))
        prefill, decode = [], []
        for run in range(DEEP_RUNS):  # each suffix differs, so that it misses the prompt cache
            prompt = context + self._filling(run + prefill_tokens)[run:]
            prefill.append(self._finish(_prefill(prompt), cached=True).timings.prompt_per_second)
            decode.append(self._finish(_decode(context), cached=True).timings.predicted_per_second)
        return Deep(depth, statistics.median(prefill), statistics.median(decode))

    def pass_seconds(self) -> dict[int, float]:
        return {rows: statistics.mean(self._engine.time_pass(rows) for _ in range(3)) for rows in PASS_ROWS}

    def reply(self, setting: str, prompt: Sequence[int], sampling: Sampling, tokens: int) -> Decoded:
        timings = self._finish(Request(prompt, sampling, tokens, drafters=self.settings[setting])).timings
        seconds = timings.predicted_ms / 1000
        return Decoded(timings.predicted_n, seconds, timings.rounds, timings.draft_n, timings.draft_n_accepted)

    @cached_property
    def _filler(self) -> tuple[int, ...]:
        return self.prompt_ids("The cost of a pass hardly depends on which tokens it reads.")

    def _filling(self, count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self._filler), count))

    def _finish(self, request: Request, *, cached: bool = False) -> Finished:
        if not cached:  # or lookup would copy the reply that an earlier setting gave to the same prompt
            self._engine.reset_cache()
        *_, last = self._engine.generate(request)
        assert isinstance(last, Finished)
        self.longest_sequence = max(self.longest_sequence, len(last.prompt_ids) + len(last.ids))
        return last
