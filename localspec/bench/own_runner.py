"""Timings of localspec's engine."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from localspec.bench import filler
from localspec.bench.figures import Decoded
from localspec.bench.plan import DECODE_TOKENS, DEEP_RUNS, PASS_ROWS, Setting
from localspec.bench.results import Deep
from localspec.conversations.totals import Totals
from localspec.engine.engine import Engine
from localspec.engine.events import Finished, Progress, Round
from localspec.engine.requests import Chat, Render, Request, Sampling

_LONG_PREFILL = 512  # tokens, from which its progress is shown

_greedy = partial(Request, sampling=Sampling(temperature=0), drafters=())
_prefill = partial(_greedy, max_tokens=1)
_decode = partial(_greedy, max_tokens=DECODE_TOKENS, ignore_eos=True)


class OwnRunner:
    name = "localspec"

    def __init__(self, engine: Engine, settings: Sequence[Setting], progress: Callable[[Progress], None]) -> None:
        self._engine, self._progress = engine, progress
        self.settings = {each.setting: each for each in settings}
        self._prefilled: Sequence[int] | None = None  # the prompt that the target and every drafter have in the cache
        self.longest_sequence = 0  # in tokens
        self.bandwidths: list[float] = []  # memory bandwidth, measured after each decode timing

    def prompt_ids(self, chat: Chat) -> tuple[int, ...]:
        """Both runners get these, and so the very same prompt."""
        return self._engine.answer(Render(chat)).ids

    def prefill_per_second(self, tokens: int) -> float:
        # The prompt's last token belongs to the first round.
        return self._finish(_prefill(filler.ids(self._engine, tokens + 1))).timings.prompt_per_second

    def decode_per_second(self) -> float:
        reply = self._finish(_decode(filler.ids(self._engine, 1)))
        if bandwidth := self._engine.device.read_bandwidth():
            self.bandwidths.append(bandwidth)
        return reply.timings.predicted_per_second

    def at_depth(self, depth: int, prefill_tokens: int) -> Deep:
        context = filler.ids(self._engine, depth + 1)
        self._finish(_prefill(context), shown=True)
        prefill, decode = [], []
        for run in range(DEEP_RUNS):  # each suffix differs, so that it misses the prompt cache
            prompt = context + filler.ids(self._engine, run + prefill_tokens)[run:]
            prefill.append(self._finish(_prefill(prompt), cached=True).timings.prompt_per_second)
            decode.append(self._finish(_decode(context), cached=True).timings.predicted_per_second)
        return Deep(depth, statistics.median(prefill), statistics.median(decode))

    def pass_seconds(self) -> dict[int, float]:
        self._prefilled = None
        return {rows: statistics.mean(self._engine.time_pass(rows) for _ in range(3)) for rows in PASS_ROWS}

    def reply(self, setting: str, prompt: Sequence[int], sampling: Sampling, tokens: int) -> Decoded:
        if prompt != self._prefilled:
            self.prefill(prompt)
        self._engine.forget_replies()  # or lookup would copy the reply that an earlier setting gave to the same prompt
        chosen, totals = self.settings[setting], Totals()
        request = Request(prompt, sampling, tokens, drafters=chosen.drafters, draft_len=chosen.draft_len or "auto")
        for done in [event for event in self._engine.generate(request) if isinstance(event, Round)]:
            totals.add_round(len(done.ids), done.seconds, done.proposers, done.accepted)
        return Decoded(
            totals.tokens, totals.seconds, totals.rounds, totals.drafted, totals.accepted, (*totals.by_position,)
        )

    def prefill(self, prompt: Sequence[int]) -> None:
        """A draft model reads a prompt at its first draft. Left to a timed reply, that would slow one setting only."""
        for drafters in [[name] for name in self._engine.info.drafters] or [[]]:
            request = _greedy(prompt, max_tokens=2, ignore_eos=True, drafters=drafters, draft_len=len(drafters))
            self._finish(request, cached=True, shown=True)
        self._prefilled = prompt

    def _finish(self, request: Request, *, cached: bool = False, shown: bool = False) -> Finished:
        if not cached:
            self._engine.reset_cache()
            self._prefilled = None
        for last in self._engine.generate(request):
            if shown and isinstance(last, Progress) and last.total > _LONG_PREFILL:
                self._progress(last)
        assert isinstance(last, Finished)
        self.longest_sequence = max(self.longest_sequence, len(last.prompt_ids) + len(last.ids))
        return last
