"""The one queue of requests, and the choice of each step's work. It knows no device and no tensor."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from localspec.cache.checkpoint_positions import LONGEST_GAP, checkpoint_positions, system_prompt_end
from localspec.cache.copies import CopyOrder
from localspec.cache.kv_cache import KVCache
from localspec.engine.sequence import Sequence
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.speculation.drafter import Drafter
from localspec.speculation.policy import Choice, Policy


class Task(Enum):
    ADMIT = auto()  # restore what is cached of the prompt
    PREFILL = auto()  # one chunk of it
    CATCH_UP = auto()  # one pass of the chosen drafter's backlog. Each shows what the rest would cost
    DECODE = auto()  # one round: draft and verify
    ABORT = auto()


@dataclass(frozen=True)
class Work:
    task: Task
    sequence: Sequence
    copies: list[CopyOrder] = field(default_factory=list)  # to be run first
    rows: int = 0  # of a chunk of prefill
    choice: Choice = field(default_factory=Choice)


class Scheduler:
    """Runs one sequence at a time, first come, first served. Any thread may call `add` and `abort`."""

    def __init__(
        self, cache: KVCache, policy: Policy, drafters: list[Drafter], prefill_rows: int, end_ids: Collection[int]
    ) -> None:
        self.cache, self.policy, self._drafters = cache, policy, drafters
        self._prefill_rows, self._end_ids = prefill_rows, end_ids
        self._requests: dict[int, Sequence] = {}  # waiting and running, in order of arrival
        self.running: Sequence | None = None
        self.finished: Sequence | None = None  # it holds its slot until `free`, which its last event need not wait for

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def add(self, request_id: int, sequence: Sequence) -> None:
        sequence.request_id = request_id
        self._requests[request_id] = sequence

    def abort(self, request_id: int) -> None:
        if sequence := self._requests.get(request_id):
            sequence.aborted = True

    def schedule(self) -> Work | None:
        requests = list(self._requests.values())  # in one go, as another thread may add
        if aborted := next((each for each in requests if each.aborted), None):
            return Work(Task.ABORT, aborted)
        if (sequence := self.running) is None:
            return self._admit(requests[0]) if requests else None
        computed, anchor = sequence.cursor.num_computed, len(sequence.tokens) - 1
        if computed < anchor:
            rows = min(self._prefill_rows, sequence.checkpoints_ahead[0] - computed)
            return Work(Task.PREFILL, sequence, self.cache.reserve(sequence, computed + rows), rows)
        allowed = [each for each in self._drafters if sequence.drafters is None or each.name in sequence.drafters]
        choice = self.policy.choose(sequence, allowed, sequence.max_tokens - sequence.num_generated)
        if choice.drafter and choice.drafter.backlog(sequence) > choice.drafter.max_backlog_to_propose:
            return Work(Task.CATCH_UP, sequence, choice=choice)
        return Work(Task.DECODE, sequence, self.cache.reserve(sequence, anchor + 1 + choice.length), choice=choice)

    def checkpoint_due(self, sequence: Sequence) -> bool:
        computed, ahead = sequence.cursor.num_computed, sequence.checkpoints_ahead
        if ahead:
            return computed == ahead[0]
        return self.cache.has_state and computed + MAX_DECODE_ROWS > sequence.last_checkpoint + LONGEST_GAP

    def checkpoint(self, sequence: Sequence) -> list[CopyOrder]:
        """The runner must have flushed the sequence."""
        sequence.last_checkpoint, after_system_prompt = sequence.cursor.num_computed, False
        if sequence.checkpoints_ahead:
            after_system_prompt = sequence.checkpoints_ahead.popleft() == system_prompt_end(
                sequence.tokens, self._end_ids
            )
        return self.cache.checkpoint(sequence, after_system_prompt=after_system_prompt)

    def finish(self, sequence: Sequence) -> None:
        del self._requests[sequence.request_id]
        if sequence is self.running:
            self.running, self.finished = None, sequence

    def free(self) -> None:
        """The finished sequence's slot and pages. The runner must have flushed it."""
        if sequence := self.finished:
            self.cache.free(sequence)
            for drafter in self._drafters:
                drafter.remember(sequence)
        self.finished = None

    def reset(self) -> None:
        """Forgets every earlier request: its cache, its reply, and how its drafts fared. A running one is dropped."""
        if self.running:
            self.finish(self.running)
        self.finished = None
        self.cache.reset()
        self.policy.reset()
        for drafter in self._drafters:
            drafter.remember(None)

    def _admit(self, sequence: Sequence) -> Work:
        self.running, (matched, copies) = sequence, self.cache.allocate(sequence)
        sequence.last_checkpoint = start = sequence.cursor.num_computed
        for drafter in self._drafters:
            cached = self.cache.num_drafted(sequence, drafter.name)
            sequence.draft_cursors[drafter.name] = drafter.new_cursor(sequence, cached)
        if self.cache.has_state:
            sequence.checkpoints_ahead = deque(checkpoint_positions(sequence.tokens, start, matched, self._end_ids))
        elif start < len(sequence.tokens) - 1:  # with no state to save, a checkpoint only publishes the pages
            sequence.checkpoints_ahead.append(len(sequence.tokens) - 1)
        return Work(Task.ADMIT, sequence, copies)
