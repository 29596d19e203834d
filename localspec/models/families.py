"""The architectures that localspec runs."""

from collections.abc import Callable
from functools import partial

from localspec.files.gguf_file import GgufFile
from localspec.models.decoder import Decoder
from localspec.models.transformer import transformer
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout

FAMILIES: dict[str, Callable[[Weights, CacheLayout], Decoder]] = {
    "llama": partial(transformer, neighbours=True),
    "qwen2": transformer,
    "qwen3": partial(transformer, head_norms=True),
}

# Keys that change the arithmetic in ways that no tensor would reveal.
_REFUSED_PREFIXES = {"prism.hadamard.": "holds rotated weights"}


def read_model(file: GgufFile, layout: CacheLayout) -> Decoder:
    weights = supported_weights(file)
    model = FAMILIES[weights.architecture](weights, layout)
    weights.refuse_unused()
    return model


def supported_weights(file: GgufFile) -> Weights:
    weights = Weights(file)
    if weights.architecture not in FAMILIES:
        raise weights.refusal(f"is a {weights.architecture!r} model, and localspec runs {', '.join(FAMILIES)}")
    for prefix, feature in _REFUSED_PREFIXES.items():
        if any(key.startswith(prefix) for key in file.metadata.keys()):  # noqa: SIM118 (not a dict)
            raise weights.refusal(f"{feature} ({prefix}*), which localspec does not implement")
    return weights
