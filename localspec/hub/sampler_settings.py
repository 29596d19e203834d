"""The sampler's settings and their ranges, wherever one is given: in a file, the catalogue, the chat or a request."""

from dataclasses import dataclass

LARGEST_COUNT = 2**31 - 1
NO_SEED = -1  # as in llama.cpp


@dataclass(frozen=True)
class SamplerSetting:
    default: float  # llama.cpp's. An int marks a setting that takes whole numbers.
    low: float
    high: float
    file_key: str | None = None  # after general.sampling.

    @property
    def whole(self) -> bool:
        return isinstance(self.default, int)


SAMPLER_SETTINGS = {
    "temperature": SamplerSetting(0.8, 0, 100, "temp"),
    "top_p": SamplerSetting(0.95, 0, 1, "top_p"),
    "min_p": SamplerSetting(0.05, 0, 1, "min_p"),
    "repeat_penalty": SamplerSetting(1.0, 0.01, 100, "penalty_repeat"),
    "presence_penalty": SamplerSetting(0.0, -100, 100),
    "frequency_penalty": SamplerSetting(0.0, -100, 100),
    "top_k": SamplerSetting(40, 0, LARGEST_COUNT, "top_k"),
    "repeat_last_n": SamplerSetting(64, -1, LARGEST_COUNT, "penalty_last_n"),
    "seed": SamplerSetting(NO_SEED, NO_SEED, 2**64 - 1),
}


def missed_bound(value: float, low: float, high: float) -> str | None:
    """Such as "at most 1". None if the value is in range."""
    return None if low <= value <= high else f"at most {high}" if value > high else f"at least {low}"
