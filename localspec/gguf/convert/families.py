"""How each family's configuration and tensors are named in a GGUF file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from localspec.gguf.convert.granite import GraniteExperts, granite_scales
from localspec.gguf.convert.hybrid import convert_hybrid
from localspec.gguf.convert.paroquant import is_paroquant
from localspec.gguf.convert.parts import Attention, Block, Experts, Network, Table, embedding_and_head, swiglu_table
from localspec.gguf.convert.plan import PlannedTensor, Weights
from localspec.gguf.convert.rope import convert_rope
from localspec.gguf.convert.settings import Keys, Settings, unsupported

_QKV = ("attn_q", "attn_k", "attn_v")
_FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")


def language_model_config(config: Settings) -> Settings:
    """A multimodal checkpoint nests its language model's settings. Either level may say that the head is tied."""
    text = config.section("text_config")
    tied = any(source.get("tie_word_embeddings", bool, False) for source in (config, text))
    outer = {"model_type": config.get("model_type", str), "tie_word_embeddings": tied}
    return Settings(config.path, config.values | text.values | outer)


def convert_network(config: Settings, weights: Weights) -> Network:
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise unsupported(config.path, f"the activation {activation!r}")
    network = _FAMILIES[config.get("model_type", str)](config, weights)
    weights.require_all_taken()
    tensors = [each for tensor in network.tensors for each in (tensor, *tensor.rotation)]
    return replace(network, keys=_common_keys(config, Attention.of(config)) | network.keys, tensors=tensors)


def require_known_family(config: Settings) -> None:
    """Needs only config.json, so it can be asked before any weights are fetched."""
    model_type = config.get("model_type", str)
    if model_type not in _FAMILIES:
        raise unsupported(config.path, f"the model_type {model_type!r} (known: {', '.join(_FAMILIES)})")
    is_paroquant(language_model_config(config))


def _common_keys(config: Settings, attention: Attention) -> Keys:
    return {
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": attention.width,
        "vocab_size": config.size("vocab_size"),
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps", 1e-6),
    }


def _llama(config: Settings, weights: Weights) -> Network:
    attention = (*_QKV, "attn_output") if config.get("attention_bias", bool, False) else ()
    feed_forward = _FEED_FORWARD if config.get("mlp_bias", bool, False) else ()
    return _plain("llama", config, weights, biased=attention + feed_forward, interleaved_rope=True)


def _qwen3(config: Settings, weights: Weights, experts: Experts | None = None) -> Network:
    if config.get("attention_bias", bool, False):
        raise unsupported(config.path, "attention_bias in a qwen3 model")
    return _plain("qwen3moe" if experts else "qwen3", config, weights, head_norms=True, experts=experts)


def _qwen3_moe(config: Settings, weights: Weights) -> Network:
    if not config.get("norm_topk_prob", bool, False):  # a GGUF cannot say so
        raise unsupported(config.path, "expert weights that are not renormalised (norm_topk_prob off)")
    return _qwen3(config, weights, Experts.of(config))


def _granite_moe(config: Settings, weights: Weights) -> Network:
    if config.get("attention_bias", bool, False):
        raise unsupported(config.path, "attention_bias in a granitemoe model")
    experts = GraniteExperts.of(config, hidden="intermediate_size")
    network = _plain("granitemoe", config, weights, interleaved_rope=True, experts=experts)
    return replace(network, keys=network.keys | granite_scales(config))


def _plain(
    architecture: str,
    config: Settings,
    weights: Weights,
    *,
    biased: tuple[str, ...] = (),
    head_norms: bool = False,
    interleaved_rope: bool = False,
    experts: Experts | None = None,
) -> Network:
    """Attention in every layer, and then SwiGLU or experts."""
    _require_full_attention(config)
    attention, hidden = Attention.of(config), config.size("intermediate_size")
    layer: Table = {
        "attn_norm": ("input_layernorm", (attention.width,)),
        **attention.table(head_norms=head_norms),
        "ffn_norm": ("post_attention_layernorm", (attention.width,)),
        **({} if experts else swiglu_table(attention.width, hidden)),
    }

    rope_keys, tensors = convert_rope(config, attention.head_size)
    tensors += embedding_and_head(config, weights)
    for index in range(config.size("num_hidden_layers")):
        block = Block(weights, f"model.layers.{index}", index)
        for name, (stored_name, shape) in layer.items():
            parts = [block.take(f"{name}.weight", f"{stored_name}.weight", shape)]
            if name in biased:
                parts.append(block.take(f"{name}.bias", f"{stored_name}.bias", shape[:1]))
            if interleaved_rope and name in ("attn_q", "attn_k"):
                parts = [_interleave_halves(part, attention.head_size) for part in parts]
            tensors += parts
        if experts:
            tensors += experts.take(block)

    keys = {"feed_forward_length": hidden} | rope_keys
    return Network(architecture, keys | experts.keys() if experts else keys, tensors)


def _require_full_attention(config: Settings) -> None:
    context, layers = config.size("max_position_embeddings"), config.size("num_hidden_layers")
    if "layer_types" in config.values:
        windowed = any(kind != "full_attention" for kind in config.get("layer_types", list))
    elif config.get("model_type", str) == "mistral":
        windowed = True
    else:
        windowed = config.get("use_sliding_window", bool, False) and config.get("max_window_layers", int, 0) < layers
    # A window as long as the context never hides a token.
    if windowed and (window := config.get("sliding_window", int, context)) < context:
        raise unsupported(config.path, f"a sliding_window of {window} tokens")


def _interleave_halves(tensor: PlannedTensor, head_size: int) -> PlannedTensor:
    """RoPE pairs rows (i, i + head_size / 2) of a head in the checkpoint, and rows (2i, 2i + 1) in a llama GGUF."""

    def read(start: int, stop: int) -> NDArray[np.float32]:
        rows = tensor.read(start, stop)
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    return replace(tensor, read=read, row_group=head_size)


_FAMILIES: dict[str, Callable[[Settings, Weights], Network]] = {
    "granitemoe": _granite_moe,
    "llama": _llama,
    "mistral": _llama,
    "qwen2": partial(_plain, "qwen2", biased=_QKV),
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_5": partial(convert_hybrid, with_experts=False),
    "qwen3_5_text": partial(convert_hybrid, with_experts=False),
    "qwen3_5_moe": partial(convert_hybrid, with_experts=True),
    "qwen3_5_moe_text": partial(convert_hybrid, with_experts=True),
}
