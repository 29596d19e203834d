"""Many mixed requests from several clients, with hang-ups, killed workers and too small a KV cache."""

import http.client
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from localspec.bench.server.process import ServerProcess, running_server
from localspec.bench.server.soak_requests import SMALL_CONTEXT, Case, answer_in, is_whole, long_case, short_case
from localspec.errors import LocalspecError

KILLS = 10
CLIENTS = 8
MOST_GROWTH_MIB = 4
_STUCK_SECONDS = 300
_SETTLE_SECONDS = 0.2  # for the server to close its ends of the connections
# The prompt cache grows up to its limit by design, which would hide a leak. The options may name other sizes.
_SMALL_CACHES = ("--cache-ram=64", f"--ctx-size={SMALL_CONTEXT}")
_STAGES = 2 * KILLS  # a kill in each of the first half; the second half shows whether one worker leaks
_WINDOW = 3  # stages. The server has grown if the last window's least is above an early window's most
_REPEATS = 8  # of each short case, on average
_LONG_CASES = 3  # which open every stage, and outgrow the small context together
_EXPECTED = ("answered", "hung up", "refused", "failed with its worker")


@dataclass(frozen=True)
class Soak:
    outcomes: dict[str, int]
    kills: int
    slots: int
    swaps: int
    must_swap: bool  # the context is small enough for that
    cached_tokens: int
    left_in_queue: int  # requests and busy slots that outlasted their clients
    # Early, and at the end. The worker is the last one.
    server_mib: tuple[float, float]
    server_descriptors: tuple[int, int]
    worker_mib: tuple[float, float]
    worker_growth_mib: float  # the steady part

    @property
    def findings(self) -> list[str]:
        found = [f"{count} {outcome}" for outcome, count in self.outcomes.items() if outcome not in _EXPECTED]
        checks = {
            "more requests failed than the killed workers had slots": (
                self.outcomes.get(_EXPECTED[-1], 0) > self.kills * self.slots
            ),
            "/slots or /metrics showed requests after their clients had left": self.left_in_queue > 0,
            "nothing was swapped, so swapping went untested": self.must_swap and not self.swaps,
            "the server's memory grew": self.server_mib[1] - self.server_mib[0] > MOST_GROWTH_MIB,
            "the server's descriptors grew": self.server_descriptors[1] > self.server_descriptors[0],
            "the worker's memory grew": self.worker_growth_mib > MOST_GROWTH_MIB,
        }
        return found + [finding for finding, failed in checks.items() if failed]

    @property
    def faults(self) -> int:
        return len(self.findings)

    def describe(self) -> str:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items())
        verdict = "Failed: " + "; ".join(self.findings) if self.findings else "Every reply was the same as alone"
        return (
            f"Soak of {CLIENTS} clients on {self.slots} slots, with {self.kills} workers killed: {outcomes}.\n"
            f"  {self.swaps} swaps, and {self.cached_tokens:,} prompt tokens from the prefix cache.\n"
            f"  Server {self.server_mib[0]:.1f} to {self.server_mib[1]:.1f} MiB and {self.server_descriptors[0]} to "
            f"{self.server_descriptors[1]} descriptors; last worker {self.worker_mib[0]:.1f} to "
            f"{self.worker_mib[1]:.1f} MiB, growing steadily by {self.worker_growth_mib:.1f}.\n  {verdict}."
        )


