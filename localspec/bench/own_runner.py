"""Timings of localspec's engine."""

import itertools
import statistics
from collections.abc import Sequence
from functools import cached_property

from localspec.bench.figures import Decoded
from localspec.bench.plan import DECODE_TOKENS, PASS_ROWS, PLAIN
from localspec.engine.engine import Engine
from localspec.engine.events import Finished
from localspec.engine.requests import Chat, Request, Sampling

ALL_DRAFTERS = "all drafters"


class OwnRunner:
    name = "localspec"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.most_tokens = 0  # that the cache has held
        loaded = engine.info.drafters
        self.settings: dict[str, tuple[str, ...]] = {PLAIN: ()}
        if loaded:
            self.settings[ALL_DRAFTERS] = loaded
        if len(loaded) > 1:
            self.settings |= {f"{name} alone": (name,) for name in loaded if name != "lookup"}

    def prompt_ids(self, text: str) -> tuple[int, ...]:
        """The ids of a user's message in the chat template. Both runners get these, and so the very same prompt."""
        return self._finish(Chat([{"role": "user", "content": text}]), Sampling(temperature=0), 1).prompt_ids

    def prefill_per_second(self, tokens: int) -> float:
        # The prompt's last token belongs to the first round.
        prompt = list(itertools.islice(itertools.cycle(self._filler), tokens + 1))
        return self._finish(prompt, Sampling(temperature=0), 1).timings.prompt_per_second

    def decode_per_second(self) -> float:
        reply = self._finish(self._filler[:1], Sampling(temperature=0), DECODE_TOKENS, ignore_eos=True)
        return reply.timings.predicted_per_second

    def pass_seconds(self) -> dict[int, float]:
        return {rows: statistics.mean(self._engine.time_pass(rows) for _ in range(3)) for rows in PASS_ROWS}

    def reply(self, setting: str, prompt: Sequence[int], sampling: Sampling, tokens: int) -> Decoded:
        timings = self._finish(prompt, sampling, tokens, self.settings[setting]).timings
        seconds = timings.predicted_ms / 1000
        return Decoded(timings.predicted_n, seconds, timings.rounds, timings.draft_n, timings.draft_n_accepted)

    @cached_property
    def _filler(self) -> tuple[int, ...]:
        return self.prompt_ids("The cost of a pass hardly depends on which tokens it reads.")

    def _finish(
        self,
        prompt: Chat | Sequence[int],
        sampling: Sampling,
        tokens: int,
        drafters: Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Finished:
        # Without cache_prompt=False, lookup would copy the reply that an earlier setting gave to the same prompt.
        request = Request(prompt, sampling, tokens, ignore_eos=ignore_eos, drafters=drafters, cache_prompt=False)
        *_, last = self._engine.generate(request)
        assert isinstance(last, Finished)
        self.most_tokens = max(self.most_tokens, len(last.prompt_ids) + len(last.ids))
        return last
