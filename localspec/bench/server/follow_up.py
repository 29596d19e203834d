"""What a short turn on a long, cached history spends outside the model."""

import json
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from localspec.bench.prompts import filler
from localspec.bench.server.process import chunks_of, running_server
from localspec.errors import LocalspecError

_FOLLOW_UPS = 9
_SPARE_TOKENS = 2000
_TOOL = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}


@dataclass(frozen=True)
class FollowUp:
    history_tokens: int
    messages: int
    least_cached_tokens: int
    outside_ms: float  # the median
    most_outside_ms: float

    def describe(self) -> str:
        return (
            f"Follow-up on {self.history_tokens:,} tokens in {self.messages} messages (at least "
            f"{self.least_cached_tokens:,} cached): {self.outside_ms:.0f} ms outside the model "
            f"(the median of {_FOLLOW_UPS}; at most {self.most_outside_ms:.0f})."
        )


def measure_follow_up(arguments: Sequence[str], tokens: int) -> FollowUp:
    generator = random.Random(0)
    messages: list[dict[str, Any]] = []
    body = {"messages": messages, "tools": [{"function": _TOOL}], "stream": True, "max_tokens": 1}
    body["return_progress"] = True
    with running_server(arguments) as server:
        context = server.properties()["default_generation_settings"]["n_ctx"]
        if context < tokens + _SPARE_TOKENS:
            raise LocalspecError(
                f"A history of {tokens:,} tokens needs -c {tokens + _SPARE_TOKENS}. Or lower --history."
            )
        size = 0
        while size < tokens:
            turns = len(messages) // 4
            for _ in range(max(1, (tokens - size) * turns // max(size, 1) // 2)):
                messages += _turn(generator, 300)
            size = len(server.prompt_ids(body))
        history = len(messages)
        server.ask("/v1/chat/completions", body)

        outside, cached = [], []
        for _ in range(_FOLLOW_UPS):
            messages += _turn(generator, 5)
            data = json.dumps(body).encode()
            start = time.perf_counter()
            stream = server.ask("/v1/chat/completions", data)
            milliseconds = 1000 * (time.perf_counter() - start)
            chunks = chunks_of(stream)
            timings = chunks[-1]["timings"]
            # prompt_ms includes the search of the cache, which is not the model's work.
            search = next(chunk["prompt_progress"]["time_ms"] for chunk in chunks if "prompt_progress" in chunk)
            outside.append(milliseconds - (timings["prompt_ms"] - search) - timings["predicted_ms"])
            cached.append(timings["cache_n"])
    return FollowUp(size, history, min(cached), statistics.median(outside), max(outside))


def _turn(generator: random.Random, words: int) -> list[dict[str, Any]]:
    """From the last answer to a tool's result, which is what an agent's request ends with."""
    text = partial(filler, generator)
    call = {"id": "call", "function": {"name": "read", "arguments": json.dumps({"path": text(2)})}}
    return [
        {"role": "assistant", "content": text(words // 5)},
        {"role": "user", "content": text(5)},
        {"role": "assistant", "reasoning_content": text(words // 5), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call", "content": text(words)},
    ]
