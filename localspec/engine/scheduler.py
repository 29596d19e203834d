"""The one queue of requests, and the choice of each step's work. It knows no device and no tensor."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from localspec.cache.checkpoint_positions import LONGEST_GAP, checkpoint_positions, last_turn_end, system_prompt_end
from localspec.cache.copies import CopyOrder
from localspec.cache.kv_cache import KVCache
from localspec.engine.admission import next_to_run
from localspec.engine.sequence import Sequence
from localspec.engine.time_sharing import CHUNK_SECONDS, ChunkSize, FairShares, Lane
from localspec.program.operands import MAX_DECODE_ROWS, PAGE_TOKENS
from localspec.speculation.drafter import Drafter
from localspec.speculation.policy import Candidate, Choice, Policy


class Task(Enum):
    ADMIT = auto()  # take a slot, and what memory has of the prompt
    RESTORE = auto()  # some of what the disk adds to that
    ENCODE = auto()  # a slice of the vision tower's work on an image that the next chunk has
    PREFILL = auto()  # one chunk of the rest
    CATCH_UP = auto()  # one pass of the chosen drafter's backlog. Each shows what the rest would cost
    DECODE = auto()  # one round of each sequence: draft and verify
    SWAP_OUT = auto()  # the pool has run out. The runner flushes the sequence, and then `swap_out` takes its blocks
    SWAP_IN = auto()
    ABORT = auto()


@dataclass(frozen=True)
class Work:
    task: Task
    sequences: list[Sequence]  # only DECODE has several
    copies: list[CopyOrder] = field(default_factory=list)  # to be run first
    rows: int = 0  # of a chunk of prefill
    choices: list[Choice] = field(default_factory=list)  # for each sequence


class Scheduler:
    """Continuous batching of the oldest requests, one for each slot. Any thread may call `add` and `abort`.

    When the pool runs out the youngest is preempted, so the oldest always runs.
    """

    def __init__(
        self,
        cache: KVCache,
        policy: Policy,
        drafters: list[Drafter],
        prefill_rows: int,
        end_ids: Collection[int],
        *,
        whole_chunks: bool = False,
    ) -> None:
        """`whole_chunks` cuts a prompt as seldom as it can, since each pass fetches the experts that the card lacks."""
        self.cache, self.policy, self._drafters, self._end_ids = cache, policy, drafters, end_ids
        self._requests: dict[int, Sequence] = {}  # waiting, running and swapped, in order of arrival
        self.finished: list[Sequence] = []  # they hold their slots until `free`, which no last event waits for
        self._shares, self._chunk = FairShares(), ChunkSize(prefill_rows, fixed=whole_chunks or cache.layout.slots == 1)
        self._checkpoint_interval = prefill_rows if whole_chunks else None
        self._may_admit = False  # something has changed since the waiting were last looked at
        self._caught_up_last = self._company_is_near = False

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    @property
    def admitted(self) -> list[Sequence]:
        """The running and the swapped, oldest first."""
        return [each for each in list(self._requests.values()) if each.admitted]

    def add(self, request_id: int, sequence: Sequence) -> None:
        sequence.request_id = request_id
        self._requests[request_id] = sequence
        self._may_admit = True

    def abort(self, request_id: int) -> None:
        if sequence := self._requests.get(request_id):
            sequence.aborted = True

    def abort_all(self) -> None:
        for request_id in list(self._requests):
            self.abort(request_id)

    def schedule(self) -> Work | None:
        """The finished must have been freed."""
        if self._may_admit and (work := self._admit_next()):
            return work
        requests = list(self._requests.values())  # in one go, as another thread may add
        if aborted := next((each for each in requests if each.aborted), None):
            return Work(Task.ABORT, [aborted])
        running = [each for each in requests if each.admitted and not each.swapped]
        if not running:
            return None
        prefilling = [each for each in running if each.num_to_prefill or each.restore]
        shortest = min(prefilling, key=lambda each: each.num_to_prefill, default=None)
        self._company_is_near = (
            shortest is not None
            and self._chunk.ends_soon(shortest.num_to_prefill)
            and not shortest.next_to_encode(len(shortest.tokens))
        )
        lanes = {
            Lane.SHORTEST_PREFILL: [each for each in prefilling[1:] if each is shortest],
            Lane.DECODE: [each for each in running if each not in prefilling],
            Lane.OLDEST_PREFILL: prefilling[:1],
        }
        lane = self._shares.pick([lane for lane, sequences in lanes.items() if sequences])
        work = self._decode(lanes[lane]) if lane is Lane.DECODE else self._prefill(lanes[lane][0])
        return work or Work(Task.RESTORE if running[-1].restore else Task.SWAP_OUT, running[-1:])  # it has its pages

    def spent(self, work: Work, seconds: float) -> None:
        if work.task is Task.PREFILL:
            self._chunk.observe(work.rows, seconds)
        elif work.task is Task.DECODE and self._company_is_near:
            seconds = max(seconds, CHUNK_SECONDS)  # so that a chunk follows each round
        if work.task in (Task.RESTORE, Task.ENCODE, Task.PREFILL, Task.CATCH_UP, Task.DECODE):
            self._shares.charge(seconds)

    def checkpoint_due(self, sequence: Sequence) -> bool:
        computed, ahead = sequence.cursor.num_computed, sequence.checkpoints_ahead
        if ahead:
            return computed == ahead[0]
        return self.cache.has_state and computed + MAX_DECODE_ROWS > sequence.last_checkpoint + LONGEST_GAP

    def checkpoint(self, sequence: Sequence) -> list[CopyOrder]:
        """The runner must have flushed the sequence."""
        ahead, self._may_admit = sequence.checkpoints_ahead, True
        sequence.last_checkpoint = sequence.cursor.num_computed
        after_system_prompt = bool(ahead) and ahead.pop(0) == system_prompt_end(sequence.tokens, self._end_ids)
        return self.cache.checkpoint(sequence, after_system_prompt=after_system_prompt)

    def restore(self, sequence: Sequence) -> list[CopyOrder]:
        """One step of it. After a damaged entry the sequence waits again, to resume from what is sound."""
        orders = self.cache.restore(sequence)
        if not sequence.restore:
            self._start(sequence)
            # Others that share the prefix, and a retry, then find its state in memory.
            at_system_end = sequence.cursor.num_computed == system_prompt_end(sequence.tokens, self._end_ids)
            orders += self.cache.checkpoint(sequence, after_system_prompt=at_system_end)
        elif sequence.restore.failed:
            self.cache.free(sequence)
            sequence.admitted = False
        self._may_admit |= not sequence.restore
        return orders

    def swap_out(self, sequence: Sequence) -> None:
        self.cache.swap_out(sequence)
        self._may_admit = True

    def finish(self, sequence: Sequence) -> None:
        del self._requests[sequence.request_id]
        self.finished += [sequence] * sequence.admitted
        self._may_admit = True

    def free(self) -> None:
        """The slots and pages of the finished. The runner must have flushed them."""
        for sequence in self.finished:
            self.cache.free(sequence)
            for drafter in self._drafters:
                drafter.remember(sequence)
        self.finished = []

    def reset(self) -> None:
        """Forgets every earlier request: its cache, its reply, and how its drafts fared. The admitted are dropped."""
        for sequence in self.admitted:
            self.finish(sequence)
        self.finished, self._may_admit = [], True
        self.cache.reset()
        self.forget_replies()

    def forget_replies(self) -> None:
        """Their text, which lookup draws on, and how their drafts fared. The finished must have been freed."""
        self.policy.reset()
        for drafter in self._drafters:
            drafter.remember(None)

    def _admit_next(self) -> Work | None:
        self._may_admit = False
        served = list(self._requests.values())[: self.cache.layout.slots]
        # An abort comes first, and will bring us back here.
        if any(each.aborted for each in served) or (sequence := next_to_run(self.cache, served)) is None:
            return None
        self._may_admit = True
        if sequence.swapped:
            return Work(Task.SWAP_IN, [sequence], self.cache.swap_in(sequence))
        sequence.admitted, (sequence.matched, copies) = True, self.cache.allocate(sequence)
        if not sequence.restore:
            self._start(sequence)
        return Work(Task.ADMIT, [sequence], copies)

    def _start(self, sequence: Sequence) -> None:
        tokens, ends = sequence.tokens, self._end_ids
        self.cache.start(sequence, system_prompt_end(tokens, ends) or 0, last_turn_end(tokens, ends))
        sequence.last_checkpoint, sequence.checkpoints_ahead = (start := sequence.cursor.num_computed), []
        for drafter in self._drafters:
            cached = self.cache.num_drafted(sequence, drafter.name)
            sequence.draft_cursors[drafter.name] = drafter.new_cursor(sequence, cached)
        if self.cache.has_state:
            sequence.checkpoints_ahead = checkpoint_positions(
                tokens, start, sequence.matched, ends, self._checkpoint_interval
            )
        elif sequence.num_to_prefill:  # with no state to save, a checkpoint only publishes the pages
            sequence.checkpoints_ahead = [len(tokens) - 1]

    def _prefill(self, sequence: Sequence) -> Work | None:
        if sequence.restore:
            return Work(Task.RESTORE, [sequence])
        computed = sequence.cursor.num_computed
        rows = min(self._chunk.rows, sequence.checkpoints_ahead[0] - computed)
        if sequence.next_to_encode(computed + rows):  # the tower finishes an image before it takes another
            return Work(Task.ENCODE, [next((each for each in self.admitted if each.encoding), sequence)])
        copies = self._reserve({sequence: computed + rows})
        return None if copies is None else Work(Task.PREFILL, [sequence], copies, rows)

    def _decode(self, sequences: list[Sequence]) -> Work | None:
        """A drafter's catching up takes turns with rounds, unless all wait for it. Nobody sits out a round.

        It is put off while a prefill is about to end, to be judged by the batch that must repay it.
        """
        choices = self._choose(sequences, may_catch_up=not self._company_is_near)
        behind = [each for each, choice in choices.items() if choice.drafter and _is_behind(choice.drafter, each)]
        self._caught_up_last = bool(behind) and (len(behind) == len(sequences) or not self._caught_up_last)
        if self._caught_up_last:
            return Work(Task.CATCH_UP, behind[:1], choices=[choices[behind[0]]])
        if behind:
            choices = self._choose(sequences, may_catch_up=False)
        copies = self._reserve({sequence: len(sequence.tokens) + each.length for sequence, each in choices.items()})
        return None if copies is None else Work(Task.DECODE, sequences, copies, choices=list(choices.values()))

    def _choose(self, sequences: list[Sequence], *, may_catch_up: bool) -> dict[Sequence, Choice]:
        batch = []
        for sequence in sequences:
            asked = (each for each in self._drafters if sequence.drafters is None or each.name in sequence.drafters)
            allowed = [each for each in asked if may_catch_up or not _is_behind(each, sequence)]
            batch.append(Candidate(sequence, allowed, sequence.remaining, sequence.draft_len))
        return dict(zip(sequences, self.policy.choose(batch), strict=True))

    def _reserve(self, ends: dict[Sequence, int]) -> list[CopyOrder] | None:
        """None, with nothing reserved, if the pool lacks the pages."""
        needed = sum(max(0, -(-end // PAGE_TOKENS) - len(sequence.pages)) for sequence, end in ends.items())
        if needed > self.cache.pages.num_available:
            return None
        return [order for sequence, end in ends.items() for order in self.cache.reserve(sequence, end)]


def _is_behind(drafter: Drafter, sequence: Sequence) -> bool:
    return drafter.backlog(sequence) > drafter.max_backlog_to_propose
