"""The parts that families share. Each reads its weights when it is made, and records its ops when it is called."""

from dataclasses import dataclass
from typing import Self

from localspec.models.weights import Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_HEAD_SIZE, Rope, Tensor
from localspec.program.recorder import Recorder


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    cache_heads: int
    head_size: int

    @classmethod
    def read(cls, weights: Weights) -> Self:
        width, heads = weights.size("embedding_length"), weights.size("attention.head_count")
        cache_heads = weights.size("attention.head_count_kv", heads)
        head_size = weights.size("attention.key_length", width // heads)
        if heads % cache_heads:
            raise weights.refusal(f"has {heads} query heads, which its {cache_heads} key heads cannot share evenly")
        if weights.size("attention.value_length", head_size) != head_size:
            raise weights.refusal("has keys and values of different sizes, which localspec does not implement")
        if head_size % 16 or head_size > MAX_HEAD_SIZE:
            raise weights.refusal(f"has heads of size {head_size}, not a multiple of 16 up to {MAX_HEAD_SIZE}")
        return cls(width, heads, cache_heads, head_size)


class Attention:
    def __init__(self, weights: Weights, block: str, sizes: Sizes, layout: CacheLayout, *, head_norms: bool) -> None:
        width, queries, keys = sizes.width, sizes.heads * sizes.head_size, sizes.cache_heads * sizes.head_size
        self.heads = sizes.heads
        self.norm = weights.norm(f"{block}.attn_norm", width)
        fused = f"{block}.attn_qkv.weight" in weights
        parts = {"attn_qkv": queries + 2 * keys} if fused else {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        self.qkv = [weights.matrix(f"{block}.{name}", outputs, width) for name, outputs in parts.items()]
        self.q_norm = weights.norm(f"{block}.attn_q_norm", sizes.head_size) if head_norms else None
        self.k_norm = weights.norm(f"{block}.attn_k_norm", sizes.head_size) if head_norms else None
        self.output = weights.matrix(f"{block}.attn_output", width, queries)
        self.cache = layout.add_layer(sizes.cache_heads, sizes.head_size)

    def __call__(self, p: Recorder, x: Tensor, rope: Rope) -> Tensor:
        qkv = p.project(x, self.qkv, norm=self.norm)
        p.remember(qkv, self.cache, rope, norm=self.k_norm)
        return p.project(p.attend(qkv, self.heads, self.cache, rope, norm=self.q_norm), self.output, add_to=x)


class FeedForward:
    def __init__(self, weights: Weights, block: str, width: int) -> None:
        hidden = weights.size("feed_forward_length")
        self.norm = weights.norm(f"{block}.ffn_norm", width)
        self.gate = weights.matrix(f"{block}.ffn_gate", hidden, width)
        self.up = weights.matrix(f"{block}.ffn_up", hidden, width)
        self.down = weights.matrix(f"{block}.ffn_down", width, hidden)

    def __call__(self, p: Recorder, x: Tensor) -> Tensor:
        return p.project(p.swiglu(x, self.gate, self.up, norm=self.norm), self.down, add_to=x)
