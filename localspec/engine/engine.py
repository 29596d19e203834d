"""The engine: requests go in, and each step() does one bounded piece of work and returns its events."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device
from localspec.backends.liveness import note_progress
from localspec.cache.disk.tier import DiskTier
from localspec.cache.kv_cache import KVCache
from localspec.engine.costs import load_shares, saved_costs
from localspec.engine.defaults import with_entry
from localspec.engine.events import SAVE_SECONDS, Event, Finished, Round, Swapped, TokenizedText
from localspec.engine.images.encoder import ImageEncoder
from localspec.engine.images.placeholders import Vision
from localspec.engine.input_processor import InputProcessor
from localspec.engine.loading.devices import open_devices
from localspec.engine.loading.disk_cache import open_disk_tier
from localspec.engine.loading.loader import load_model
from localspec.engine.loading.planning import ModelPlan
from localspec.engine.loading.sources import Report, make_policy, open_files
from localspec.engine.loading.vision import load_vision
from localspec.engine.requests import EngineOptions, Query, Request
from localspec.engine.runner import AwaitResults, ModelRunner, NotFiniteError
from localspec.engine.scheduler import Scheduler, Task, Work
from localspec.engine.sequence import Sequence
from localspec.errors import USER_ERRORS, DeviceLostError, LocalspecError
from localspec.program.batch import Span
from localspec.program.operands import MAX_DECODE_ROWS
from localspec.speculation.drafter import VerifyResult
from localspec.speculation.policy import Choice, Outcome, Policy

Failure = LocalspecError | OSError | MemoryError
StepEvent = tuple[int, Event | Failure]  # with its request's id

_SAVE_COSTS_SECONDS = 60.0
_WRITER_WAIT_SECONDS = 0.005  # of an idle step, which a new request then waits for


class _Ahead(NamedTuple):
    """The next step's work, if the last one has scheduled it."""

    work: Work | None = None
    queued: AwaitResults | None = None  # if that is a round, which is then on the device


