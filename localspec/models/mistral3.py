"""mistral3: Llama's layers, whose attention sharpens with each multiple of the context that it was first trained on."""

from localspec.models.decoder import Decoder
from localspec.models.rotary import original_context
from localspec.models.transformer import transformer
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout


def mistral3(weights: Weights, layout: CacheLayout) -> Decoder:
    scale, length = weights.optional_amount("attention.temperature_scale"), original_context(weights)
    return transformer(weights, layout, neighbours=True, temperature_scale=scale, temperature_length=length)
