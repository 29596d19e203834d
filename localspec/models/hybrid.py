"""qwen35 and qwen35moe: Gated DeltaNet in most layers, and gated attention in the others."""

import math
from collections.abc import Iterator

import numpy as np

from localspec.models.blocks import Attention, Experts, FeedForward, Sizes, feed_forward
from localspec.models.decoder import Decoder, Layer
from localspec.models.rotary import Rotary
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_DECODE_ROWS, MAX_DELTA_SIZE, MAX_REPLAY, MAX_TAPS, Recurrence, Tensor
from localspec.program.recorder import Recorder


class DeltaNet:
    def __init__(
        self, weights: Weights, block: str, layout: CacheLayout, *, normed: bool = True, sigmoid_gate: bool = False
    ) -> None:
        width = weights.size("embedding_length")
        key_heads, heads = weights.size("ssm.group_count"), weights.size("ssm.time_step_rank")
        size, taps = weights.size("ssm.state_size", most=MAX_DELTA_SIZE), weights.size("ssm.conv_kernel", most=MAX_TAPS)
        values, channels = heads * size, (2 * key_heads + heads) * size
        if heads % key_heads or size % 32 or weights.size("ssm.inner_size") != values:
            raise weights.refusal(
                f"has {key_heads} key heads and {heads} value heads of size {size} in its DeltaNet layers. Their size "
                "must be a multiple of 32, the same for both, and the value heads must share the key heads evenly"
            )
        self.norm = weights.norm(f"{block}.attn_norm", width) if normed else None
        mixed, gates = {"attn_qkv": channels, "attn_gate": values}, {"ssm_beta": heads, "ssm_alpha": heads}
        self.inputs = [
            matrix
            for fused, parts in (("attn_qkv_gate", mixed), ("ssm_beta_alpha", gates))
            for matrix in weights.stacked(f"{block}.{fused}", {f"{block}.{k}": n for k, n in parts.items()}, width)
        ]
        self.output = weights.matrix(f"{block}.ssm_out", width, values)
        self.recurrence = Recurrence(
            key_heads=key_heads,
            value_heads=heads,
            size=size,
            convolution=np.ascontiguousarray(weights.vector(f"{block}.ssm_conv1d.weight", channels, taps).T),
            decay_rates=weights.vector(f"{block}.ssm_a", heads),
            decay_bias=weights.vector(f"{block}.ssm_dt.bias", heads),
            norm=weights.norm(f"{block}.ssm_norm", size),
            state=layout.add_state("recurrent state", heads, size * size),
            # A pass reads the convolution's history and the replayed positions while it records its own.
            records=layout.add_ring(
                "records", taps - 1 + MAX_REPLAY + MAX_DECODE_ROWS, channels + 2 * heads, tail=taps - 1
            ),
            sigmoid_gate=sigmoid_gate,
            granule=math.lcm(size, self.output.block) // size,
        )
        self.sharding = self.recurrence.sharding([size, size], [size, size, 1, 1])  # q, k; v, z, beta, alpha

    def __call__(self, p: Recorder, x: Tensor, *, residual: bool = True) -> Tensor:
        inputs = p.project(x, self.inputs, norm=self.norm, sharding=self.sharding)
        return p.project(p.delta_rule(inputs, self.recurrence), self.output, add_to=x if residual else None)


def trunk_depth(weights: Weights) -> int:
    """The layers before the MTP block, which block_count includes."""
    depth = weights.size("block_count") - weights.count("nextn_predict_layers")
    if depth < 1:
        raise weights.refusal("has more MTP blocks than layers, which is impossible")
    return depth


def recurrent_layers(weights: Weights) -> Iterator[bool]:
    """Whether each layer of the trunk is a DeltaNet."""
    interval = weights.size("full_attention_interval", 4)
    listed = weights.pattern("attention.recurrent_layers", weights.size("block_count"))
    return (listed[index] if listed else (index + 1) % interval > 0 for index in range(trunk_depth(weights)))


def gated_attention(weights: Weights, block: str, layout: CacheLayout, *, normed: bool = True) -> Attention:
    sizes = Sizes.read(weights)
    cache, rotary = sizes.cache(layout), Rotary.read(weights, sizes.head_size)
    return Attention(weights, block, sizes, cache, rotary, normed=normed, head_norms=True, gated=True)


def attention_layer(weights: Weights, block: str, layout: CacheLayout) -> tuple[Attention, FeedForward | Experts]:
    return gated_attention(weights, block, layout), _feed_forward(weights, block)


def hybrid(weights: Weights, layout: CacheLayout) -> Decoder:
    weights.refuse_keys([weights.key("attention.indexer.")], "uses sparse attention")
    layers: list[Layer] = []
    for index, recurrent in enumerate(recurrent_layers(weights)):
        block = f"blk.{index}"
        if recurrent:
            layers.append((DeltaNet(weights, block, layout), _feed_forward(weights, block)))
        else:
            layers.append(attention_layer(weights, block, layout))
    return Decoder(weights, layers)


def _feed_forward(weights: Weights, block: str) -> FeedForward | Experts:
    return feed_forward(weights, block, "post_attention_norm", shared_expert=True)
