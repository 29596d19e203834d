"""A model's rotary position settings."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from localspec.models.weights import Weights
from localspec.program.operands import Rope, Vector
from localspec.program.ops import Axis
from localspec.program.recorder import Recorder


@dataclass(frozen=True)
class Rotary:
    frequencies: Vector
    magnitude: float
    neighbours: bool
    axes: NDArray[np.uint8] | None = None

    @classmethod
    def read(
        cls, weights: Weights, head_size: int, *, neighbours: bool = False, swa: bool = False, truncate: bool = True
    ) -> Self:
        """`swa` takes the settings that windowed layers have to themselves. `truncate` rounds YaRN's ramp outwards."""
        size = weights.size("rope.dimension_count" + "_swa" * swa, head_size)
        base = weights.amount("rope.freq_base" + "_swa" * swa, 10000.0)
        if size % 2 or size > head_size or base <= 1:
            raise weights.refusal(f"turns {size} of a head's {head_size} values at base {base}, which is impossible")
        frequencies = base ** -(np.arange(0, size, 2) / size)
        if "rope_freqs.weight" in weights and not swa:
            if (divisors := weights.vector("rope_freqs.weight", size // 2)).min() <= 0:
                raise weights.refusal("is damaged: the tensor rope_freqs.weight holds divisors that are not positive")
            frequencies /= divisors
        magnitude = weights.amount("rope.scaling.attn_factor", 1.0)

        kind, factor, original = ("none", 1.0, 0) if swa else _scaling(weights)
        if kind == "linear":
            frequencies /= factor
        elif kind == "yarn":

            def pair_that_turns(times: float) -> float:
                return size * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

            low = max(0.0, pair_that_turns(weights.amount("rope.scaling.yarn_beta_fast", 32.0)))
            high = min(size - 1, pair_that_turns(weights.amount("rope.scaling.yarn_beta_slow", 1.0)))
            if truncate:
                low, high = math.floor(low), math.ceil(high)
            ramp = np.clip((np.arange(size // 2) - low) / max(high - low, 1e-3), 0, 1)
            frequencies *= 1 - ramp + ramp / factor
            growth, damping = (
                0.1 * math.log(max(factor, 1)),
                weights.optional_amount("rope.scaling.yarn_log_multiplier"),
            )
            magnitude *= weights.amount("rope.scaling.yarn_attn_factor", (1 + growth) / (1 + damping * growth))
        elif kind != "none":
            raise weights.refusal(f"scales its positions by {kind!r}, which localspec does not implement")
        if max(frequencies.max(), magnitude) > float(np.finfo(np.float32).max):
            raise weights.refusal("scales its positions beyond the range of fp32, which is impossible")
        return cls(frequencies.astype(np.float32), magnitude, neighbours, _mrope_axes(weights, size // 2))

    def record(self, p: Recorder) -> Rope:
        return Rope(p.rope_angles(self.frequencies, self.magnitude, self.axes), self.neighbours)


def original_context(weights: Weights) -> int:
    """Before any scaling."""
    return weights.size("rope.scaling.original_context_length", weights.size("context_length"))


def longest_context(weights: Weights) -> int:
    """The most tokens that the model was made for."""
    kind, factor, original = _scaling(weights)
    return max(weights.size("context_length"), int(min(original * factor, 2**30)) if kind == "yarn" else 0)


def _mrope_axes(weights: Weights, pairs: int) -> NDArray[np.uint8] | None:
    """Interleaved M-RoPE: the pairs take time, y and x in turn, as far as each one's section goes, and else time."""
    sections = weights.metadata.integers(weights.key("rope.dimension_sections"), list[int]())
    if len(sections) < len(Axis):
        return None
    axes = (pair % 3 if pair // 3 < sections[pair % 3] else Axis.TIME for pair in range(pairs))
    return np.fromiter(axes, np.uint8)


def _scaling(weights: Weights) -> tuple[str, float, int]:
    """The kind of scaling, its factor, and the context before it."""
    named = [
        key for key in ("rope.scaling.factor", "rope.scale_linear") if weights.metadata.number(weights.key(key), 0)
    ]
    return (
        weights.metadata.string(weights.key("rope.scaling.type"), "linear"),
        weights.amount(named[0]) if named else 1.0,
        original_context(weights),
    )