class Engine:
    """One thread calls step(). Any may call prepare, add_request, abort and answer.

    `device` is used in place of the one that the options name. Set `warn` to learn, in any thread, what goes wrong with
    the disk after loading.
    """

    def __init__(self, options: EngineOptions, progress: Report | None = None, *, device: Device | None = None) -> None:
        policy = make_policy(options := with_entry(options))
        self._warnings: list[str] = []
        self.warn: Callable[[str], None] = self._warnings.append
        self._mid_step = False  # an interrupt has left the cache and the device out of step
        self._own_ids = itertools.count(-1, -1)  # generate()'s, apart from any client's
        self._costs_saved_at = -_SAVE_COSTS_SECONDS
        self._ahead = _Ahead()
        self._began = 0.0  # when the work under way did
        self.encoder: ImageEncoder | None = None
        self.device = device or open_devices(options, self._warnings.append)
        with ExitStack() as on_failure:
            on_failure.callback(self._close_devices)
            self._load(
                options, policy, progress or (lambda _: None), None if device else partial(self._reopen, options)
            )
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._close_devices)
            self._save_costs()
            if disk := self.scheduler.cache.disk:
                stack.callback(disk.store.close)
                with suppress(*USER_ERRORS):  # the card is lost, and with it what is not yet copied
                    self._save_conversations(disk)
                self.scheduler.cache.disk = None

    def prepare(self, request: Request) -> Sequence:
        """Checks a request, and renders and tokenizes its prompt. It touches neither the device nor the cache."""
        return self._inputs.prepare(request)

    def add_request(self, request_id: int, sequence: Sequence) -> None:
        """Its events are Started, prefill's Progress, the Rounds and Finished, and perhaps Swapped in between.

        An error ends them at any point.
        """
        self.scheduler.add(request_id, sequence)

    def abort(self, request_id: int) -> None:
        """The next step finishes the request as cancelled, unless it has ended."""
        self.scheduler.abort(request_id)

    @property
    def has_work(self) -> bool:
        disk = self.scheduler.cache.disk
        return self.scheduler.has_requests or bool(self.scheduler.finished or (disk and disk.write_back.has_work))

    def step(self) -> list[StepEvent]:
        """After a round, it may return with the next one running on the device."""
        self._mid_step = True
        events, self._mid_step = self._step(), False
        return events

    def _step(self) -> list[StepEvent]:
        scheduler, (work, queued), self._ahead = self.scheduler, self._ahead, _Ahead()
        try:
            if not queued:
                self._began = time.perf_counter()
                self._free_finished()
            if (work := work or scheduler.schedule()) is None:
                self._write_back_while_idle()
                return []
            events = (
                self._decode(work, queued or self._queue(work)) if work.task is Task.DECODE else self._execute(work)
            )
        except DeviceLostError:
            raise
        except USER_ERRORS as error:
            return self._fail(error)
        failed = {request_id for request_id, event in events if isinstance(event, Exception)}
        for sequence in work.sequences:
            if sequence.request_id in failed:
                scheduler.finish(sequence)
            elif work.task is Task.ABORT or sequence.output.finish_reason:
                scheduler.finish(sequence)
                events.append((sequence.request_id, sequence.output.finished(sequence)))
        return events

    def _execute(self, work: Work) -> list[StepEvent]:
        self._copy(work)
        sequence, events = work.sequences[0], list[Event | Failure]()
        match work.task:
            case Task.ADMIT | Task.RESTORE:
                sequence.admitted_at = sequence.admitted_at or self._began
                if work.task is Task.RESTORE:
                    self.runner.copy(self.scheduler.restore(sequence))
                    note_progress()
                if sequence.admitted and not sequence.restore:
                    self.runner.start(sequence, sequence.sampling)
                    events += sequence.output.started(sequence, self.info.name, sequence.admitted_at)
            case Task.ENCODE:
                events += self._encode(sequence)
            case Task.PREFILL:
                self.runner.prefill(sequence, work.rows)
                self.scheduler.cache.publish(sequence)
                self._checkpoint_if_due(sequence)
                events = [sequence.output.prefilled(sequence, self.info.name)]
            case Task.CATCH_UP:
                self.runner.catch_up(sequence, work.choices[0])
            case Task.SWAP_OUT:
                self.runner.flush(sequence)
                self.scheduler.swap_out(sequence)
                events = [Swapped(out=True)]
            case Task.SWAP_IN:
                events = [Swapped(out=False)]
        self._charge(work)
        return [(sequence.request_id, event) for event in events]

    def _encode(self, sequence: Sequence) -> list[Failure]:
        """The tower has a device of its own, so its failure spares the other requests."""
        image = sequence.next_to_encode(len(sequence.tokens))
        assert self.encoder and image
        encoding, sequence.encoding = sequence.encoding, None
        try:
            if not next(encoding := encoding or self.encoder.encoding(image, cached=sequence.cache_prompt)):
                sequence.encoding = encoding
        except DeviceLostError:
            raise
        except USER_ERRORS as error:
            return [error]
        return []

    def _copy(self, work: Work) -> None:
        """On a CPU, copying and writing would take cores from a round, so they wait for a prefill or an idle step."""
        self.runner.copy(work.copies)
        if (disk := self.scheduler.cache.disk) and (self.device.asynchronous or work.task is not Task.DECODE):
            self.runner.save_in_background(disk.write_back.orders())

    def _write_back_while_idle(self) -> None:
        if (disk := self.scheduler.cache.disk) and disk.write_back.has_work:
            self.runner.save_in_background(orders := disk.write_back.orders())
            self.runner.wait()
            if not orders:
                disk.store.wait(_WRITER_WAIT_SECONDS)

    def _save_conversations(self, disk: DiskTier) -> None:
        """Replies that are under way end here, and keep what they have computed."""
        deadline = time.monotonic() + SAVE_SECONDS

        def finish() -> bool:
            while self.has_work and time.monotonic() < deadline and not self._mid_step:
                self.scheduler.abort_all()
                self.step()
            disk.store.wait(deadline - time.monotonic(), for_all=True)
            return time.monotonic() < deadline and not self._mid_step

        in_time = finish()  # only now is it known which pages the disk has
        for visit in disk.recent:  # one at a time, as a slot's state may be a gigabyte
            if in_time:
                self.runner.copy(self.scheduler.cache.save_end(visit))
                in_time = finish()

    def _queue(self, work: Work) -> AwaitResults:
        self._copy(work)
        return self.runner.decode(dict(zip(work.sequences, work.choices, strict=True)))

    def _decode(self, work: Work, await_results: AwaitResults) -> list[StepEvent]:
        """The device idles from the end of the wait until the next round is queued, so all that can be is put off."""
        events: list[StepEvent] = []
        taken: dict[Sequence, tuple[Callable[[], Round], Outcome]] = {}
        aborted = [each for each in work.sequences if each.aborted]  # before this step, so the round is not theirs
        results, experts = await_results(), self.device.expert_counts()  # before another pass overwrites them
        for sequence, choice, result in zip(work.sequences, work.choices, results, strict=True):
            try:
                if sequence not in aborted:
                    taken[sequence] = self._commit(sequence, choice, result)
            except LocalspecError as error:
                events.append((sequence.request_id, error))
            if sequence not in taken:
                sequence.commit([])  # rolls the round back
        self.runner.commit(outcomes := [outcome for _, outcome in taken.values()])
        self.scheduler.policy.observe(self.runner.programs.drafters, outcomes)
        for sequence in taken:
            self._checkpoint_if_due(sequence)
        self._charge(work)
        if self.device.asynchronous and not events and not any(each.output.finish_reason for each in taken):
            coming = self.scheduler.schedule()
            self._ahead = _Ahead(coming, self._queue(coming) if coming and coming.task is Task.DECODE else None)
        plain = self.scheduler.policy.observe_costs(outcomes, experts) if outcomes else []
        for index, ((sequence, (read, outcome)), seconds) in enumerate(zip(taken.items(), plain, strict=True)):
            hits, misses = ((each + index) // len(taken) for each in (experts.hits, experts.misses))  # which add up
            done = replace(read(), expert_hits=hits, expert_misses=misses) if hits or misses else read()
            name = outcome.choice.drafter.name if outcome.choice.drafter else None
            events.append((sequence.request_id, sequence.output.record(done, name, seconds)))
        return events

    def _commit(
        self, sequence: Sequence, choice: Choice, result: VerifyResult | LocalspecError
    ) -> tuple[Callable[[], Round], Outcome]:
        if isinstance(result, NotFiniteError) and (disk := self.scheduler.cache.disk) and sequence.visit:
            disk.discard(sequence.visit, sequence.pages)
        if isinstance(result, LocalspecError):
            raise result
        tokens, result, read = sequence.output.take(result, sequence.constraints, sequence.remaining)
        sequence.commit(tokens, len(result.buckets))
        replayed = choice.drafter is not None and choice.drafter.replays(sequence)
        return lambda: replace(read(), replayed=replayed), Outcome(sequence, choice, result, tokens)

    def _charge(self, work: Work) -> None:
        began, self._began = self._began, time.perf_counter()
        self.scheduler.spent(work, seconds := self._began - began)
        for sequence in self.scheduler.admitted:
            sequence.output.waited += seconds * (sequence not in work.sequences)

    def _fail(self, error: Failure) -> list[StepEvent]:
        """A pass or a copy is half done, so nothing that the device holds can be trusted."""
        failed = self.scheduler.admitted
        self.reset_cache()
        return [(sequence.request_id, error) for sequence in failed]

    def _checkpoint_if_due(self, sequence: Sequence) -> None:
        if self.scheduler.checkpoint_due(sequence):
            self.runner.flush(sequence)
            self.runner.copy(self.scheduler.checkpoint(sequence))

    def _free_finished(self) -> None:
        """A step after the reply's last event, so that the client waits for neither the flush nor the disk."""
        if self.scheduler.finished:
            for sequence in (each for each in self.scheduler.finished if not each.restore):
                self.runner.flush(sequence)
            self.scheduler.free()
            if not self.scheduler.has_requests and time.monotonic() > self._costs_saved_at + _SAVE_COSTS_SECONDS:
                self._save_costs()

    def generate(self, request: Request, cancelled: Callable[[], bool] = lambda: False) -> Iterator[Event]:
        """Steps through one request, for a caller that has the engine to itself. `cancelled` is asked between steps."""
        self.add_request(own := next(self._own_ids), self.prepare(request))
        try:
            while True:
                for event in (event for request_id, event in self.step() if request_id == own):
                    if isinstance(event, Exception):
                        raise event
                    yield event
                    if isinstance(event, Finished):
                        return
                if cancelled():
                    self.abort(own)
        finally:
            self.abort(own)

    def answer(self, query: Query) -> TokenizedText:
        return self._inputs.answer(query)

    def reset_cache(self) -> None:
        """Forgets every earlier request. None may be running."""
        self._ahead = _Ahead()
        self.scheduler.reset()
        if self.encoder:
            self.encoder.forget()

    def forget_replies(self) -> None:
        """Drafters treat the next request as the first, but the prefix cache stays. None may be running."""
        self._free_finished()
        self.scheduler.forget_replies()

    def logits(self, tokens: list[int], start: int) -> Iterator[NDArray[np.float32]]:
        """[rows, vocabulary] for each position from `start` on, a pass at a time. It empties the cache.

        What is before `start` is prefilled, and the rest goes through verify passes, as a prompt and its reply do.
        """
        self.reset_cache()
        return self.runner.logits(tokens, start)

    def time_pass(self, rows: int, position: int = 0) -> float:
        """The seconds of one target pass with logits for each row. It empties the cache."""
        if not (1 <= rows <= MAX_DECODE_ROWS and 0 <= position <= self.info.context - rows):
            raise LocalspecError(f"A pass of {rows} rows at position {position} does not fit. Use a larger -c.")
        self.reset_cache()
        scratch, vocabulary = self.runner.start_scratch([0] * (position + 1)), self.runner.vocabulary
        self.runner.write_tokens(scratch, [row % vocabulary for row in range(rows)], position)
        [result] = self.runner.verify([(scratch, Span(position, rows))])()
        if isinstance(result, LocalspecError):
            raise result
        return result.seconds

    def _save_costs(self) -> None:
        if self.info.drafters and self.scheduler.policy.costs.passes:
            self._saved_costs.write(self.scheduler.policy.costs)
            self._costs_saved_at = time.monotonic()

    def _close_devices(self) -> None:
        with closing(self.device):
            if self.encoder:
                self.encoder.device.close()

    def _load_vision(self, options: EngineOptions, plan: ModelPlan, report: Report) -> Vision | str:
        """Or else the reason why the model sees no images."""
        if not plan.tower:
            return plan.files.no_vision
        try:
            self.encoder, vision = load_vision(options, plan, self.device, report)
        except USER_ERRORS as error:
            if options.mmproj_choice != "auto" or isinstance(error, DeviceLostError):
                raise
            self._warnings.append(cause := plan.files.without_vision(error).no_vision)
            return cause
        return vision

    def _reopen(self, options: EngineOptions) -> Device:
        self.device.close()
        self._warnings.clear()
        self.device = open_devices(options, self._warnings.append)
        return self.device

    def _load(
        self, options: EngineOptions, policy: Policy, report: Report, reopen: Callable[[], Device] | None
    ) -> None:
        plan, info = load_model(options, open_files(options, report), self.device, report, reopen)
        programs, vision = plan.programs, self._load_vision(options, plan, report)
        width, warn_once = programs.buffers.sampler.vocabulary, lru_cache(lambda text: self.warn(text))
        self._inputs = InputProcessor(options, plan.files, info, width, vision, warn_once)
        disk = open_disk_tier(options, plan, self.device, report, lambda text: self.warn(text))
        self.runner, cache = ModelRunner(self.device, programs), KVCache(programs.layout, plan.memory.host_budget, disk)
        staged = 2 if disk or cache.shares_prefixes else 0  # checkpoints: two are often taken a few tokens apart
        self.device.open_copy_stream(staged * programs.layout.checkpoint_bytes)
        rows, offloaded = programs.prefill.max_rows, bool(plan.placement.resident_experts)
        end_ids = plan.files.tokenizer.vocabulary.message_end_ids
        self.scheduler = Scheduler(cache, policy, programs.drafters, rows, end_ids, whole_chunks=offloaded)
        self.info = replace(
            self._inputs.info,
            warnings=(*self._warnings, *info.warnings),
            draft_len=options.draft_len,
            vision=self.encoder is not None,
            cache_disk_bytes=disk.store.limit_bytes if disk else None,
        )
        self._saved_costs = saved_costs(options, info)
        policy.costs = self._saved_costs.read(load_shares(plan, info))
