"""Turns scheduled work and copy orders into passes on a device. It knows no request and no text."""

from collections import abc
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backends.device import Device, Stopwatch
from localspec.cache.copies import CopyOrder
from localspec.cache.sequence import CachedSequence
from localspec.engine.programs import ModelPrograms
from localspec.engine.requests import Sampling
from localspec.engine.sampling import SamplingParams
from localspec.engine.sequence import Sequence
from localspec.errors import LocalspecError
from localspec.program.batch import Batch, Span
from localspec.program.operands import Buffer, Region
from localspec.program.recorder import Program
from localspec.program.step_buffers import Fault
from localspec.speculation.drafter import VerifyResult
from localspec.speculation.policy import Choice

_COPIES_AT_ONCE = 16  # a swap holds this many pages on the host beyond the budget, until their loads free as many
_FAULTS = {
    Fault.NOT_FINITE: "The model's output is not a number, so its file is probably damaged. Download it again.",
    Fault.ALL_BANNED: "Every token is banned, so there is nothing to generate. Remove a logit bias.",
}


class ModelRunner:
    """The device has loaded the programs."""

    def __init__(self, device: Device, programs: ModelPrograms) -> None:
        self.device, self.programs, self._buffers = device, programs, programs.buffers
        self.vocabulary = programs.buffers.sampler.vocabulary  # the width of the logits

    def copy(self, orders: list[CopyOrder]) -> None:
        """Empties the list as it goes, which frees the host memory of what has been loaded."""
        while batch := orders[:_COPIES_AT_ONCE]:
            del orders[:_COPIES_AT_ONCE]
            saves = [order for order in batch if order.direction == "save"]
            regions = [region for order in saves for region in order.regions]
            parts = iter(self.device.read_many(regions) if regions else ())
            for order in saves:
                order.host.parts = [next(parts) for _ in order.regions]
            for order in (order for order in batch if order.direction == "load"):
                for (buffer, start, _), part in zip(order.regions, order.host.parts, strict=True):
                    self.device.write(buffer, part, start)

    def start(self, sequence: CachedSequence, sampling: SamplingParams) -> None:
        """Fills the sequence's slot: its tokens, and its sampler."""
        self.write_tokens(sequence, sequence.tokens, 0)
        self._write(sequence, self._buffers.sampler.control, sampling.control(sequence, Choice()))
        if (bias := sampling.dense_bias()) is not None:
            self._write(sequence, self._buffers.sampler.bias, bias)

    def start_scratch(self, tokens: list[int]) -> CachedSequence:
        """A sequence that has every block, to time passes on. It destroys what the KV cache held."""
        scratch = CachedSequence(tokens, block_table=list(range(self.programs.layout.pages)))
        self.start(scratch, SamplingParams(self.vocabulary, Sampling(temperature=0), {}))
        return scratch

    def prefill(self, sequence: CachedSequence, rows: int) -> None:
        end = sequence.cursor.num_computed + rows
        self.run(self.programs.prefill, sequence, sequence.cursor.advance(end, real=end))
        self._level_drafters(sequence)
        self.device.wait()  # so that progress is true, and an abort finds nothing queued

    def catch_up(self, sequence: CachedSequence, choice: Choice) -> None:
        assert choice.drafter
        choice.drafter.prefill(self, sequence, whole=False)
        self.device.wait()  # the next choice needs this pass's time

    def decode(self, sequence: Sequence, choice: Choice) -> VerifyResult:
        """Drafts and verifies. It waits for the device once, and once more if a grammar must see the drafts."""
        anchor, grammar, drafter = len(sequence.tokens) - 1, sequence.constraints.grammar, choice.drafter
        control = sequence.sampling.control(sequence, choice, sequence.constraints.forced, masked=grammar is not None)
        self._write(sequence, self._buffers.sampler.control, control)
        if drafter:
            drafter.propose(self, [(sequence, choice.length)])
            if drafter.standalone:
                sampler = self._buffers.sampler
                regions = [(sampler.tokens, anchor + 1, choice.length), (sampler.control, 0, 1)]
                if not control[0]["seeded"] and control[0]["temperature"] > 0:  # rejection sampling needs q
                    regions.append((sampler.proposals, 0, choice.length))
                self.device.receive_drafts([_in_slot(sequence, *region) for region in regions])
        if grammar:
            self._write(sequence, self._buffers.masks, grammar.masks(self.read_drafts(sequence, choice.length)))
        return self.verify(sequence, sequence.cursor.advance(anchor + 1 + choice.length, real=anchor))

    def verify(self, sequence: CachedSequence, span: Span) -> VerifyResult:
        stopwatch = self.run(self.programs.verify, sequence, span)
        result = self.device.read(*_in_slot(sequence, self._buffers.result, 0, 1))[0]
        if result["fault"]:
            raise LocalspecError(_FAULTS[Fault(result["fault"])])
        tokens, logprobs, top_tokens, top_logprobs = (
            result[field][: result["accepted"] + 1] for field in ("tokens", "logprobs", "top_tokens", "top_logprobs")
        )
        drafts = result["drafts"]
        submitted = int(drafts["submitted"]) if drafts["stopped"] else span.rows - 1
        buckets = drafts["buckets"][: drafts["scored"]].tolist()
        return VerifyResult(
            tokens.tolist(), logprobs.tolist(), top_tokens, top_logprobs, stopwatch.seconds, submitted, buckets
        )

    def commit(self, sequence: CachedSequence, tokens: list[int]) -> None:
        """After the sequence has committed these tokens."""
        self.write_tokens(sequence, tokens, len(sequence.tokens) - len(tokens))
        for drafter in self.programs.drafters:
            if drafter.backlog(sequence) > drafter.max_backlog:
                drafter.prefill(self, sequence, whole=True)

    def flush(self, sequence: CachedSequence) -> None:
        """Brings every recurrent state to the target's position, as a checkpoint needs."""
        end = sequence.cursor.num_computed
        if (span := sequence.cursor.advance(end, real=end)).replayed and self.programs.commit_state.ops:
            self.run(self.programs.commit_state, sequence, span)
        self._level_drafters(sequence)

    def run(self, program: Program, sequence: CachedSequence, span: Span) -> Stopwatch:
        """Every pass of the target and the drafters goes through here."""
        return self.device.run(program, Batch(replace(span, slot=sequence.slot, blocks=sequence.block_table)))

    def write_tokens(self, sequence: CachedSequence, tokens: abc.Sequence[int], position: int) -> None:
        self._write(sequence, self._buffers.tokens, np.array(tokens, np.int32), position)

    def read_drafts(self, sequence: CachedSequence, count: int) -> list[int]:
        return list(self.device.read(*_in_slot(sequence, self._buffers.tokens, len(sequence.tokens), count)).tolist())

    def _write(self, sequence: CachedSequence, buffer: Buffer, values: NDArray[Any], start: int = 0) -> None:
        self.device.write(buffer, values, sequence.slot * buffer.slot_rows + start)

    def _level_drafters(self, sequence: CachedSequence) -> None:
        for drafter in self.programs.drafters:
            if drafter.eager:
                drafter.prefill(self, sequence, whole=True)


def _in_slot(sequence: CachedSequence, buffer: Buffer, start: int, count: int) -> Region:
    return buffer, sequence.slot * buffer.slot_rows + start, count
