"""GGUF files of the families that localspec does not convert, from transformers' modules in llama.cpp's layout."""

import re

import gguf
import numpy as np

from localspec.gguf.convert.settings import Settings
from localspec.gguf.convert.tokenizer import convert_tokenizer
from localspec.gguf.writer import padding, write_header

# In a layer: transformers' name, and the GGUF's. The first match wins.
_LAYER_NAMES = {
    r"self_attn\.indexer\.(q|k)_layernorm": r"indexer.\1_norm",
    r"self_attn\.(q|k|v)_proj": r"attn_\1",
    r"self_attn\.(q|k)_norm": r"attn_\1_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "post_attention_norm",
    r"pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    r"pre_feedforward_layernorm": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"layer_scalar": "layer_output_scale.weight",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.shared_expert\.(gate|up|down)_proj": r"ffn_\1_shexp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.router|mlp\.gate|router\.proj": "ffn_gate_inp",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"(?:mlp\.)?experts\.(gate_up|down)_proj_bias": r"ffn_\1_exps.bias",
    r"(?:mlp\.)?experts\.(gate_up|down)_proj": r"ffn_\1_exps.weight",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.out_proj": "ssm_out",
    r"linear_attn\.A_log": "ssm_a",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"linear_attn\.": "ssm_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.": "ple_",
    r"self_attn\.": "",
}
_OUTER_NAMES = {
    r"embed_tokens": "token_embd",
    r"norm": "output_norm",
    r"lm_head": "output",
    r"hyper_connection_mixer\.": "output_hc_",
    r"(pre|post)_projection": r"nextn.\1_projection",
}
_CONNECTION_NAMES = {"_hc_norm": "_norm", "input_mix_weight_": "", "block_inject_weight": "inject"}
_KEPT_IN_F32 = ("ffn_gate_inp", "conv1d", ".bias")


def _renamed(name, table):
    pattern = next(pattern for pattern in table if re.match(pattern, name))
    name = re.sub(f"^(?:{pattern})", table[pattern], name)
    for old, new in _CONNECTION_NAMES.items():
        name = name.replace(old, new, 1) if name != "output_hc_norm.weight" else name
    return name


def _tensors(model):
    tensors = {}
    for name, values in model.state_dict().items():
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        own = (
            f"blk.{layer[1]}.{_renamed(layer[2], _LAYER_NAMES)}"
            if layer
            else _renamed(name.removeprefix("model."), _OUTER_NAMES)
        )
        tensors[own] = values.numpy()
    if model.config.tie_word_embeddings:
        del tensors["output.weight"]
    return tensors


def _common_keys(config, head_size):
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }


def _plain_keys(config):
    rope = config.rope_parameters
    keys = _common_keys(config, config.head_dim) | {"attention.head_count_kv": config.num_key_value_heads}
    keys |= {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys |= {"rope.scaling.original_context_length": rope["original_max_position_embeddings"]}
    return keys


def _mistral3(model):
    config, tensors, rope = model.config, _tensors(model), model.config.rope_parameters
    for name in list(tensors):
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # RoPE pairs neighbours
            halves = tensors[name].reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            tensors[name] = halves.swapaxes(1, 2).reshape(tensors[name].shape)
        tensors[name.replace("post_attention_norm", "ffn_norm")] = tensors.pop(name)
    keys = _plain_keys(config) | {"feed_forward_length": config.intermediate_size}
    keys |= {"attention.temperature_scale": rope["llama_4_scaling_beta"], "rope.dimension_count": config.head_dim}
    return keys | {"rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"]}, tensors


def _gpt_oss(model):
    config, tensors = model.config, _tensors(model)
    for name in [name for name in tensors if "_exps" in name]:
        values = tensors.pop(name)
        values = values.swapaxes(1, 2) if name.endswith("weight") else values
        parts = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate_up" in name else {"down": values}
        tensors |= {re.sub("gate_up|down", role, name): part for role, part in parts.items()}
    keys = _plain_keys(config) | {"attention.sliding_window": config.sliding_window}
    keys |= dict.fromkeys(("feed_forward_length", "expert_feed_forward_length"), config.intermediate_size)
    return keys | {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}, tensors


def _gemma4(model):
    config, tensors = model.config.get_text_config(), _tensors(model)
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    layers = [config.per_layer_config[index] for index in range(len(windowed))]
    small, large = (layers[windowed.index(kind)].head_dim for kind in (True, False))
    tensors["rope_freqs.weight"] = np.where(np.arange(large // 2) < large // 8, 1, 1e30)
    keys = _common_keys(config, large) | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.freq_base": config.rope_parameters["full_attention"]["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        "rope.dimension_count": large,
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), small),
    }
    if config.final_logit_softcapping:
        keys["final_logit_softcapping"] = config.final_logit_softcapping
    if config.enable_moe_block:
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    return keys, tensors


