"""Turns scheduled work and copy orders into passes on a device. It knows no request and no text."""

from collections import abc
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device, Stopwatch
from localspec.cache.copies import CopyOrder, HostCopy
from localspec.cache.images import images_within, with_rope_positions
from localspec.cache.sequence import CachedSequence, Cursor
from localspec.engine.programs import ModelPrograms
from localspec.engine.requests import Sampling
from localspec.engine.sampling import SamplingParams
from localspec.engine.sequence import Sequence
from localspec.errors import LocalspecError
from localspec.program.batch import Batch, Span
from localspec.program.operands import Buffer, Region, Ring
from localspec.program.recorder import Program
from localspec.program.step_buffers import Fault
from localspec.speculation.drafter import Drafter, HostDrafter, Part, VerifyResult
from localspec.speculation.policy import Choice, Outcome

AwaitResults = abc.Callable[[], list[VerifyResult | LocalspecError]]  # of each sequence. It drains the device


class NotFiniteError(LocalspecError):
    """A sequence's logits, and so perhaps its KV cache."""


class ModelRunner:
    """The device has loaded the programs."""

    def __init__(self, device: Device, programs: ModelPrograms) -> None:
        self.device, self.programs, self._buffers = device, programs, programs.buffers
        self.vocabulary = programs.buffers.sampler.vocabulary  # the width of the logits
        self._saving: list[HostCopy] = []  # those that have not landed

    def copy(self, orders: list[CopyOrder]) -> None:
        """Later passes wait for these and all earlier copies. It empties the list, to free what has been loaded."""
        orders.reverse()
        while orders:
            if (order := orders.pop()).direction == "save":
                self.save_in_background([order])
                continue
            if not order.host.landed:
                self.wait()
            self.device.copy_from_host(order.regions, order.host.arrays())
        self.device.join_copies()

    def save_in_background(self, orders: abc.Iterable[CopyOrder]) -> None:
        """Beside the passes that are queued before the next `copy`, which must leave the saved positions alone."""
        for order in orders:
            order.host.arrays = self.device.copy_to_host(order.regions)
            self._saving.append(order.host)

    def wait(self) -> None:
        saving, self._saving = self._saving, []  # after a fault, none of them ever lands
        self.device.wait()
        for host in saving:
            host.landed = True

    def start(self, sequence: CachedSequence, sampling: SamplingParams) -> None:
        """Fills the sequence's slot: its tokens, and its sampler."""
        self.write_tokens(sequence, sequence.tokens, 0)
        self._write(sequence, self._buffers.sampler.control, sampling.control(sequence, Choice()))
        if (bias := sampling.dense_bias()) is not None:
            self._write(sequence, self._buffers.sampler.bias, bias)

    def start_scratch(self, tokens: list[int]) -> CachedSequence:
        """A sequence that has every block, to time passes on. It destroys what the KV cache held."""
        scratch = CachedSequence(tokens, block_table=list(range(self.programs.layout.pages)))
        self.start(scratch, self._greedy())
        return scratch

    def try_out(self, drafter: Drafter, prompt: list[int], rounds: int) -> list[bool]:
        """Whether each draft hits, in a greedy reply that ends at the first hit. It destroys the KV cache."""
        scratch, hits = self.start_scratch(list(prompt)), list[bool]()
        scratch.draft_cursors[drafter.name] = Cursor()
        if end := len(prompt) - 1:
            self.run(self.programs.prefill, (scratch, scratch.cursor.advance(end, real=end)))
        while len(hits) < rounds and not any(hits):
            length = len(scratch.tokens)
            drafter.propose(self, [(scratch, 1)])
            self.device.receive_drafts([_in_slot(scratch, self._buffers.tokens, length, 1)])
            [result] = self.verify([(scratch, scratch.cursor.advance(length + 1, real=length - 1))])()
            if isinstance(result, LocalspecError):
                return []  # the target's fault, which its first reply reports
            hits.append(result.accepted > 0)
            scratch.tokens += result.tokens
            scratch.cursor.roll_back(length)
            self.start(scratch, self._greedy())
        return hits

    def logits(self, tokens: list[int], start: int) -> abc.Iterator[NDArray[np.float32]]:
        scratch, ring = self.start_scratch(tokens), self.programs.logits
        assert ring
        while rows := min(self.programs.prefill.max_rows, start - scratch.cursor.num_computed):
            self.prefill(scratch, rows)
        for position in range(start, len(tokens), ring.rows):
            end = min(position + ring.rows, len(tokens))
            self.run(self.programs.verify, (scratch, scratch.cursor.advance(end, real=end)))
            yield np.concatenate(self.device.read_many(ring.regions(scratch.slot, end, end - position)))

    def prefill(self, sequence: CachedSequence, rows: int) -> None:
        """Its images must be encoded that far."""
        start, end = sequence.cursor.num_computed, sequence.cursor.num_computed + rows
        for image in images_within(sequence.images, start, end):
            assert self.programs.images and image.embeddings is not None
            own = image.embeddings[max(0, start - image.start) : end - image.start]
            self._write_ring(self.programs.images, 0, min(end, image.end), own)
            image.embeddings = image.embeddings if end < image.end else None
        self.run(self.programs.prefill, (sequence, sequence.cursor.advance(end, real=end)))
        for drafter in self.programs.drafters:
            drafter.follow_prefill(self, sequence)
        self.wait()  # so that progress is true, and an abort finds nothing queued

    def catch_up(self, sequence: CachedSequence, choice: Choice) -> None:
        assert choice.drafter
        choice.drafter.catch_up(self, [sequence], whole=False)
        self.wait()  # the next choice needs this pass's time

    def decode(self, choices: abc.Mapping[Sequence, Choice]) -> AwaitResults:
        """Queues a round of each sequence: the passes of each drafter, and one verify pass.

        An error in a sequence's own grammar or sampling is its result, and spares the others.
        """
        by_drafter: dict[Drafter, list[tuple[Sequence, int]]] = {}
        for sequence, choice in choices.items():
            forced, masked = sequence.constraints.forced, sequence.constraints.grammar is not None
            control = sequence.sampling.control(sequence, choice, forced, masked=masked)
            self._write(sequence, self._buffers.sampler.control, control)
            if choice.drafter:
                by_drafter.setdefault(choice.drafter, []).append((sequence, choice.asked))
        for drafter, batch in by_drafter.items():
            drafter.propose(self, batch)
            if drafter.standalone:
                self.device.receive_drafts(
                    [part for each, _ in batch for part in self._draft_regions(each, choices[each])]
                )
        parts = [
            (sequence, sequence.cursor.advance(len(sequence.tokens) + choice.length, real=len(sequence.tokens) - 1))
            for sequence, choice in choices.items()
        ]
        return self.verify(parts, {each: choice for each, choice in choices.items() if each.constraints.grammar})

    def verify(self, parts: abc.Sequence[Part], masked: abc.Mapping[Sequence, Choice] | None = None) -> AwaitResults:
        """`masked` are the sequences that are under a grammar."""
        errors: dict[CachedSequence, LocalspecError] = {}
        stopwatch = self._run_masked(parts, masked, errors) if masked else self.run(self.programs.verify, *parts)

        def await_results() -> list[VerifyResult | LocalspecError]:
            slots = [sequence.slot for sequence, _ in parts]
            results = self.device.read(self._buffers.result, first := min(slots), max(slots) + 1 - first)  # one copy
            if self._saving:
                self.wait()  # a draft model's device may not have been waited for
            return [errors.get(each) or _unpack(results[each.slot - first], span, stopwatch) for each, span in parts]

        return await_results

    def commit(self, outcomes: abc.Sequence[Outcome]) -> None:
        """After each sequence has committed its tokens.

        A drafter that reads the target's hidden states starts a round by catching up. If it drafted this one, a card is
        given that pass now, to run while the policy chooses.
        """
        for sequence, _, _, tokens in outcomes:
            self.write_tokens(sequence, tokens, len(sequence.tokens) - len(tokens))
        for drafter in self.programs.drafters:
            early = self.device.asynchronous and drafter.taps
            if behind := [
                each.sequence
                for each in outcomes
                if (early and drafter is each.choice.drafter) or drafter.backlog(each.sequence) > drafter.max_backlog
            ]:
                drafter.catch_up(self, behind, whole=True)

    def flush(self, sequence: CachedSequence) -> None:
        """Brings every recurrent state to the target's position, as a checkpoint needs."""
        end = sequence.cursor.num_computed
        if (span := sequence.cursor.advance(end, real=end)).replayed and self.programs.commit_state.ops:
            self.run(self.programs.commit_state, (sequence, span))
        for drafter in self.programs.drafters:
            if drafter.eager:
                drafter.catch_up(self, [sequence], whole=True)

    def run(self, program: Program, *parts: Part) -> Stopwatch:
        is_target = program in (self.programs.prefill, self.programs.verify)
        return self.device.run(program, self._target_batch(parts) if is_target else _batch(parts))

    def write_tokens(self, sequence: CachedSequence, tokens: abc.Sequence[int], position: int) -> None:
        self._write(sequence, self._buffers.tokens, np.array(tokens, np.int32), position)

    def _greedy(self) -> SamplingParams:
        return SamplingParams(self.vocabulary, Sampling(temperature=0), {})

    def _write(self, sequence: CachedSequence, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        self.device.write(buffer, values, sequence.slot * buffer.slot_rows + start)

    def _write_ring(self, ring: Ring, slot: int, end: int, rows: NDArray[Any]) -> None:
        for buffer, start, count in ring.regions(slot, end, len(rows)):
            self.device.write(buffer, rows[:count], start)
            rows = rows[count:]

    def _target_batch(self, parts: abc.Sequence[Part]) -> Batch:
        """With M-RoPE's positions. A drafter takes an image for its pad tokens, and goes by plain ones."""
        self._write_ngrams(parts)
        return _batch([(each, with_rope_positions(span, each.images) if each.images else span) for each, span in parts])

    def _write_ngrams(self, parts: abc.Sequence[Part]) -> None:
        """For the target's next pass. Drafts are on the device, so a round that has any waits for its drafters."""
        if not (table := self.programs.ngrams):
            return
        ends = {sequence: span.position + span.rows for sequence, span in parts}
        drafted = {
            each: _in_slot(each, self._buffers.tokens, len(each.tokens), end - len(each.tokens))
            for each, end in ends.items()
            if end > len(each.tokens)
        }
        drafts = dict(zip(drafted, self.device.read_many([*drafted.values()]) if drafted else (), strict=True))
        for sequence, span in parts:
            known = sequence.tokens[max(0, span.position - table.longest) : ends[sequence]]
            rows = table.embeddings([*known, *drafts.get(sequence, ())], span.rows)
            self._write_ring(table.ring, sequence.slot, ends[sequence], rows)

    def _draft_regions(self, sequence: Sequence, choice: Choice) -> list[Region]:
        """Its drafts, the control that tells where they stopped, and q if rejection sampling needs that."""
        sampler = self._buffers.sampler
        regions = [(sampler.tokens, len(sequence.tokens), choice.length), (sampler.control, 0, 1)]
        regions += [(sampler.proposals, 0, choice.asked)] * sequence.sampling.by_rejection
        return [_in_slot(sequence, *region) for region in regions]

    def _run_masked(
        self,
        parts: abc.Sequence[Part],
        masked: abc.Mapping[Sequence, Choice],
        errors: dict[CachedSequence, LocalspecError],
    ) -> Stopwatch:
        """Only drafts that were drawn on the device are read from it."""
        drawn = [each for each, choice in masked.items() if not isinstance(choice.drafter, HostDrafter | None)]

        def write_masks(arrays: list[NDArray[Any]]) -> None:
            read = dict(zip(drawn, zip(arrays[::2], arrays[1::2], strict=True), strict=True))
            for sequence, choice in masked.items():
                drafts: list[int] = []
                if isinstance(choice.drafter, HostDrafter):
                    drafts = choice.drafter.drafts(sequence, choice.length)
                elif choice.drafter:
                    tokens, [control] = read[sequence]
                    drafts = tokens[: _submitted(control["drafts"], choice.length)].tolist()
                assert sequence.constraints.grammar
                try:
                    self._write(sequence, self._buffers.masks, sequence.constraints.grammar.masks(drafts))
                except LocalspecError as error:
                    errors[sequence] = error

        regions = [region for each in drawn for region in self._draft_regions(each, masked[each])[:2]]
        return self.device.run_masked(self.programs.verify, self._target_batch(parts), regions, write_masks)


def _batch(parts: abc.Sequence[Part]) -> Batch:
    return Batch(*(replace(span, slot=sequence.slot, blocks=sequence.block_table) for sequence, span in parts))


def _submitted(drafts: np.void, asked: int) -> int:
    return int(drafts["submitted"]) if drafts["stopped"] else asked


def _unpack(result: np.void, span: Span, stopwatch: Stopwatch) -> VerifyResult | LocalspecError:
    if result["fault"] == Fault.NOT_FINITE:
        return NotFiniteError("The model's output is not a number, so its file is probably damaged. Download it again.")
    if result["fault"]:
        return LocalspecError("Every token is banned, so there is nothing to generate. Remove a logit bias.")
    tokens, logprobs, top_tokens, top_logprobs = (
        result[field][: result["accepted"] + 1] for field in ("tokens", "logprobs", "top_tokens", "top_logprobs")
    )
    drafts = result["drafts"]
    submitted, buckets = _submitted(drafts, span.rows - 1), drafts["buckets"][: drafts["scored"]].tolist()
    extended = int(drafts["extended"])
    return VerifyResult(
        tokens.tolist(), logprobs.tolist(), top_tokens, top_logprobs, stopwatch.seconds, submitted, buckets, extended
    )


def _in_slot(sequence: CachedSequence, buffer: Buffer, start: int, count: int) -> Region:
    return buffer, sequence.slot * buffer.slot_rows + start, count
