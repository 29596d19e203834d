"""How each family's configuration and tensors are named in a GGUF file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from localspec.files.convert.plan import PlannedTensor, Weights
from localspec.files.convert.rope import convert_rope
from localspec.files.convert.settings import Keys, Settings, damaged, unsupported

_QKV = ("attn_q", "attn_k", "attn_v")
_FEED_FORWARD = ("ffn_gate", "ffn_up", "ffn_down")


@dataclass(frozen=True)
class Network:
    architecture: str
    keys: Keys  # without the architecture's prefix
    tensors: list[PlannedTensor]


def convert_network(config: Settings, weights: Weights) -> Network:
    network = _FAMILIES[config.get("model_type", str)](config, weights)
    weights.require_all_taken()
    return network


def require_known_family(config: Settings) -> None:
    """Needs only config.json, so it can be asked before any weights are fetched."""
    model_type = config.get("model_type", str)
    if model_type not in _FAMILIES:
        raise unsupported(config.path, f"the model_type {model_type!r} (known: {', '.join(_FAMILIES)})")
    if "quantization_config" in config.values:
        raise unsupported(config.path, "weights that are already quantized (quantization_config)")


def _llama(config: Settings, weights: Weights) -> Network:
    attention = (*_QKV, "attn_output") if config.get("attention_bias", bool, False) else ()
    feed_forward = _FEED_FORWARD if config.get("mlp_bias", bool, False) else ()
    return _dense("llama", config, weights, biased=attention + feed_forward, pair_neighbours=True)


def _qwen2(config: Settings, weights: Weights) -> Network:
    return _dense("qwen2", config, weights, biased=_QKV)


def _qwen3(config: Settings, weights: Weights) -> Network:
    if config.get("attention_bias", bool, False):
        raise unsupported(config.path, "attention_bias in a qwen3 model")
    return _dense("qwen3", config, weights, head_norms=True)


_FAMILIES: dict[str, Callable[[Settings, Weights], Network]] = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def _dense(
    architecture: str,
    config: Settings,
    weights: Weights,
    *,
    biased: tuple[str, ...] = (),
    head_norms: bool = False,
    pair_neighbours: bool = False,
) -> Network:
    """Attention and SwiGLU in every layer."""
    _require_full_attention(config)
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise unsupported(config.path, f"the activation {activation!r}")
    width, hidden = config.size("hidden_size"), config.size("intermediate_size")
    layers, heads = config.size("num_hidden_layers"), config.size("num_attention_heads")
    kv_heads, head_size = config.size("num_key_value_heads", heads), config.size("head_dim", width // heads)
    if head_size % 2 or heads % kv_heads:
        raise damaged(config.path, f"it has {heads} heads of size {head_size} on {kv_heads} key heads")

    layer = {  # GGUF name: (the checkpoint's name, shape)
        "attn_norm": ("input_layernorm", (width,)),
        "attn_q": ("self_attn.q_proj", (heads * head_size, width)),
        "attn_k": ("self_attn.k_proj", (kv_heads * head_size, width)),
        "attn_v": ("self_attn.v_proj", (kv_heads * head_size, width)),
        "attn_output": ("self_attn.o_proj", (width, heads * head_size)),
        "ffn_norm": ("post_attention_layernorm", (width,)),
        "ffn_gate": ("mlp.gate_proj", (hidden, width)),
        "ffn_up": ("mlp.up_proj", (hidden, width)),
        "ffn_down": ("mlp.down_proj", (width, hidden)),
    }
    if head_norms:
        layer["attn_q_norm"] = ("self_attn.q_norm", (head_size,))
        layer["attn_k_norm"] = ("self_attn.k_norm", (head_size,))

    rope_keys, tensors = convert_rope(config, head_size)
    tensors += _embedding_and_head(config, weights)
    for index in range(layers):
        for name, (stored_name, shape) in layer.items():
            source, target = f"model.layers.{index}.{stored_name}", f"blk.{index}.{name}"
            parts = [weights.take(f"{source}.weight", f"{target}.weight", shape)]
            if name in biased:
                parts.append(weights.take(f"{source}.bias", f"{target}.bias", shape[:1]))
            if pair_neighbours and name in ("attn_q", "attn_k"):
                parts = [_interleave_halves(part, head_size) for part in parts]
            tensors += parts

    keys: Keys = {
        "block_count": layers,
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": hidden,
        "vocab_size": config.size("vocab_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps", 1e-6),
    }
    return Network(architecture, keys | rope_keys, tensors)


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


def _embedding_and_head(config: Settings, weights: Weights) -> Iterator[PlannedTensor]:
    shape = (config.size("vocab_size"), config.size("hidden_size"))
    embedding = weights.take("model.embed_tokens.weight", "token_embd.weight", shape)
    yield embedding
    yield weights.take("model.norm.weight", "output_norm.weight", shape[1:])
    tied = config.get("tie_word_embeddings", bool, False)
    if not tied or "lm_head.weight" in weights:
        head = weights.take("lm_head.weight", "output.weight", shape)
        # Some tied checkpoints store the table twice. A GGUF marks a tied head by leaving it out.
        if not (tied and all(np.array_equal(head.read(*rows), embedding.read(*rows)) for rows in head.chunks())):
            yield head


def _interleave_halves(tensor: PlannedTensor, head_size: int) -> PlannedTensor:
    """RoPE turns rows (i, i + head_size / 2) of a head in the checkpoint, and rows (2i, 2i + 1) in a llama GGUF."""

    def read(start: int, stop: int) -> NDArray[np.float32]:
        rows = tensor.read(start, stop)
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    return replace(tensor, read=read, row_group=head_size)
