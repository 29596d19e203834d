"""How long a short request waits for its first token while another's long prompt is prefilled."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from localspec.bench.server.process import ServerProcess
from localspec.bench.server.streams import complete, stream

_ALONE_RUNS = 3
_ARRIVALS = 8
_LAST_ARRIVAL = 0.95  # of the way through the prompt. A token costs most at the end


@dataclass(frozen=True)
class Arrival:
    prefilled_tokens: int  # of the long prompt, when the short one was sent
    first_token_seconds: float


@dataclass(frozen=True)
class LongPrefill:
    long_tokens: int
    short_tokens: int
    long_seconds: float  # with the short requests' share of the time
    alone_seconds: float  # the median
    arrivals: list[Arrival]
    most_added_seconds: float | None  # None if the prefill was over before any arrived

    def describe(self) -> str:
        start = (
            f"A request of {self.short_tokens} tokens gets its first token after {self.alone_seconds:.2f} s alone.\n"
            f"  During a prefill of {self.long_tokens:,} tokens, which took {self.long_seconds:.1f} s"
        )
        if self.most_added_seconds is None:
            return f"{start}, none arrived in time. Raise --prefill."
        each = ", ".join(f"{arrival.first_token_seconds:.2f}" for arrival in self.arrivals)
        return f"{start}: {each} s.\n  The worst is {self.most_added_seconds:.2f} s more than alone."


def measure_long_prefill(server: ServerProcess, short_prompt: Sequence[int], tokens: int) -> LongPrefill:
    """Each short request is sent as a chunk of the prefill begins, which is the worst moment."""
    short = {"prompt": list(short_prompt), "max_tokens": 1}
    ids = server.filler_ids(random.Random(0), tokens)
    alone = median(complete(server.port, short).first_token_seconds for _ in range(_ALONE_RUNS))

    marks = [tokens * _LAST_ARRIVAL * number / (_ARRIVALS - 1) for number in range(_ARRIVALS)]
    probes, start, seconds = [], time.perf_counter(), 0.0
    for chunk in stream(server.port, {"prompt": ids, "max_tokens": 1, "return_progress": True}):
        if "timings" in chunk:
            seconds = chunk["timings"]["prompt_ms"] / 1000
        elif "prompt_progress" in chunk and marks and (done := chunk["prompt_progress"]["processed"]) >= marks[0]:
            marks = [mark for mark in marks if mark > done]
            probes.append((done, complete(server.port, short)))
    arrivals = [Arrival(done, probe.first_token_seconds) for done, probe in probes if probe.sent < start + seconds]
    added = max((arrival.first_token_seconds - alone for arrival in arrivals), default=None)
    return LongPrefill(len(ids), len(short_prompt), seconds, alone, arrivals, added)
