"""granitemoe: Llama's layers with experts, and multipliers on the embedding, the scores, the blocks and the logits."""

import math

from localspec.models.blocks import Sizes
from localspec.models.decoder import Decoder
from localspec.models.transformer import plain_layers
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout


def granite(weights: Weights, layout: CacheLayout) -> Decoder:
    if not weights.metadata.flag(weights.key("rope.scaling.finetuned"), True):
        raise weights.refusal("is a Granite without RoPE, which localspec does not implement")
    gain = weights.optional_amount("attention.scale") * math.sqrt(Sizes.read(weights).head_size) or 1.0
    layers = plain_layers(weights, layout, neighbours=True, gain=gain)
    residual_scale = weights.optional_amount("residual_scale") or 1.0
    for attention, experts in layers:
        attention.output, experts.down = attention.output.times(residual_scale), experts.down.times(residual_scale)
    embedding_scale = weights.optional_amount("embedding_scale") or 1.0
    return Decoder(weights, layers, embedding_scale=embedding_scale, logit_scale=1 / weights.amount("logit_scale"))
