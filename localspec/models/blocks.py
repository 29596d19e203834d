"""The parts that families share. Each reads its weights when it is made, and records its ops when it is called.

A block adds its output to its input, unless it is called without `residual`.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from localspec.models.rotary import Rotary
from localspec.models.weights import MAX_EXPERT_HIDDEN, MAX_HEADS, Weights
from localspec.program.cache_layout import CacheLayout
from localspec.program.operands import (
    HEAD_PART,
    MAX_EXPERTS,
    MAX_EXPERTS_USED,
    MAX_HEAD_SIZE,
    SILU,
    Activation,
    KVLayer,
    Matrix,
    RMSNorm,
    Selection,
    Tensor,
)
from localspec.program.parallel.sharding import Sharding
from localspec.program.recorder import Recorder


class Block(Protocol):
    def __call__(self, p: Recorder, x: Tensor, *, residual: bool = True) -> Tensor: ...


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def read(cls, weights: Weights, layer: int | None = None, *, swa: bool = False) -> Self:
        """`swa` takes the head size that windowed layers have to themselves."""
        width, heads = (
            weights.size("embedding_length"),
            weights.size("attention.head_count", most=MAX_HEADS, layer=layer),
        )
        kv_heads = weights.size("attention.head_count_kv", heads, layer=layer)
        head_size = weights.size("attention.key_length" + "_swa" * swa, width // heads)
        if heads % kv_heads:
            raise weights.refusal(f"has {heads} query heads, which its {kv_heads} key heads cannot share evenly")
        if weights.size("attention.value_length" + "_swa" * swa, head_size) != head_size:
            raise weights.refusal("has keys and values of different sizes, which localspec does not implement")
        if head_size != MAX_HEAD_SIZE and (head_size % 16 or head_size > HEAD_PART):
            raise weights.refusal(
                f"has heads of size {head_size}, not a multiple of 16 up to {HEAD_PART}, or {MAX_HEAD_SIZE}"
            )
        return cls(width, heads, kv_heads, head_size)

    def cache(self, layout: CacheLayout, window: int = 0) -> KVLayer:
        return layout.add_layer(self.kv_heads, self.head_size, window)


class Attention:
    """`projected` names the projections that it has: without v its keys are its values, and without k it borrows the
    cache. `options` are those of ops.Attend."""

    def __init__(
        self,
        weights: Weights,
        block: str,
        sizes: Sizes,
        cache: KVLayer,
        rotary: Rotary,
        *,
        normed: bool = True,
        head_norms: bool = False,
        value_norm: RMSNorm | None = None,
        projected: str = "qkv",
        **options: Any,
    ) -> None:
        width, queries, keys = sizes.width, sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        self.heads, self.cache, self.rotary, self.borrowed = sizes.heads, cache, rotary, "k" not in projected
        self.norm = weights.norm(f"{block}.attn_norm", width) if normed else None
        outputs = {"q": queries * (1 + options.get("gated", False)), "k": keys, "v": keys}
        parts = {f"{block}.attn_{name}": outputs[name] for name in projected}
        self.qkv = weights.stacked(f"{block}.attn_qkv", parts, width)
        self.q_norm, self.k_norm = (
            weights.norm(f"{block}.attn_{name}_norm", sizes.head_size) if head_norms and name in projected else None
            for name in "qk"
        )
        self.output = weights.matrix(f"{block}.attn_output", width, queries)
        sections, group = tuple(each // sizes.kv_heads for each in parts.values()), sizes.heads // sizes.kv_heads
        self.sharding = Sharding("KV heads", sizes.kv_heads, sections, queries=group, replicated=len(sections) - 1)
        self._writing: dict[str, Any] = {"value_norm": value_norm, "keys_as_values": "v" not in projected}
        self._options = options | {"borrowed": self.borrowed}

    def __call__(self, p: Recorder, x: Tensor, *, residual: bool = True) -> Tensor:
        return p.project(self.mix(p, x, self.norm), self.output, add_to=x if residual else None)

    def mix(self, p: Recorder, x: Tensor, norm: RMSNorm | None, selection: Selection | None = None) -> Tensor:
        rope, qkv = self.rotary.record(p), p.project(x, self.qkv, norm=norm, sharding=self.sharding)
        if not self.borrowed:
            p.write_kv(qkv, self.cache, rope, norm=self.k_norm, **self._writing)
        return p.attend(qkv, self.heads, self.cache, rope, norm=self.q_norm, selection=selection, **self._options)

    def write_kv_only(self, p: Recorder, x: Tensor, norm: RMSNorm | None) -> None:
        """Caches the keys and values of norm(x), with no queries unless the file has fused them in."""
        sharding = self.sharding if len(self.qkv) == 1 else replace(self.sharding, sections=self.sharding.sections[1:])
        rope, kv = self.rotary.record(p), p.project(x, self.qkv[1:] or self.qkv, norm=norm, sharding=sharding)
        p.write_kv(kv, self.cache, rope, norm=self.k_norm, **self._writing)


class FeedForward:
    def __init__(
        self,
        weights: Weights,
        block: str,
        norm: RMSNorm | None,
        hidden: int,
        suffix: str = "",
        activation: Activation = SILU,
    ) -> None:
        width = weights.size("embedding_length")
        self.norm, self.activation = norm, activation
        self.gate = weights.matrix(f"{block}.ffn_gate{suffix}", hidden, width)
        self.up = weights.matrix(f"{block}.ffn_up{suffix}", hidden, width)
        self.down = weights.matrix(f"{block}.ffn_down{suffix}", width, hidden)

    def __call__(self, p: Recorder, x: Tensor, *, residual: bool = True) -> Tensor:
        return p.project(self.hidden(p, x, self.norm), self.down, add_to=x if residual else None)

    def hidden(self, p: Recorder, x: Tensor, norm: RMSNorm | None) -> Tensor:
        sharding = _by_input_blocks(self.down)
        return p.swiglu(x, self.gate, self.up, norm=norm, sharding=sharding, activation=self.activation)


class Experts:
    """`router` is for a family whose router has a norm of its own."""

    def __init__(
        self,
        weights: Weights,
        block: str,
        norm: RMSNorm | None,
        *,
        shared: bool = False,
        activation: Activation = SILU,
        router: tuple[Matrix, RMSNorm] | None = None,
    ) -> None:
        width, count = weights.size("embedding_length"), weights.size("expert_count", most=MAX_EXPERTS)
        key = "expert_feed_forward_length" if weights.count("expert_feed_forward_length") else "feed_forward_length"
        hidden = weights.size(key, most=MAX_EXPERT_HIDDEN)
        self.norm, self.activation = norm, activation
        self.used = weights.size("expert_used_count", most=min(count, MAX_EXPERTS_USED))
        routes, self.router_norm = router or (weights.matrix(f"{block}.ffn_gate_inp", count, width), norm)
        self.routers = [routes]
        if f"{block}.ffn_gate_up_exps.weight" in weights:
            both = weights.expert_matrix(f"{block}.ffn_gate_up_exps", count, 2 * hidden, width)
            self.gate, self.up = (both.picked(range(first, first + hidden)) for first in (0, hidden))
        else:
            self.gate = weights.expert_matrix(f"{block}.ffn_gate_exps", count, hidden, width)
            up = weights.expert_matrix(f"{block}.ffn_up_exps", count, hidden, width)
            self.up = replace(up, rotation=self.gate.rotation)
        self.down = weights.expert_matrix(f"{block}.ffn_down_exps", count, width, hidden)
        self.shared = None
        if shared:
            self.shared = FeedForward(weights, block, norm, weights.size("expert_shared_feed_forward_length"), "_shexp")
            self.routers.append(weights.row(f"{block}.ffn_gate_inp_shexp", width))

    def __call__(self, p: Recorder, x: Tensor, *, residual: bool = True) -> Tensor:
        routes = p.project(x, self.routers, norm=self.router_norm, precise=True)
        return p.experts(
            x,
            routes,
            self.used,
            *(self.gate, self.up, self.down),
            norm=self.norm,
            shared=self.shared(p, x, residual=False) if self.shared else None,
            sharding=_by_input_blocks(self.down),
            activation=self.activation,
            residual=residual,
        )


def _by_input_blocks(down: Matrix) -> Sharding:
    return Sharding(f"quantization blocks in a row of {down.weight.name}", down.source.inputs, granule=down.block)


def feed_forward(weights: Weights, block: str, norm_name: str, *, shared_expert: bool = False) -> FeedForward | Experts:
    norm = weights.norm(f"{block}.{norm_name}", weights.size("embedding_length"))
    if weights.count("expert_count"):
        return Experts(weights, block, norm, shared=shared_expert)
    return FeedForward(weights, block, norm, weights.size("feed_forward_length"))
