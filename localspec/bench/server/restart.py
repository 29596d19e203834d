"""What the prefix cache on disk saves after a restart, and what it costs in time, writes and space."""

import json
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.bench.intervals import Interval, geometric_mean
from localspec.bench.server import disk_lookup
from localspec.bench.server.process import ServerProcess, own_cache_folder, running_server
from localspec.cache.disk.folder import Folder, default_path
from localspec.errors import LocalspecError

TURN_TOKENS = 2048  # that an agent's usual turn adds to the prompt
REPLY_TOKENS = 128
_HISTORY_TOKENS = 1024  # before that turn
_SHORT_PROMPT = 513  # its second page is ready to be written as decoding begins, which is the worst moment
_TRIM_SECONDS = 30  # for a new server to bring the folder down to a smaller budget, in the background
_QUIET_SECONDS = 0.5  # between requests, for the writes of one to end


@dataclass(frozen=True)
class Restart:
    prompt_tokens: int
    without_seconds: float  # to the first token, with --cache-disk 0
    writing_seconds: float  # with the tier on, and nothing in it
    restored_seconds: float  # after a restart
    cached_tokens: int
    same_answer: bool  # of the three: ids and log-probabilities
    prompt_bytes: int
    turn_bytes: int  # that a turn adds to another conversation, with the stop after it
    decoding: Interval  # the speed of requests that are written, over that of requests that skip the disk
    pairs: int
    budget_bytes: int
    most_bytes: int  # that the folder took meanwhile
    lookup_entries: int
    lookup_ms: float

    @property
    def faults(self) -> int:
        return (not self.same_answer) + (self.most_bytes > self.budget_bytes)

    def describe(self) -> str:
        speed, answer = self.decoding, "the same answer" if self.same_answer else "ANOTHER ANSWER"
        return (
            f"After a restart, the first token on {self.prompt_tokens:,} tokens ({self.cached_tokens:,} cached) takes "
            f"{self.restored_seconds:.2f} s, with {answer}.\n"
            f"  Without the disk it takes {self.without_seconds:.2f} s, which is "
            f"{self.without_seconds / self.restored_seconds:.1f}x, and while writing {self.writing_seconds:.2f} s.\n"
            f"  The prompt wrote {self.prompt_bytes / 1e6:,.0f} MB, and a turn of {TURN_TOKENS:,} + {REPLY_TOKENS} "
            f"tokens {self.turn_bytes / 1e6:,.0f} MB.\n"
            f"  Decoding while writing: {speed.value:.3f}x ({speed.low:.3f} to {speed.high:.3f}; {self.pairs} pairs). "
            f"The folder took at most {self.most_bytes / self.budget_bytes:.0%} of {self.budget_bytes >> 20:,} MiB.\n"
            f"  The slowest lookup among {self.lookup_entries:,} entries: {self.lookup_ms:.1f} ms."
        )


def measure_restart(arguments: Sequence[str], tokens: int, pairs: int) -> Restart:
    """`arguments` end in "--" and the model."""

    def with_budget(mebibytes: int) -> list[str]:
        return [*arguments[:-2], f"--cache-disk={mebibytes}", *arguments[-2:]]

    generator, needed = random.Random(0), max(tokens + 1, _HISTORY_TOKENS + TURN_TOKENS + REPLY_TOKENS)
    with running_server(with_budget(0)) as server:
        if server.properties()["default_generation_settings"]["n_ctx"] < needed:
            raise LocalspecError(f"A restart on {tokens:,} tokens needs -c {needed}. Or lower --cached.")
        prompt, other = (server.filler_ids(generator, each) for each in (tokens, _HISTORY_TOKENS + TURN_TOKENS))
        without, expected = _first_token(server, prompt)
    with own_cache_folder() as folder:
        with running_server(with_budget(-1), folder) as server:
            writing, written = _first_token(server, prompt)
        before = _files(folder)
        _drop_from_page_cache(before)
        with running_server(with_budget(-1), folder) as server:
            restored, again = _first_token(server, prompt)
            _complete(server, other[:_HISTORY_TOKENS], 1)
        before_turn = _files(folder)
        with running_server(with_budget(-1), folder) as server:
            _complete(server, other, REPLY_TOKENS)
        turn_bytes = sum(size for path, size in _files(folder).items() if path not in before_turn)
        budget = max(1, sum(before.values()) >> 21)  # half of it, so that every write evicts
        with running_server(with_budget(budget), folder) as server:
            deadline = time.monotonic() + _TRIM_SECONDS
            while sum(_files(folder).values()) > budget << 20 and time.monotonic() < deadline:
                time.sleep(_QUIET_SECONDS)
            decoding, most_bytes = _decoding_ratio(server, generator, pairs, folder)
    with own_cache_folder() as folder:
        lookup_ms = 1000 * disk_lookup.slowest_lookup_seconds(folder)
    answers = [each["completion_probabilities"] for each in (expected, written, again)]
    return Restart(
        prompt_tokens=tokens,
        without_seconds=without,
        writing_seconds=writing,
        restored_seconds=restored,
        cached_tokens=again["timings"]["cache_n"],
        same_answer=answers == answers[:1] * 3,
        prompt_bytes=sum(before.values()),
        turn_bytes=turn_bytes,
        decoding=decoding,
        pairs=pairs,
        budget_bytes=budget << 20,
        most_bytes=most_bytes,
        lookup_entries=disk_lookup.ENTRIES,
        lookup_ms=lookup_ms,
    )


def _decoding_ratio(server: ServerProcess, generator: random.Random, pairs: int, folder: Path) -> tuple[Interval, int]:
    """And the most bytes in the folder. Processes differ by more than the disk costs, so one serves both sides.

    Neither drafts, as the speed would then depend on the text.
    """
    ratios, most_bytes = [], 0
    for pair in range(pairs):
        speeds = {}
        for writes in (True, False) if pair % 2 else (False, True):
            prompt = server.filler_ids(generator, _SHORT_PROMPT)
            reply = _complete(server, prompt, REPLY_TOKENS, cache_prompt=writes, drafters=[])
            speeds[writes] = reply["timings"]["predicted_per_second"]
            time.sleep(_QUIET_SECONDS)
            most_bytes = max(most_bytes, sum(_files(folder).values()))
        ratios.append(speeds[True] / speeds[False])
    return geometric_mean(ratios), most_bytes


def _complete(server: ServerProcess, prompt: list[int], tokens: int, **fields: object) -> dict[str, Any]:
    body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
    return dict(json.loads(server.ask("/completion", body | fields)))


def _first_token(server: ServerProcess, prompt: list[int]) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    reply = _complete(server, prompt, 1, n_probs=5)
    return time.perf_counter() - start, reply


def _files(folder: Path) -> dict[Path, int]:
    """And directories, with their sizes as du counts them."""
    with Folder(folder / default_path().name).locked():
        return {path: 512 * path.stat().st_blocks for path in folder.rglob("*")}


def _drop_from_page_cache(paths: dict[Path, int]) -> None:
    """As a reboot does, so that the restore reads the disk."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
