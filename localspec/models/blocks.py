"""The parts that families share. Each reads its weights when it is made, and records its ops when it is called."""

from dataclasses import dataclass, replace
from typing import Self

from localspec.models.weights import MAX_EXPERT_HIDDEN, MAX_HEADS, Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import MAX_EXPERTS, MAX_EXPERTS_USED, MAX_HEAD_SIZE, Matrix, RMSNorm, Rope, Tensor
from localspec.program.parallel.sharding import Sharding
from localspec.program.recorder import Recorder


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def read(cls, weights: Weights) -> Self:
        width, heads = weights.size("embedding_length"), weights.size("attention.head_count", most=MAX_HEADS)
        kv_heads = weights.size("attention.head_count_kv", heads)
        head_size = weights.size("attention.key_length", width // heads)
        if heads % kv_heads:
            raise weights.refusal(f"has {heads} query heads, which its {kv_heads} key heads cannot share evenly")
        if weights.size("attention.value_length", head_size) != head_size:
            raise weights.refusal("has keys and values of different sizes, which localspec does not implement")
        if head_size % 16 or head_size > MAX_HEAD_SIZE:
            raise weights.refusal(f"has heads of size {head_size}, not a multiple of 16 up to {MAX_HEAD_SIZE}")
        return cls(width, heads, kv_heads, head_size)


class Attention:
    def __init__(
        self,
        weights: Weights,
        block: str,
        sizes: Sizes,
        layout: CacheLayout,
        *,
        head_norms: bool,
        gated: bool = False,
        causal: bool = True,
        window: int = 0,
    ) -> None:
        width, queries, keys = sizes.width, sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        self.heads, self.gated, self.causal, self.window = sizes.heads, gated, causal, window
        self.norm = weights.norm(f"{block}.attn_norm", width)
        parts = {f"{block}.attn_q": queries * (1 + gated), f"{block}.attn_k": keys, f"{block}.attn_v": keys}
        self.qkv = weights.stacked(f"{block}.attn_qkv", parts, width)
        self.q_norm = weights.norm(f"{block}.attn_q_norm", sizes.head_size) if head_norms else None
        self.k_norm = weights.norm(f"{block}.attn_k_norm", sizes.head_size) if head_norms else None
        self.output = weights.matrix(f"{block}.attn_output", width, queries)
        self.cache = layout.add_layer(sizes.kv_heads, sizes.head_size, window)
        self.sharding = Sharding("KV heads", sizes.kv_heads, tuple(each // sizes.kv_heads for each in parts.values()))

    def __call__(self, p: Recorder, x: Tensor, rope: Rope) -> Tensor:
        return p.project(self.mix(p, x, self.norm, rope), self.output, add_to=x)

    def mix(self, p: Recorder, x: Tensor, norm: RMSNorm | None, rope: Rope) -> Tensor:
        qkv = p.project(x, self.qkv, norm=norm, sharding=self.sharding)
        p.write_kv(qkv, self.cache, rope, norm=self.k_norm)
        return p.attend(
            qkv,
            self.heads,
            self.cache,
            rope,
            norm=self.q_norm,
            gated=self.gated,
            causal=self.causal,
            window=self.window,
        )

    def write_kv_only(self, p: Recorder, x: Tensor, norm: RMSNorm, rope: Rope) -> None:
        """Caches the keys and values of norm(x), with no queries unless the file has fused them in."""
        sharding = self.sharding if len(self.qkv) == 1 else replace(self.sharding, sections=self.sharding.sections[1:])
        p.write_kv(p.project(x, self.qkv[-2:], norm=norm, sharding=sharding), self.cache, rope, norm=self.k_norm)


class FeedForward:
    def __init__(self, weights: Weights, block: str, norm: RMSNorm, hidden: int, suffix: str = "") -> None:
        width = len(norm.weight)
        self.norm = norm
        self.gate = weights.matrix(f"{block}.ffn_gate{suffix}", hidden, width)
        self.up = weights.matrix(f"{block}.ffn_up{suffix}", hidden, width)
        self.down = weights.matrix(f"{block}.ffn_down{suffix}", width, hidden)

    def __call__(self, p: Recorder, x: Tensor, *, residual: bool = True) -> Tensor:
        return p.project(self.hidden(p, x, self.norm), self.down, add_to=x if residual else None)

    def hidden(self, p: Recorder, x: Tensor, norm: RMSNorm | None) -> Tensor:
        return p.swiglu(x, self.gate, self.up, norm=norm, sharding=_by_input_blocks(self.down))


class Experts:
    def __init__(self, weights: Weights, block: str, norm: RMSNorm, *, shared: bool) -> None:
        width, count = len(norm.weight), weights.size("expert_count", most=MAX_EXPERTS)
        key = "expert_feed_forward_length" if weights.count("expert_feed_forward_length") else "feed_forward_length"
        hidden = weights.size(key, most=MAX_EXPERT_HIDDEN)
        self.norm = norm
        self.used = weights.size("expert_used_count", most=min(count, MAX_EXPERTS_USED))
        self.routers = [weights.matrix(f"{block}.ffn_gate_inp", count, width)]
        if f"{block}.ffn_gate_up_exps.weight" in weights:
            both = weights.expert_matrix(f"{block}.ffn_gate_up_exps", count, 2 * hidden, width)
            self.gate, self.up = (replace(both, rows=range(first, first + hidden)) for first in (0, hidden))
        else:
            self.gate = weights.expert_matrix(f"{block}.ffn_gate_exps", count, hidden, width)
            self.up = weights.expert_matrix(f"{block}.ffn_up_exps", count, hidden, width)
        self.down = weights.expert_matrix(f"{block}.ffn_down_exps", count, width, hidden)
        self.shared = None
        if shared:
            self.shared = FeedForward(weights, block, norm, weights.size("expert_shared_feed_forward_length"), "_shexp")
            self.routers.append(weights.row(f"{block}.ffn_gate_inp_shexp", width))

    def __call__(self, p: Recorder, x: Tensor) -> Tensor:
        routes = p.project(x, self.routers, norm=self.norm, precise=True)
        shared = self.shared(p, x, residual=False) if self.shared else None
        matrices, sharding = (self.gate, self.up, self.down), _by_input_blocks(self.down)
        return p.experts(x, routes, self.used, *matrices, norm=self.norm, shared=shared, sharding=sharding)


def _by_input_blocks(down: Matrix) -> Sharding:
    return Sharding(f"quantization blocks in a row of {down.weight.name}", down.source.inputs, granule=down.block)


def feed_forward(weights: Weights, block: str, norm_name: str, *, shared_expert: bool = False) -> FeedForward | Experts:
    norm = weights.norm(f"{block}.{norm_name}", weights.size("embedding_length"))
    if weights.count("expert_count"):
        return Experts(weights, block, norm, shared=shared_expert)
    return FeedForward(weights, block, norm, weights.size("feed_forward_length"))
