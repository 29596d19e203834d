"""llama, qwen2, qwen3 and qwen3moe: attention and a feed-forward block in every layer."""

from typing import Any

from localspec.models.blocks import Attention, Experts, FeedForward, Sizes, feed_forward
from localspec.models.decoder import Decoder
from localspec.models.rotary import Rotary
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout


def transformer(weights: Weights, layout: CacheLayout, **options: Any) -> Decoder:
    return Decoder(weights, plain_layers(weights, layout, **options))


def plain_layers(
    weights: Weights, layout: CacheLayout, *, neighbours: bool = False, **attention: Any
) -> list[tuple[Attention, FeedForward | Experts]]:
    sizes = Sizes.read(weights)
    rotary = Rotary.read(weights, sizes.head_size, neighbours=neighbours)
    return [
        (
            Attention(weights, f"blk.{index}", sizes, sizes.cache(layout), rotary, **attention),
            feed_forward(weights, f"blk.{index}", "ffn_norm"),
        )
        for index in range(weights.size("block_count"))
    ]
