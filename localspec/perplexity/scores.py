"""From logits to per-token scores, and from those to means with their standard errors."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError

Floats = NDArray[np.floating]

_KEPT_ABOVE = 1 / 4096  # the probability from which a token of the base model always counts
_MOST_NOISE = 0.01  # in nats, that sampling the others adds to a row


@dataclass(frozen=True)
class Mean:
    value: float
    error: float  # the standard error, as llama-perplexity states it

    @classmethod
    def of(cls, samples: Floats) -> Self:
        return cls(float(samples.mean()), float(samples.std(ddof=1) / math.sqrt(len(samples))))

    def exp(self) -> "Mean":
        return Mean(value := float(np.exp(self.value)), value * self.error)


def log_softmax(logits: Floats, model: str) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    totals = np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)
    if not np.isfinite(totals).all():
        raise LocalspecError(f"The output of {model} is not a number, so its file is probably damaged.")
    return np.asarray(shifted - np.log(totals).astype(np.float32))


@dataclass(frozen=True)
class BaseRows:
    """What KL divergence needs of the base model's rows of log-probabilities.

    The two models seldom fit on a card together, and whole rows of a large vocabulary take 1 MB a token. So the likely
    tokens are kept, and a systematic sample of the others in proportion to their probability.
    """

    top: NDArray[np.intp]  # [row]
    rows: NDArray[np.uint8]  # this and the next two: [kept token]
    ids: NDArray[np.int32]
    logprobs: Floats

    @classmethod
    def of(cls, logprobs: Floats, generator: np.random.Generator) -> Self:
        chances = np.minimum(np.exp(logprobs) / _KEPT_ABOVE, 1)
        offsets = generator.random((len(logprobs), 1))
        rows, ids = np.nonzero(
            np.diff((chances.cumsum(axis=1, dtype=np.float64) + offsets).astype(np.int32), prepend=0)
        )
        return cls(logprobs.argmax(axis=1), rows.astype(np.uint8), ids.astype(np.int32), logprobs[rows, ids])

    def kl_divergence(self, logprobs: Floats) -> Floats:
        """KL(base || model) of each row, in nats."""
        shared = self.ids < logprobs.shape[1]  # the base's vocabulary may have more padding
        rows, ids, own = self.rows[shared], self.ids[shared], self.logprobs[shared].astype(np.float64)
        weights, log_ratios = np.maximum(np.exp(own), _KEPT_ABOVE), logprobs[rows, ids] - own
        # Over whole rows this is 0, so adding it cancels the sample's noise (Schulman's k3). It is large only if the
        # model favours a token that the base all but rules out, and is then no noise.
        control = np.bincount(rows, weights * np.expm1(log_ratios)).clip(-_MOST_NOISE, _MOST_NOISE)
        return np.asarray(control - np.bincount(rows, weights * log_ratios), np.float64)
