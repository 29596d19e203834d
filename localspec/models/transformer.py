"""llama, qwen2, qwen3 and qwen3moe: attention and a feed-forward block in every layer."""

from localspec.models.blocks import Attention, Sizes, feed_forward
from localspec.models.decoder import Decoder
from localspec.models.rotary import Rotary
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout


def transformer(
    weights: Weights, layout: CacheLayout, *, neighbours: bool = False, head_norms: bool = False
) -> Decoder:
    sizes = Sizes.read(weights)
    layers = [
        (
            Attention(weights, f"blk.{index}", sizes, layout, head_norms=head_norms),
            feed_forward(weights, f"blk.{index}", "ffn_norm"),
        )
        for index in range(weights.size("block_count"))
    ]
    return Decoder(weights, Rotary.read(weights, sizes.head_size, neighbours=neighbours), layers)
