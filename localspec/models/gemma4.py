"""gemma4: windowed and global attention with heads of two sizes, and a norm on each side of every block."""

import math
from collections.abc import Mapping

import numpy as np

from localspec.models.blocks import Attention, Experts, FeedForward, Sizes
from localspec.models.decoder import Decoder
from localspec.models.rotary import Rotary
from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import GELU, KVLayer, Matrix, Tensor
from localspec.program.recorder import Recorder


class GemmaLayer:
    """`caches` is the layout to add one to, or else those to borrow from, by window."""

    def __init__(self, weights: Weights, index: int, window: int, caches: CacheLayout | Mapping[int, KVLayer]) -> None:
        block, sizes, self.window = f"blk.{index}", Sizes.read(weights, index, swa=window > 0), window
        if isinstance(caches, CacheLayout):
            has_values = any(f"{block}.attn_{name}.weight" in weights for name in ("v", "qkv"))
            cache, projected = sizes.cache(caches, window), "qkv" if has_values else "qk"
        elif (lent := caches.get(window)) and (lent.heads, lent.head_size) == (sizes.kv_heads, sizes.head_size):
            cache, projected = lent, "q"
        else:
            raise weights.refusal("is the assistant of another model, with other heads or another window")
        self.attention = Attention(
            weights,
            block,
            sizes,
            cache,
            Rotary.read(weights, sizes.head_size, swa=window > 0),
            head_norms=True,
            value_norm=weights.norm_with(np.ones(sizes.head_size, np.float32)),
            projected=projected,
            window=window,
            gain=math.sqrt(sizes.head_size),  # the softmax's scale is 1
        )
        norm, hidden = weights.norm(f"{block}.ffn_norm", sizes.width), weights.size("feed_forward_length", layer=index)
        self.dense = FeedForward(weights, block, norm, hidden, activation=GELU)
        self.experts = _experts(weights, block, sizes.width) if f"{block}.ffn_gate_inp.weight" in weights else None
        stems = ["attention_norm", "ffw_norm", *["ffw_norm_1", "ffw_norm_2"] * bool(self.experts)]
        self.after = {stem: weights.norm(f"{block}.post_{stem}", sizes.width) for stem in stems}
        scale = f"{block}.layer_output_scale.weight"
        self.scale = float(weights.vector(scale, 1)[0]) if scale in weights else 1.0

    def attend(self, p: Recorder, x: Tensor) -> Tensor:
        return p.normalize(self.attention(p, x, residual=False), self.after["attention_norm"], add_to=x)

    def feed_forward(self, p: Recorder, x: Tensor) -> Tensor:
        y = self.dense(p, x, residual=False)
        if self.experts:
            y = p.normalize(y, self.after["ffw_norm_1"])
            y = p.normalize(self.experts(p, x, residual=False), self.after["ffw_norm_2"], add_to=y)
        return p.normalize(y, self.after["ffw_norm"], add_to=x, scale=self.scale)


def _experts(weights: Weights, block: str, width: int) -> Experts:
    """The router's `.scale` is the weight of its own norm."""
    router = Matrix(weights.tensor(f"{block}.ffn_gate_inp.weight", weights.size("expert_count"), width))
    router_norm = weights.norm_with(weights.vector(f"{block}.ffn_gate_inp.scale", width) / math.sqrt(width))
    norm = weights.norm(f"{block}.pre_ffw_norm_2", width)
    return Experts(weights, block, norm, activation=GELU, router=(router, router_norm))


def gemma_layers(weights: Weights, caches: CacheLayout | Mapping[int, KVLayer]) -> list[GemmaLayer]:
    windowed = weights.pattern("attention.sliding_window_pattern", weights.size("block_count"))
    if windowed is None:
        raise weights.refusal(f"lacks the key {weights.key('attention.sliding_window_pattern')}")
    window = weights.size("attention.sliding_window")
    return [GemmaLayer(weights, index, window * each, caches) for index, each in enumerate(windowed)]


class Gemma4(Decoder):
    def __init__(self, weights: Weights, layout: CacheLayout) -> None:
        if weights.count("attention.shared_kv_layers") or weights.count("embedding_length_per_layer_input"):
            raise weights.refusal(
                "is a Gemma 4 with per-layer embeddings or shared KV layers (E2B or E4B), which localspec does not "
                "implement"
            )
        layers = gemma_layers(weights, layout)
        self.last_caches = {layer.window: layer.attention.cache for layer in layers}  # which its assistant reads
        super().__init__(
            weights,
            [(layer.attend, layer.feed_forward) for layer in layers],
            embedding_scale=math.sqrt(weights.size("embedding_length")),
            softcap=weights.optional_amount("final_logit_softcapping"),
        )
