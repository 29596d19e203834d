"""RoPE's settings, from either form of config.json."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import core_schema as cs

from localspec.files.validation import number
from localspec.gguf.convert.plan import PlannedTensor
from localspec.gguf.convert.settings import Keys, Settings, damaged, unsupported

_SECTIONS = cs.list_schema(number(0, 1 << 16, whole=True), min_length=3, max_length=3)
_YARN_OPTIONS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}


def convert_rope(config: Settings, head_size: int) -> tuple[Keys, list[PlannedTensor]]:
    """Keys without the architecture's prefix, and the tensor that Llama 3's scaling is stored as."""
    if _rope_settings(config).get("partial_rotary_factor", float, 1.0) != 1:
        raise unsupported(config.path, "partial_rotary_factor")
    return _convert(config, head_size)


def convert_partial_rope(config: Settings, head_size: int) -> tuple[Keys, list[PlannedTensor]]:
    """Qwen3.5 has partial RoPE, whose pairs M-RoPE divides among time, height and width."""
    rope = _rope_settings(config)
    rotated = int(head_size * rope.positive("partial_rotary_factor", 0.25))
    if rotated % 2 or not 0 < rotated <= head_size:
        raise damaged(config.path, f"its partial_rotary_factor turns {rotated} of a head's {head_size} values")
    pairs = rotated // 2
    if not rope.get("mrope_interleaved", bool, True):
        raise unsupported(config.path, "M-RoPE that is not interleaved")
    _, *asked = rope.validated("mrope_section", _SECTIONS, [11, 11, 10])
    y, x = (min(count, len(range(axis, pairs, 3))) for axis, count in enumerate(asked, 1))
    sections = [pairs - y - x, y, x]  # llama.cpp needs them to add up
    keys, tensors = _convert(config, rotated)
    return keys | {"rope.dimension_sections": [*sections, 0]}, tensors


def _nested(config: Settings) -> dict[str, Any]:
    # transformers 5 keeps everything in rope_parameters; before, there were rope_scaling and top-level keys.
    return config.section("rope_scaling").values or config.section("rope_parameters").values


def _rope_settings(config: Settings) -> Settings:
    return Settings(config.path, config.values | config.section("rope_parameters").values | _nested(config))


def _convert(config: Settings, rotated: int) -> tuple[Keys, list[PlannedTensor]]:
    rope, nested = _rope_settings(config), _nested(config)
    if rope.get("rope_interleaved", bool, False):
        raise unsupported(config.path, "rope_interleaved")
    if any(isinstance(value, dict) for value in nested.values()):
        raise unsupported(config.path, "rope_parameters that differ between layers")

    base = rope.positive("rope_theta", 10000.0)
    keys: Keys = {"rope.dimension_count": rotated, "rope.freq_base": base}
    scaling = Settings(config.path, nested)
    match scaling.get("rope_type", str, scaling.get("type", str, "default")):
        case "default":
            return keys, []
        case "linear":
            return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": rope.positive("factor")}, []
        case "yarn":
            return keys | _yarn_keys(rope), []
        case "llama3":
            divisors = _llama3_divisors(rope, base, rotated)
            return keys, [PlannedTensor("rope_freqs.weight", divisors.shape, lambda start, stop: divisors[start:stop])]
        case other:
            raise unsupported(config.path, f"the RoPE scaling {other!r}")


def _original_context(rope: Settings) -> int:
    return rope.size("original_max_position_embeddings", rope.size("max_position_embeddings"))


def _yarn_keys(rope: Settings) -> Keys:
    if "mscale" in rope.values and "mscale_all_dim" in rope.values:
        raise unsupported(rope.path, "YaRN with mscale")
    if not rope.get("truncate", bool, True):
        raise unsupported(rope.path, "YaRN with truncate off")
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope.positive("factor"),
        "rope.scaling.original_context_length": _original_context(rope),
    } | {f"rope.scaling.{key}": rope.positive(option) for option, key in _YARN_OPTIONS.items() if option in rope.values}


def _llama3_divisors(rope: Settings, base: float, head_size: int) -> NDArray[np.float32]:
    """[head_size / 2]: 1 for pairs that rotate often within the original context, `factor` for slow ones."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise damaged(rope.path, "high_freq_factor is not above low_freq_factor")
    rotations = _original_context(rope) * base ** (-np.arange(0, head_size, 2) / head_size) / (2 * np.pi)
    unscaled_share = np.clip((rotations - low) / (high - low), 0, 1)
    return np.asarray(1 / (unscaled_share + (1 - unscaled_share) / rope.positive("factor")), np.float32)
