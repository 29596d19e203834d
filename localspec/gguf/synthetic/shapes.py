"""The keys and tensor shapes of a `qwen35` model, its DFlash2 drafter, and a `qwen4exp` model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from localspec.gguf.convert.hybrid import DeltaNet
from localspec.gguf.convert.parts import Attention, Table, swiglu_table
from localspec.gguf.rotations import rotation_shapes

Shapes = dict[str, tuple[int, ...]]

PAROQUANT_ROLES = (
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_output",
    "attn_qkv",
    "attn_gate",
    "ssm_out",
    "ffn_gate",
    "ffn_up",
    "ffn_down",
)
_ATTENTION_INTERVAL = 4
_HEAD_SIZE = 256
_DELTA_HEAD_SIZE = 128
_CONV_KERNEL = 4


@dataclass(frozen=True)
class Hybrid:
    layers: int  # without the MTP block
    width: int
    hidden: int
    heads: int
    kv_heads: int
    key_heads: int  # DeltaNet's
    value_heads: int
    vocabulary: int
    mtp: bool = True
    tied: bool = False
    rotated: bool = False  # by ParoQuant

    architecture = "qwen35"

    def keys(self) -> dict[str, Any]:
        keys = _shared_keys(self.layers + self.mtp, self, self.heads, self.kv_heads, _HEAD_SIZE) | {
            "full_attention_interval": _ATTENTION_INTERVAL,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            **DeltaNet(self.width, self.key_heads, self.value_heads, _DELTA_HEAD_SIZE, _CONV_KERNEL).keys(),
        }
        return keys | {"nextn_predict_layers": 1} if self.mtp else keys

    def shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {"token_embd.weight": (self.vocabulary, width), "output_norm.weight": (width,)}
        if not self.tied:
            shapes["output.weight"] = (self.vocabulary, width)
        attention = _shapes(Attention(width, self.heads, self.kv_heads, _HEAD_SIZE).table(head_norms=True, gated=True))
        rest: Shapes = {"attn_norm.weight": (width,), "post_attention_norm.weight": (width,)}
        rest |= _shapes(swiglu_table(width, self.hidden))
        for index in range(self.layers):
            shapes |= _block(index, (self._delta_net() if (index + 1) % _ATTENTION_INTERVAL else attention) | rest)
        if self.mtp:
            head: Shapes = {f"nextn.{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head_norm")}
            shapes |= _block(self.layers, attention | rest | head | {"nextn.eh_proj.weight": (width, 2 * width)})
        for name, shape in list(shapes.items()) if self.rotated else ():
            if (stem := name.removesuffix(".weight")).endswith(PAROQUANT_ROLES):
                shapes |= rotation_shapes(stem, shape[-1])
        return shapes

    def _delta_net(self) -> Shapes:
        inner = self.value_heads * _DELTA_HEAD_SIZE
        channels = inner + 2 * self.key_heads * _DELTA_HEAD_SIZE
        return {
            "attn_qkv.weight": (channels, self.width),
            "attn_gate.weight": (inner, self.width),
            "ssm_alpha.weight": (self.value_heads, self.width),
            "ssm_beta.weight": (self.value_heads, self.width),
            "ssm_a": (self.value_heads,),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_conv1d.weight": (channels, _CONV_KERNEL),
            "ssm_norm.weight": (_DELTA_HEAD_SIZE,),
            "ssm_out.weight": (self.width, inner),
        }


@dataclass(frozen=True)
class FlashNext(Hybrid):
    """`hidden` is that of each expert, and of the shared one."""

    experts: int = 512
    used: int = 10
    ngram_rows: int = 20_000_096  # of each head

    architecture = "qwen4exp"
    _STREAMS, _RANK, _INDEX_HEADS, _INDEX_SIZE, _NGRAM_HEADS, _NGRAM_LAYER = 4, 320, 4, 128, 16, 1

    def keys(self) -> dict[str, Any]:
        sparse = [(index + 1) % _ATTENTION_INTERVAL == 0 for index in range(self.layers)] + [True] * self.mtp
        return super().keys() | {
            "expert_count": self.experts,
            "expert_used_count": self.used,
            "expert_feed_forward_length": self.hidden,
            "expert_shared_feed_forward_length": self.hidden,
            "hyper_connection.count": self._STREAMS,
            "hyper_connection.low_rank": self._RANK,
            "attention.indexer.head_count": self._INDEX_HEADS,
            "attention.indexer.key_length": self._INDEX_SIZE,
            "attention.indexer.top_k": 2048,
            "attention.compress_ratios": [4 * each for each in sparse],
            "embedding_length_per_layer_input": self.width // self._NGRAM_HEADS,
            "ple.layers": [self._NGRAM_LAYER],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": self._NGRAM_HEADS // 2,
            "ple.conv_kernel": _CONV_KERNEL,
            "ple.eos_token_id": 0,
            "ple.layer_multipliers": np.array([3**28, 5**19, 7**16], np.uint64),
            "ple.head_offsets": np.arange(self._NGRAM_HEADS, dtype=np.uint64) * self.ngram_rows,
            "ple.head_vocab_sizes": self.ngram_rows - np.arange(self._NGRAM_HEADS, dtype=np.uint64),
        }

    def shapes(self) -> Shapes:
        width, wide = self.width, self._STREAMS * self.width
        shapes: Shapes = dict.fromkeys(("token_embd.weight", "output.weight"), (self.vocabulary, width))
        shapes["per_layer_token_embd.weight"] = self._NGRAM_HEADS * self.ngram_rows, width // self._NGRAM_HEADS
        shapes |= self._mixer("output_hc")
        attention = _shapes(Attention(width, self.heads, self.kv_heads, _HEAD_SIZE).table(head_norms=True, gated=True))
        for name, heads in (("q", self._INDEX_HEADS), ("k", 1)):
            attention[f"indexer.{name}_proj.weight"] = heads * self._INDEX_SIZE, width
            attention[f"indexer.{name}_norm.weight"] = (self._INDEX_SIZE,)
        rest = _shapes(swiglu_table(width, self.hidden, suffix="_shexp"))
        rest |= {
            name: (self.experts, *shape)
            for name, shape in _shapes(swiglu_table(width, self.hidden, suffix="_exps")).items()
        }
        rest |= {"ffn_gate_inp.weight": (self.experts, width), "ffn_gate_inp_shexp.weight": (width,)}
        for stem in ("hc_attn", "hc_ffn"):
            rest |= self._mixer(stem) | {f"{stem}_inject.weight": (self._STREAMS, wide)}
        for index in range(self.layers):
            shapes |= _block(index, (self._delta_net() if (index + 1) % _ATTENTION_INTERVAL else attention) | rest)
        ngrams: Shapes = {f"ple_norm_{name}.weight": (wide,) for name in ("key", "query", "conv")}
        ngrams |= {"ple_key.weight": (wide, width), "ple_value.weight": (width, width)}
        shapes |= _block(self._NGRAM_LAYER, ngrams | {"ple_conv1d.weight": (wide, _CONV_KERNEL)})
        if self.mtp:
            head = self._mixer("nextn.hc_head") | {"nextn.enorm.weight": (width,), "nextn.hnorm.weight": (wide,)}
            shapes |= _block(self.layers, attention | rest | head | {"nextn.eh_proj.weight": (width, 2 * width)})
        return shapes

    def _mixer(self, stem: str) -> Shapes:
        wide = self._STREAMS * self.width
        return {
            f"{stem}_norm.weight": (wide,),
            f"{stem}_down.weight": (self._RANK, wide),
            f"{stem}_up.weight": (wide, self._RANK),
        }


@dataclass(frozen=True)
class DFlash2:
    target: Hybrid
    target_layers: tuple[int, ...]
    layers: int
    heads: int
    kv_heads: int
    head_size: int = 128
    taps: int = 2
    group_size: int = 16
    selector_rank: int = 256

    architecture = "dflash"

    @property
    def vocabulary(self) -> int:
        return self.target.vocabulary

    def keys(self) -> dict[str, Any]:
        return _shared_keys(self.layers, self.target, self.heads, self.kv_heads, self.head_size) | {
            "rope.dimension_sections": [self.head_size // 2, 0, 0, 0],
            "block_size": 8,
            "target_layers": list(self.target_layers),
            "attention.sliding_window": 2048,
            "attention.sliding_window_pattern": [True] * self.layers,
            "attention.causal": False,
            "conv_kernel_size": self.taps,
            "conv_group_size": self.group_size,
            "selector_rank": self.selector_rank,
            "selector_top_k": 16,
        }

    def shapes(self) -> Shapes:
        width = self.target.width
        layer = _shapes(Attention(width, self.heads, self.kv_heads, self.head_size).table(head_norms=True))
        layer |= _shapes(swiglu_table(width, self.target.hidden))
        for sublayer in ("attn", "ffn"):
            layer[f"{sublayer}_norm.weight"] = (width,)
            layer[f"{sublayer}_conv_base"] = (2, self.taps, width)
            layer[f"{sublayer}_conv_proj.weight"] = (2 * self.taps * width // self.group_size, width)
        shapes: Shapes = {
            "fc.weight": (width, len(self.target_layers) * width),
            "enc.output_norm.weight": (width,),
            "output_norm.weight": (width,),
            "selector_predecessor.weight": (self.vocabulary, self.selector_rank),
            "selector_successor.weight": (self.vocabulary, self.selector_rank),
            "selector_hidden.weight": (self.selector_rank, width),
        }
        for index in range(self.layers):
            shapes |= _block(index, layer)
        return shapes


def _shared_keys(blocks: int, target: Hybrid, heads: int, kv_heads: int, head_size: int) -> dict[str, Any]:
    return {
        "block_count": blocks,
        "context_length": 262144,
        "embedding_length": target.width,
        "feed_forward_length": target.hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }


def _block(index: int, shapes: Shapes) -> Shapes:
    return {f"blk.{index}.{name}": shape for name, shape in shapes.items()}


def _shapes(table: Table) -> Shapes:
    return {f"{name}.weight": shape for name, (_, shape) in table.items()}
