"""The device memory that holds a round's inputs and results."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.program.abi import CONSTANTS, dtype
from localspec.program.operands import MAX_DECODE_ROWS, MAX_DRAFTS, MAX_STEP_ROWS, Buffer

TOP_LOGPROBS, CONFIDENCE_BUCKETS = CONSTANTS["TOP_LOGPROBS"], CONSTANTS["CONFIDENCE_BUCKETS"]
LONGEST_MATCH = CONSTANTS["LONGEST_MATCH"]
DRAFTS, CONTROL, VERIFY_RESULT = dtype("ls_drafts"), dtype("ls_control"), dtype("ls_verify_result")


@dataclass(frozen=True)
class StopRule:
    """Lets the device end a draft on the drafter's own confidence, without waiting for the host.

    A draft's confidence c is the largest value of its softmax. Its bucket is floor(CONFIDENCE_BUCKETS * (1 - sqrt(1 -
    c))), clamped. Its survival is the product of the acceptance probabilities of its bucket and of earlier drafts'.
    None of that depends on the token that is sampled, so stopping cannot bias the output.

    With `match_probs`, a draft that has stopped is extended by lookup. The device finds the longest suffix of the
    sequence and its drafts that also stands earlier. It copies what followed the latest such match, while the survival
    stays above the floors, so an infinite floor must end the pass's rows. Only earlier tokens decide any of that.
    """

    accept_probs: Sequence[float] = ()  # that a draft of each confidence bucket is accepted
    submit_floors: Sequence[float] = ()  # for each draft, the least survival at which it is submitted
    go_on_floors: Sequence[float] = ()  # and at which the next is tried
    match_probs: Sequence[float] = ()  # that the next token matches too, after 1 to LONGEST_MATCH that do


class Fault(IntEnum):
    """Why row `accepted` of a verify result has no token."""

    NONE = CONSTANTS["FAULT_NONE"]
    NOT_FINITE = CONSTANTS["FAULT_NOT_FINITE"]
    ALL_BANNED = CONSTANTS["FAULT_ALL_BANNED"]


@dataclass(frozen=True, eq=False)
class Sampler:
    """What the target's and the drafters' sampling ops share."""

    control: Buffer
    tokens: Buffer  # the whole sequence, by position, with the drafts after it
    bias: Buffer
    proposals: Buffer  # q for each draft, as kernels/proposal.h lays it out

    @property
    def vocabulary(self) -> int:
        return self.bias.slot_rows

    @property
    def context(self) -> int:
        return self.tokens.slot_rows


def dense_proposals(stored: NDArray[Any]) -> NDArray[Any]:
    """[..., vocabulary], from rows of a sampler's `proposals`."""
    probabilities, words = stored["probabilities"], np.ascontiguousarray(stored["support"])
    support = np.unpackbits(words.view(np.uint8), axis=-1, count=probabilities.shape[-1], bitorder="little")
    return np.where(support, probabilities, 0)


class StepBuffers:
    def __init__(self, vocabulary: int, context: int, slots: int = 1) -> None:
        self.slots = slots
        self.step_rows = min(slots * MAX_DECODE_ROWS, MAX_STEP_ROWS)  # the most in a verify pass
        self.tokens = Buffer.per_slot("tokens", np.int32, slots, context)
        words = -(-vocabulary // 32)  # of a bitmap of tokens
        proposal = [("support", np.uint32, (words,)), ("probabilities", np.float32, (vocabulary,))]
        self.sampler = Sampler(
            control=Buffer.per_slot("control", CONTROL, slots, 1),
            tokens=self.tokens,
            bias=Buffer.per_slot("bias", np.float32, slots, vocabulary),
            proposals=Buffer.per_slot("proposals", proposal, slots, MAX_DRAFTS),
        )
        self.masks = Buffer.per_slot("masks", np.uint32, slots, MAX_DECODE_ROWS, words)
        self.result = Buffer.per_slot("result", VERIFY_RESULT, slots, 1)
