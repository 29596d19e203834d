"""The device memory through which the host steers a round, and hears how it went."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from localspec.program.operands import VERIFY_ROWS, Buffer

TOP_LOGPROBS = 20
CONFIDENCE_BUCKETS = 8

# How far a round's drafting got. The host zeroes it, and each Propose fills it in.
DRAFTS = np.dtype(
    [
        ("stopped", np.int32),
        ("scored", np.int32),  # slots: those submitted, and perhaps one more
        ("submitted", np.int32),
        ("survival", np.float32),
        ("buckets", np.int32, VERIFY_ROWS),
    ],
    align=True,
)

CONTROL = np.dtype(
    [
        ("key", np.uint64),  # of the noise: the seed, or else a fresh number every round
        ("seeded", np.int32),
        ("anchor", np.int32),  # the position of the last real token; drafts follow it
        ("certain_drafts", np.int32),  # the drafts were not drawn, so their q is one-hot
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repeat_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("repeat_window", np.int32),  # the tokens that the repeat penalty looks back over, in the prompt too
        ("reply_window", np.int32),  # those that presence and frequency count, none of them before reply_start
        ("reply_start", np.int32),
        ("biased", np.int32),  # add Sampler.bias
        ("masked", np.int32),  # obey Verify.masks
        ("top_logprobs", np.int32),
        ("forced", np.int32, VERIFY_ROWS),  # the token that a row must give, or -1
        ("accept_probs", np.float32, CONFIDENCE_BUCKETS),  # these three are a StopRule's. Zeros never stop a draft
        ("submit_floors", np.float32, VERIFY_ROWS),
        ("go_on_floors", np.float32, VERIFY_ROWS),
        ("drafts", DRAFTS),
    ],
    align=True,
)

# Rows 0 to `accepted` are filled: the drafts that were kept, then the target's own token.
VERIFY_RESULT = np.dtype(
    [
        ("accepted", np.int32),
        ("fault", np.int32),
        ("tokens", np.int32, VERIFY_ROWS),
        ("logprobs", np.float32, VERIFY_ROWS),
        ("top_tokens", np.int32, (VERIFY_ROWS, TOP_LOGPROBS)),
        ("top_logprobs", np.float32, (VERIFY_ROWS, TOP_LOGPROBS)),
        ("drafts", DRAFTS),
    ],
    align=True,
)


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

    NONE = 0
    NOT_FINITE = 1
    ALL_BANNED = 2


@dataclass(frozen=True)
class Span:
    """The positions that one pass evaluates, and what becomes of a recurrent state.

    That state cannot be taken back, so positions that may yet be rejected stay out of it, and only their inputs are
    recorded. A later pass replays those that were kept. Neither count exceeds VERIFY_ROWS.
    """

    position: int
    rows: int
    replayed: int = 0  # the positions just before the pass that the stored state lacks
    pending: int = 0  # the last positions up to the end of the pass that it will lack afterwards

    def fits(self, max_rows: int) -> bool:
        return (
            min(1, max_rows) <= self.rows <= max_rows
            and 0 <= self.replayed <= min(self.position, VERIFY_ROWS)
            and 0 <= self.pending <= min(self.replayed + self.rows, VERIFY_ROWS)
        )


class CommittedState:
    """Follows how many positions a model's recurrent state holds."""

    def __init__(self, count: int = 0) -> None:
        self.count = count

    def span(self, position: int, rows: int, real: int) -> Span:
        """For a pass that is about to run. The positions below `real` will never be taken back."""
        replayed, self.count = position - self.count, min(real, position + rows)
        return Span(position, rows, replayed, position + rows - self.count)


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
            proposals=Buffer("proposals", np.dtype(np.float32), (VERIFY_ROWS - 1, vocabulary)),
        )
        self.masks = Buffer("masks", np.dtype(np.uint32), (VERIFY_ROWS, -(-vocabulary // 32)))
        self.result = Buffer("result", VERIFY_RESULT, (1,))
