"""What the families have in common: the outer tensors, attention, SwiGLU and experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from localspec.gguf.convert.plan import PlannedTensor, Weights, stacked
from localspec.gguf.convert.settings import Keys, Settings, damaged, unsupported

Shape = tuple[int, ...]
Table = dict[str, tuple[str, Shape]]  # GGUF name: (the checkpoint's name, shape), both without ".weight"


@dataclass(frozen=True)
class Network:
    architecture: str
    keys: Keys  # without the architecture's prefix
    tensors: list[PlannedTensor]


@dataclass(frozen=True)
class Block:
    """One layer's tensors."""

    weights: Weights
    stored_prefix: str
    index: int

    def take(self, name: str, stored_name: str, shape: Shape) -> PlannedTensor:
        return self.weights.take(f"{self.stored_prefix}.{stored_name}", f"blk.{self.index}.{name}", shape)

    def take_weights(self, table: Table) -> list[PlannedTensor]:
        return [self.take(f"{name}.weight", f"{stored}.weight", shape) for name, (stored, shape) in table.items()]


@dataclass(frozen=True)
class Attention:
    width: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Settings) -> Self:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads, head_size = config.size("num_key_value_heads", heads), config.size("head_dim", width // heads)
        if head_size % 2 or heads % kv_heads:
            raise damaged(config.path, f"it has {heads} heads of size {head_size} on {kv_heads} key heads")
        return cls(width, heads, kv_heads, head_size)

    def table(self, *, head_norms: bool, gated: bool = False) -> Table:
        inner, kv_shape = self.heads * self.head_size, (self.kv_heads * self.head_size, self.width)
        table: Table = {
            "attn_q": ("self_attn.q_proj", (2 * inner if gated else inner, self.width)),
            "attn_k": ("self_attn.k_proj", kv_shape),
            "attn_v": ("self_attn.v_proj", kv_shape),
            "attn_output": ("self_attn.o_proj", (self.width, inner)),
        }
        if head_norms:
            table["attn_q_norm"] = ("self_attn.q_norm", (self.head_size,))
            table["attn_k_norm"] = ("self_attn.k_norm", (self.head_size,))
        return table


def swiglu_table(width: int, hidden: int, stored_prefix: str = "mlp", suffix: str = "") -> Table:
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{role}{suffix}": (f"{stored_prefix}.{role}_proj", shape) for role, shape in shapes.items()}


@dataclass(frozen=True)
class Experts:
    width: int
    hidden: int
    count: int
    used: int
    # In a layer of the checkpoint:
    router: ClassVar[str] = "mlp.gate.weight"
    gate_up: ClassVar[str] = "mlp.experts.gate_up_proj"
    down: ClassVar[str] = "mlp.experts.down_proj"

    @classmethod
    def of(cls, config: Settings, hidden: str = "moe_intermediate_size") -> Self:
        count = config.size("num_local_experts" if "num_local_experts" in config.values else "num_experts")
        if (used := config.size("num_experts_per_tok")) > count:
            raise damaged(config.path, f"it picks {used} of {count} experts")
        if config.get("mlp_only_layers", list, []) or config.size("decoder_sparse_step", 1) != 1:
            raise unsupported(config.path, "layers without experts (mlp_only_layers or decoder_sparse_step)")
        return cls(config.size("hidden_size"), config.size(hidden), count, used)

    def keys(self) -> Keys:
        return {"expert_count": self.count, "expert_used_count": self.used, "expert_feed_forward_length": self.hidden}

    def take(self, block: Block) -> list[PlannedTensor]:
        """A checkpoint may store one layer's experts fused and another's one by one."""
        router = block.take("ffn_gate_inp.weight", self.router, (self.count, self.width))
        fused = f"{block.stored_prefix}.{self.gate_up}" in block.weights
        return [replace(router, keep_f32=True), *(self._fused(block) if fused else self._one_by_one(block))]

    def _fused(self, block: Block) -> list[PlannedTensor]:
        def half(role: str, rows: slice) -> PlannedTensor:
            part = both.mapped(lambda experts: experts[:, rows], (self.count, self.hidden, self.width))
            return replace(part, name=f"blk.{block.index}.ffn_{role}_exps.weight")

        both = block.take("ffn_gate_up_exps", self.gate_up, (self.count, 2 * self.hidden, self.width))
        down = block.take("ffn_down_exps.weight", self.down, (self.count, self.width, self.hidden))
        return [half("gate", slice(self.hidden)), half("up", slice(self.hidden, None)), down]

    def _one_by_one(self, block: Block) -> list[PlannedTensor]:
        tables = (swiglu_table(self.width, self.hidden, f"mlp.experts.{each}", "_exps") for each in range(self.count))
        return [stacked(matrices) for matrices in zip(*map(block.take_weights, tables), strict=True)]


def embedding_and_head(config: Settings, weights: Weights, stored_prefix: str = "model") -> Iterator[PlannedTensor]:
    shape = (config.size("vocab_size"), config.size("hidden_size"))
    embedding = weights.take(f"{stored_prefix}.embed_tokens.weight", "token_embd.weight", shape)
    yield embedding
    yield weights.take(f"{stored_prefix}.norm.weight", "output_norm.weight", shape[1:])
    tied = config.get("tie_word_embeddings", bool, False)
    if not tied or "lm_head.weight" in weights:
        head = weights.take("lm_head.weight", "output.weight", shape)
        # Some tied checkpoints store the table twice. A GGUF marks a tied head by leaving it out.
        if not (tied and all(np.array_equal(head.read(*rows), embedding.read(*rows)) for rows in head.chunks())):
            yield head
