"""gpt-oss: attention with sinks, in a sliding window in every other layer, and experts with a clamped SwiGLU."""

from localspec.models.blocks import Attention, Experts, Sizes
from localspec.models.decoder import Decoder, Layer
from localspec.models.rotary import Rotary
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import Activation

CLAMPED_SWIGLU = Activation(linear=1.702, limit=7.0, offset=1.0)


def gpt_oss(weights: Weights, layout: CacheLayout) -> Decoder:
    sizes = Sizes.read(weights)
    # The model was trained with YaRN's ramp unrounded, which a GGUF does not say.
    rotary = Rotary.read(weights, sizes.head_size, truncate=False)
    layers: list[Layer] = []
    for index in range(weights.size("block_count")):
        block, window = f"blk.{index}", 0 if index % 2 else weights.size("attention.sliding_window")
        sinks = weights.vector(f"{block}.attn_sinks.weight", sizes.heads)
        attention = Attention(weights, block, sizes, sizes.cache(layout, window), rotary, window=window, sinks=sinks)
        norm = weights.norm(f"{block}.post_attention_norm", sizes.width)
        layers.append((attention, Experts(weights, block, norm, activation=CLAMPED_SWIGLU)))
    return Decoder(weights, layers)
