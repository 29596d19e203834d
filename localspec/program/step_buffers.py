"""The device memory that holds a round's inputs and results."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from localspec.program.abi import CONSTANTS, dtype
from localspec.program.operands import MAX_DECODE_ROWS, MAX_DRAFTS, MAX_REPLAY, Buffer

TOP_LOGPROBS, CONFIDENCE_BUCKETS = CONSTANTS["TOP_LOGPROBS"], CONSTANTS["CONFIDENCE_BUCKETS"]
DRAFTS, CONTROL, VERIFY_RESULT = dtype("ls_drafts"), dtype("ls_control"), dtype("ls_verify_result")


@dataclass(frozen=True)
class StopRule:
    """Lets the device end a draft on the drafter's own confidence, with no word from the host.

    A draft's confidence c is the largest value of its softmax. Its bucket is floor(CONFIDENCE_BUCKETS * (1 - sqrt(1 -
    c))), clamped. Its survival is the product of the acceptance probabilities of its bucket and of earlier drafts'.
    None of that depends on the token that is drawn for the slot, so stopping cannot bias the output.
    """

    accept_probs: Sequence[float] = ()  # that a draft of each confidence bucket is accepted
    submit_floors: Sequence[float] = ()  # for each slot, the least survival at which it is submitted
    go_on_floors: Sequence[float] = ()  # and at which the next is tried


class Fault(IntEnum):
    """Why row `accepted` of a verify result has no token."""

    NONE = CONSTANTS["FAULT_NONE"]
    NOT_FINITE = CONSTANTS["FAULT_NOT_FINITE"]
    ALL_BANNED = CONSTANTS["FAULT_ALL_BANNED"]


@dataclass(frozen=True)
class Span:
    """The positions that one pass evaluates, and what becomes of a recurrent state.

    That state cannot be taken back, so positions that may yet be rejected stay out of it, and only their inputs are
    recorded. A later pass replays those that were kept. Neither count exceeds MAX_REPLAY.
    """

    position: int
    rows: int
    replayed: int = 0  # the positions just before the pass that the stored state lacks
    pending: int = 0  # the last positions up to the end of the pass that it will lack afterwards

    def fits(self, max_rows: int) -> bool:
        return (
            min(1, max_rows) <= self.rows <= max_rows
            and 0 <= self.replayed <= min(self.position, MAX_REPLAY)
            and 0 <= self.pending <= min(self.replayed + self.rows, MAX_REPLAY)
        )


@dataclass(frozen=True, eq=False)
class Sampler:
    """What the target's and the drafters' sampling ops share."""

    control: Buffer
    tokens: Buffer  # the whole sequence, by position, with the drafts after it
    bias: Buffer
    proposals: Buffer  # q for each draft

    @property
    def vocabulary(self) -> int:
        return self.bias.shape[0]


class StepBuffers:
    def __init__(self, vocabulary: int, context: int) -> None:
        self.tokens = Buffer("tokens", np.dtype(np.int32), (context,))
        self.sampler = Sampler(
            control=Buffer("control", CONTROL, (1,)),
            tokens=self.tokens,
            bias=Buffer("bias", np.dtype(np.float32), (vocabulary,)),
            proposals=Buffer("proposals", np.dtype(np.float32), (MAX_DRAFTS, vocabulary)),
        )
        self.masks = Buffer("masks", np.dtype(np.uint32), (MAX_DECODE_ROWS, -(-vocabulary // 32)))
        self.result = Buffer("result", VERIFY_RESULT, (1,))
