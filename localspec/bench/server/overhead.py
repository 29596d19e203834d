"""The server's speed against that of `localspec run`."""

import json
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

from localspec.bench.command import COMMAND
from localspec.bench.server.process import chunks_of, running_server
from localspec.errors import LocalspecError

_PROMPT = "Tell me a long story about a lighthouse keeper."
_TOKENS = 256


@dataclass(frozen=True)
class Overhead:
    run_per_second: float
    server_per_second: float
    cost: float  # the median over the pairs of 1 - server / run
    cost_range: tuple[float, float]
    pairs: int
    server_load: float  # cores that the server's process uses while streaming, and so may take from the model

    def describe(self) -> str:
        low, high = self.cost_range
        return (
            f"Streaming: {self.server_per_second:.1f} tok/s, against {self.run_per_second:.1f} for run. "
            f"Cost {self.cost:.1%} (the median of {self.pairs} pairs, from {low:.1%} to {high:.1%}).\n"
            f"  The server's own process uses {self.server_load:.1%} of one core meanwhile."
        )


def measure_overhead(arguments: Sequence[str], pairs: int) -> Overhead:
    """Each figure comes from a new process, and they take turns to go first."""
    runs, measured = [], []
    for pair in range(pairs):
        if pair % 2:
            runs.append(_run_speed(arguments))
        measured.append(_server_speed(arguments))
        if not pair % 2:
            runs.append(_run_speed(arguments))
    serves, loads = zip(*measured, strict=True)
    costs = [1 - served / ran for ran, served in zip(runs, serves, strict=True)]
    return Overhead(median(runs), median(serves), median(costs), (min(costs), max(costs)), pairs, mean(loads))


def _run_speed(arguments: Sequence[str]) -> float:
    command = [*COMMAND, "run", "--json", "--temp=0", "--ignore-eos", f"--n-predict={_TOKENS}", *arguments, _PROMPT]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise LocalspecError(result.stderr.strip().removeprefix("localspec: "))
    return float(json.loads(result.stdout)["timings"]["predicted_per_second"])


def _server_speed(arguments: Sequence[str]) -> tuple[float, float]:
    """By the client's clock, from sending to the last byte, less the prompt's time; and the server's load."""
    messages = [{"role": "user", "content": _PROMPT}]
    body = {"messages": messages, "temperature": 0, "ignore_eos": True, "max_tokens": _TOKENS, "stream": True}
    with running_server(arguments) as server:
        server.ask("/apply-template", body)  # starts the template's sandbox, which `run` does not count either
        used = server.metric("process_cpu_seconds_total")
        start = time.perf_counter()
        stream = server.ask("/v1/chat/completions", body)
        seconds = time.perf_counter() - start
        load = (server.metric("process_cpu_seconds_total") - used) / seconds
    timings = chunks_of(stream)[-1]["timings"]
    return timings["predicted_n"] / (seconds - timings["prompt_ms"] / 1000), load
