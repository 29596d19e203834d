"""Many mixed requests, with hang-ups and killed workers."""

import http.client
import json
import os
import random
import re
import signal
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from localspec.bench.server.process import ServerProcess, running_server

KILLS = 10
_CLIENTS = 4
_STUCK_SECONDS = 300
_SETTLE_SECONDS = 0.2  # for the server to close its ends of the connections
# The prompt cache grows up to its limit by design, which would hide a leak. The options may name another size.
_SMALL_CACHE = "--cache-ram=64"
_STAGES = 2 * KILLS  # a kill in each of the first half; the second half shows whether one worker leaks
_TOOL = {"name": "count", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
_LAST_FRAMES = re.compile(rb"\[DONE\]|event: (message_stop|response\.completed|response\.incomplete)")
_EXPECTED = ("answered", "hung up", "refused", "failed with its worker")


@dataclass(frozen=True)
class Soak:
    outcomes: dict[str, int]
    kills: int
    left_in_queue: int
    # Each of these is read twice. The server: after a tenth of the requests, and at the end.
    server_mib: tuple[float, float]
    server_descriptors: tuple[int, int]
    worker_mib: tuple[float, float]  # the last worker: after three fifths, and at the end

    @property
    def faults(self) -> int:
        wrong = sum(count for outcome, count in self.outcomes.items() if outcome not in _EXPECTED)
        return wrong + self.left_in_queue + max(0, self.outcomes.get(_EXPECTED[-1], 0) - self.kills)

    def describe(self) -> str:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items())
        return (
            f"Soak, with {self.kills} workers killed: {outcomes}; {self.faults} stuck or wrong.\n"
            f"  Server {self.server_mib[0]:.1f} to {self.server_mib[1]:.1f} MiB and {self.server_descriptors[0]} to "
            f"{self.server_descriptors[1]} descriptors; last worker {self.worker_mib[0]:.1f} to "
            f"{self.worker_mib[1]:.1f} MiB."
        )


def measure_soak(arguments: Sequence[str], requests: int) -> Soak:
    outcomes: Counter[str] = Counter()
    readings = []
    with running_server([_SMALL_CACHE, *arguments]) as server, ThreadPoolExecutor(_CLIENTS) as clients:
        for stage in range(_STAGES):
            numbers = range(requests * stage // _STAGES, requests * (stage + 1) // _STAGES)
            futures = [clients.submit(_one_request, server, random.Random(number)) for number in numbers]
            if stage < KILLS:
                futures[len(futures) // 2].result()
                os.kill(_worker(server), signal.SIGKILL)
            outcomes.update(future.result() for future in futures)
            worker = _worker(server)
            time.sleep(_SETTLE_SECONDS)
            readings.append((_resident_mib(server.pid), _descriptors(server.pid), _resident_mib(worker)))
        left = server.metric("localspec_requests_waiting") + server.metric("localspec_requests_running")
    early, later, last = readings[_STAGES // 10 - 1], readings[_STAGES * 3 // 5 - 1], readings[-1]
    return Soak(dict(outcomes), KILLS, int(left), (early[0], last[0]), (early[1], last[1]), (later[2], last[2]))


def _worker(server: ServerProcess) -> int:
    """The pid of the benchmark's own server's worker, once it holds the model."""
    while True:
        with closing(server.connect(_STUCK_SECONDS)) as connection:
            connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 1}))
            if connection.getresponse().status == http.client.OK and (pid := server.properties()["worker_pid"]):
                return int(pid)


def _resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def _one_request(server: ServerProcess, generator: random.Random) -> str:
    text, cap = f"Count from {generator.randrange(1000)}.", generator.randint(1, 12)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": cap}
    path, body = generator.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_object"}, "logprobs": True}),
            ("/v1/chat/completions", chat | {"tools": [{"function": _TOOL}], "tool_choice": "required"}),
            ("/v1/completions", {"prompt": text, "max_tokens": cap}),
            ("/v1/responses", {"input": text, "max_output_tokens": cap}),
            ("/v1/messages", chat),
        ]
    )
    stream, bad, hangs_up = (generator.random() < chance for chance in (0.6, 0.05, 0.2))
    body |= {"stream": stream, "temperature": -1 if bad else 0.8}
    if hangs_up:
        body |= {"max_tokens": 400, "max_output_tokens": 400}
    with suppress(TimeoutError), closing(server.connect(_STUCK_SECONDS)) as connection:
        connection.request("POST", path, json.dumps(body))
        if hangs_up:
            time.sleep(generator.uniform(0, 0.2))
            return "hung up"
        response = connection.getresponse()
        answer = response.read()
        if b'"engine_crashed"' in answer:
            return "failed with its worker"
        if response.status != (http.client.BAD_REQUEST if bad else http.client.OK):
            return f"with status {response.status}"
        return "refused" if bad else "answered" if not stream or _LAST_FRAMES.search(answer) else "cut short"
    return "stuck"