def _gemma4_assistant(model):
    keys, tensors = _gemma4(model)
    keys |= {"embedding_length_out": model.config.backbone_hidden_size}
    return keys | dict.fromkeys(("nextn_predict_layers", "attention.shared_kv_layers"), keys["block_count"]), tensors


def _qwen4exp(model, mtp=None):
    """`mtp` is an MtpLayerHC."""
    config, tensors = model.config, _tensors(model)
    depth, key_heads, size = config.num_hidden_layers, config.linear_num_key_heads, config.linear_key_head_dim
    heads, sparse = config.linear_num_value_heads, [kind != "linear_attention" for kind in config.layer_types]
    if mtp:
        own = {name: values.numpy() for name, values in mtp.state_dict().items()}
        own["eh_proj.weight"] = np.hstack([own.pop("e_proj.weight"), own.pop("h_proj.weight")])
        for name, values in own.items():
            names = {r"hyper_connection_mixer\.": "nextn.hc_head_", "(?=enorm|hnorm|eh_proj)": "nextn."}
            in_block = name.removeprefix("mtp_block.")
            tensors[f"blk.{depth}.{_renamed(in_block, names if in_block == name else _LAYER_NAMES)}"] = values
    keys = _plain_keys(config) | {
        "block_count": depth + bool(mtp),
        "nextn_predict_layers": int(bool(mtp)),
        "rope.dimension_count": (turned := int(config.head_dim * config.rope_parameters["partial_rotary_factor"])),
        "rope.dimension_sections": [*(len(range(axis, turned // 2, 3)) for axis in range(3)), 0],
        "full_attention_interval": sparse.index(True) + 1,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.state_size": size,
        "ssm.inner_size": heads * size,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": [config.indexer_compress_ratio * each for each in sparse + [True] * bool(mtp)],
        "ple.layers": [layer := config.ple_layer_ids[0] - 1],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
    }
    stem = f"blk.{layer}.ple_ple_embedding"
    tensors["per_layer_token_embd.weight"] = table = tensors.pop(f"{stem}.ngram_embedding.weight")
    keys["embedding_length_per_layer_input"] = table.shape[1]
    for name in ("layer_multipliers", "head_offsets", "head_vocab_sizes"):
        keys[f"ple.{name}"] = tensors.pop(f"{stem}.{name.replace('head_', 'ngram_heads_')}").astype(np.uint64)

    def tiled(values, axis=0, skipped=0):
        """Value head j of a GGUF reads key head j % key_heads."""
        kept, moved = np.split(np.moveaxis(values, axis, 0), [skipped])
        moved = moved.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(moved.shape)
        return np.moveaxis(np.concatenate([kept, moved]), 0, axis)

    for name, values in list(tensors.items()):
        role = name.split(".", 2)[-1].removesuffix(".weight") if name.startswith("blk.") else name
        values = values.squeeze() if "conv1d" in role or role == "ffn_gate_inp_shexp" else values
        if role in ("attn_qkv", "ssm_conv1d"):
            values = tiled(values, skipped=2 * key_heads * size)
        elif role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt.bias", "ssm_a", "ssm_out"):
            values = tiled(-np.exp(values) if role == "ssm_a" else values, axis=int(role == "ssm_out"))
        tensors[name] = values + 1 if "norm" in role and role != "ssm_norm" else values
        if role == "indexer.index_qk_proj":
            parts = np.split(tensors.pop(name), [-config.indexer_head_dim])
            tensors |= {name.replace("index_qk", each): part for each, part in zip("qk", parts, strict=True)}
    return keys, tensors


WRITERS = {
    "mistral3": _mistral3,
    "gpt-oss": _gpt_oss,
    "gemma4": _gemma4,
    "gemma4-assistant": _gemma4_assistant,
    "qwen4exp": _qwen4exp,
}


def write_gguf(model, architecture, checkpoint, output, weight_type, **options):
    """With the tokenizer that is saved in `checkpoint`."""
    keys, tensors = WRITERS[architecture](model, **options)
    config = Settings(checkpoint / "config.json", model.config.get_text_config().to_dict())
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    keys |= convert_tokenizer(checkpoint, config, Settings(checkpoint, {}), embedding=False)
    exact = {name for name, values in tensors.items() if values.ndim == 1 or any(map(name.count, _KEPT_IN_F32))}
    kinds = {name: gguf.GGMLQuantizationType["F32" if name in exact else weight_type] for name in tensors}
    write_header(output, architecture, keys, [(name, values.shape, kinds[name]) for name, values in tensors.items()])
    with output.open("ab") as file:
        for name, values in tensors.items():
            file.write(padding(file.tell()))
            file.write(gguf.quantize(np.ascontiguousarray(values, np.float32), kinds[name]).tobytes())
        file.write(padding(file.tell()))
    return output