def measure_soak(arguments: Sequence[str], requests: int) -> Soak:
    outcomes: Counter[str] = Counter()
    server_mib, descriptors, worker_mib, left = [], [], [], 0
    with running_server([*_SMALL_CACHES, *arguments]) as server, ThreadPoolExecutor(CLIENTS) as clients:
        properties = server.properties()
        context, slots = properties["default_generation_settings"]["n_ctx"], properties["total_slots"]
        shorts = [short_case(random.Random(number)) for number in range(requests // _REPEATS)]
        longs = [long_case(server, random.Random(number)) for number in range(_LONG_CASES)]
        alone = {case: _answer_alone(server, case) for case in (*shorts, *longs)}
        worker = _worker(server)
        for stage in range(_STAGES):
            numbers = range(requests * stage // _STAGES, requests * (stage + 1) // _STAGES)
            futures = [clients.submit(_checked, server, case, alone[case]) for case in longs[: len(numbers)]]
            futures += [
                clients.submit(_one_request, server, shorts, alone, random.Random(f"request {number}"))
                for number in numbers[len(futures) :]
            ]
            if stage < KILLS:
                futures[random.Random(stage).randrange(len(futures))].result()
                os.kill(worker, signal.SIGKILL)
            outcomes.update(future.result() for future in futures)
            if "stuck" in outcomes:  # and every later stage would wait as long
                raise LocalspecError(
                    f"The soak failed: {outcomes['stuck']} requests got no reply in {_STUCK_SECONDS} s."
                )
            worker = _worker(server)
            left = left or _left_behind(server)
            time.sleep(_SETTLE_SECONDS)
            server_mib.append(_resident_mib(server.pid))
            descriptors.append(_descriptors(server.pid))
            worker_mib.append(_resident_mib(worker))
        swaps, cached = (int(server.metric(f"localspec_{name}_total")) for name in ("preemptions", "cached_tokens"))
        # If one page of the small context were still held, this would wait for ever.
        filling = Case.of("/v1/completions", {"prompt": [0] * (min(context, SMALL_CONTEXT) - 2), "max_tokens": 1})
        if (outcome := _exchange(server, filling)[0]) != "answered":
            outcomes[f"{outcome} when it needed the whole context"] += 1
    return Soak(
        dict(outcomes),
        KILLS,
        slots,
        swaps,
        must_swap=context == SMALL_CONTEXT and slots > 1 and requests >= _STAGES * _LONG_CASES,
        cached_tokens=cached,
        left_in_queue=left,
        server_mib=(max(server_mib[1 : 1 + _WINDOW]), min(server_mib[-_WINDOW:])),
        server_descriptors=(max(descriptors[1 : 1 + _WINDOW]), min(descriptors[-_WINDOW:])),
        worker_mib=(worker_mib[KILLS], worker_mib[-1]),
        worker_growth_mib=steady_growth(worker_mib[KILLS:]),
    )


def steady_growth(readings: Sequence[float]) -> float:
    """The median step, times the steps. A leak shows in most of them.

    A worker's heap also rises now and then by a whole KV page, when more are in host memory than ever before.
    """
    return median(after - before for before, after in pairwise(readings)) * (len(readings) - 1)


def _worker(server: ServerProcess) -> int:
    """The pid of the benchmark's own server's worker, once it holds the model."""
    probe, deadline = Case.of("/v1/completions", {"prompt": "a", "max_tokens": 1}), time.monotonic() + _STUCK_SECONDS
    while time.monotonic() < deadline:
        if _exchange(server, probe)[0] == "answered" and (pid := server.properties()["worker_pid"]):
            return int(pid)
    raise LocalspecError(f"The soak failed: no worker answered for {_STUCK_SECONDS} s.")


def _left_behind(server: ServerProcess) -> int:
    """What /slots and /metrics still count, once requests that were hung up on have had time to end."""
    deadline = time.monotonic() + _STUCK_SECONDS
    while True:
        left = sum(slot["is_processing"] for slot in json.loads(server.ask("/slots")))
        left += sum(int(server.metric(f"localspec_requests_{state}")) for state in ("waiting", "running", "swapped"))
        if not left or time.monotonic() > deadline:
            return int(left)
        time.sleep(_SETTLE_SECONDS)


def _resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def _answer_alone(server: ServerProcess, case: Case) -> str:
    outcome, answer = _exchange(server, case.with_fields(cache_prompt=False, drafters=[]))
    if outcome != "answered":
        raise LocalspecError(f"The soak cannot start: an idle server's reply on {case.path} came {outcome}.")
    return answer


def _one_request(
    server: ServerProcess, cases: Sequence[Case], alone: Mapping[Case, str], generator: random.Random
) -> str:
    case, chance = generator.choice(cases), generator.random()
    if chance < 0.05:
        outcome = _exchange(server, case.with_fields(temperature=-1))[0]
        return "refused" if outcome == f"with status {http.client.BAD_REQUEST}" else f"{outcome}, though bad"
    if chance < 0.25:
        endless = short_case(generator).with_fields(max_tokens=400, max_output_tokens=400)
        with closing(server.connect(_STUCK_SECONDS)) as connection:
            connection.request("POST", endless.path, endless.body)
            time.sleep(generator.expovariate(4))
        return "hung up"
    return _checked(server, case, alone[case])


def _checked(server: ServerProcess, case: Case, alone: str) -> str:
    outcome, answer = _exchange(server, case)
    return "not the same as alone" if outcome == "answered" and answer != alone else outcome


def _exchange(server: ServerProcess, case: Case) -> tuple[str, str]:
    """How it ended, and what the model said."""
    with suppress(TimeoutError), closing(server.connect(_STUCK_SECONDS)) as connection:
        connection.request("POST", case.path, case.body)
        response, data, deadline = connection.getresponse(), b"", time.monotonic() + _STUCK_SECONDS
        while part := response.read1():
            if time.monotonic() > deadline:  # keep-alives keep the socket's own timeout from passing
                raise TimeoutError
            data += part
        if b'"engine_crashed"' in data:
            return "failed with its worker", ""
        if response.status != http.client.OK:
            return f"with status {response.status:d}", ""
        return ("answered", answer_in(data)) if is_whole(data) else ("cut short", "")
    return "stuck", ""
