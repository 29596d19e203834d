"""Tiny GGUF files with the same bytes on any machine.

Values come from PCG64's raw stream through correctly rounded arithmetic. Nothing of localspec's takes part, so a change
to it cannot move the inputs.
"""

import hashlib
import math
import zlib

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

FAMILIES = (
    "llama",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "qwen35",
    "qwen35moe",
    "qwen4exp",
    "gemma4",
    "gpt-oss",
    "granitemoe",
    "mistral3",
)
# Narrow enough for the emulator, with heads that two cards can share.
WIDTH, HEADS, CACHE_HEADS, HEAD_SIZE, LAYERS, VOCABULARY = 64, 4, 2, 32, 2, 96
HIDDEN, EXPERTS, EXPERT_HIDDEN, DELTA_KEY_HEADS, DELTA_HEADS, RANK = 128, 4, 64, 2, 4, 32
_TYPES = {"attn_k": Type.F16, "attn_v": Type.BF16, "ffn_up": Type.Q4_0, "ffn_gate_inp": Type.F32}
_TYPES |= {"ssm_conv1d": Type.F32, "ple_conv1d": Type.F32}
# The gguf package cannot quantize to these. Any bytes are valid but for the f16 scales, given here by their offsets.
_K_SCALES = {Type.Q4_K: {0: 2.0**-12, 2: 2.0**-9}, Type.Q6_K: {208: 2.0**-14}}
_K_MATRICES = {"blk.0.ffn_down.weight": Type.Q4_K, "blk.1.ffn_down.weight": Type.Q6_K}
_OUTER = dict.fromkeys(("token_embd.weight", "output.weight"), (VOCABULARY, WIDTH))
_OWN_KEYS = {
    "granitemoe": {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.7, "logit_scale": 1.5},
    "mistral3": {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 8},
}


def integers(label, count, below):
    return (np.random.PCG64(zlib.crc32(label.encode())).random_raw(count) % np.uint64(below)).astype(np.int64)


def write_model(folder, name):
    """Returns the path, and a hash of the keys and tensors. `name` is a family, FAMILY-draft, or a drafter."""
    family = name.removesuffix("-draft")
    architecture = "dflash" if name.startswith("dflash") else family
    own = {"dflash": lambda: _dflash(name == "dflash2"), "gpt-oss": _gpt_oss, "qwen4exp": _flash_next}
    own |= {"gemma4": _gemma, "gemma4-assistant": lambda: _gemma(assistant=True)}
    keys, shapes = own.get(architecture, lambda: _family(family))()
    keys = {f"{architecture}.{key}": value for key, value in keys.items()} | _tokenizer()
    path, digest = folder / f"{name}.gguf", hashlib.sha256(repr(keys).encode())
    writer, kinds = gguf.GGUFWriter(path, architecture), gguf.GGUFValueType
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    adders[tuple] = lambda key, value: writer.add_key_value(key, list(value), kinds.ARRAY, kinds.UINT64)
    for key, value in keys.items():
        adders[type(value)](key, value)
    for tensor, shape in shapes.items():
        # A draft model is its target but for the last norm, so it is often right and depends on its whole state.
        data, kind = _tensor(f"{name if tensor == 'output_norm.weight' else family} {tensor}", tensor, shape)
        digest.update(f"{tensor} {shape} {kind.name}".encode() + data.tobytes())
        writer.add_tensor(tensor, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, digest.hexdigest()[:16]


def _tensor(label, name, shape):
    if name in _K_MATRICES and shape[-1] % 256 == 0:
        kind = _K_MATRICES[name]
        count, size = math.prod(shape) // 256, gguf.GGML_QUANT_SIZES[kind][1]
        blocks = integers(label, count * size, 256).astype(np.uint8).reshape(count, size)
        for offset, scale in _K_SCALES[kind].items():
            blocks[:, offset : offset + 2] = np.array([scale], np.float16).view(np.uint8)
        return blocks.reshape(shape[0], -1), kind
    noise = (integers(label, math.prod(shape), 4097).reshape(shape) - 2048) / 2048  # within 1 of 0
    if len(shape) > 1 and name.endswith(".weight"):
        kind = _TYPES.get(name.split(".")[-2], Type.Q8_0)
        unit_gain = noise if name == "token_embd.weight" else noise * math.sqrt(3 / shape[-1])
        return gguf.quantize(unit_gain.astype(np.float32), kind), kind
    if name.endswith("q_norm.weight") and "gemma4" in label:  # its scores are not scaled
        values = (1 + 0.75 * noise) / math.sqrt(shape[0])
    elif name.endswith("norm.weight"):
        values = 1 + 0.75 * noise
    elif name.endswith("ssm_a"):
        values = -0.01 - 0.2 * noise * noise  # slow decay, so that a wrong state lasts
    else:
        values = 0.5 * noise + 0.5 * name.endswith("conv_base")
    return values.astype(np.float32), Type.F32


def _tokenizer():
    tokens = ["<unk>", "<|im_start|>", "<|im_end|>", "a", "b", "ab", *map(str, range(VOCABULARY - 6))]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": [2, 3, 3] + [1] * (VOCABULARY - 3)}
    keys |= {"merges": ["a b"], "bos_token_id": 1, "eos_token_id": 2, "mask_token_id": VOCABULARY - 1}
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def _shared_keys(hidden=HIDDEN):
    return {
        "block_count": LAYERS,
        "context_length": 1024,
        "embedding_length": WIDTH,
        "feed_forward_length": hidden,
        "attention.head_count": HEADS,
        "attention.head_count_kv": CACHE_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e4,
    }


def _family(family):
    hybrid, hidden = family.startswith("qwen35"), 256 if family == "qwen3" else HIDDEN
    keys = _shared_keys(hidden) | _OWN_KEYS.get(family, {})
    attention = _attention(head_norms=family.startswith("qwen3"), gated=hybrid, biased=family == "qwen2")
    rest = _norms("attn_norm", "post_attention_norm" if hybrid else "ffn_norm")
    if family.endswith("moe"):
        keys |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": EXPERT_HIDDEN}
        rest |= {"ffn_gate_inp.weight": (EXPERTS, WIDTH)} | _swiglu(EXPERT_HIDDEN, "_exps", EXPERTS)
        if hybrid:
            keys["expert_shared_feed_forward_length"] = hidden
            rest |= {"ffn_gate_inp_shexp.weight": (WIDTH,)} | _swiglu(hidden, "_shexp")
    else:
        rest |= _swiglu(hidden)
    blocks = [attention | rest] * LAYERS
    if hybrid:
        keys |= {"block_count": LAYERS + 1, "nextn_predict_layers": 1, "full_attention_interval": 2}
        keys |= {"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0], "ssm.conv_kernel": 4}
        keys |= {"ssm.group_count": DELTA_KEY_HEADS, "ssm.time_step_rank": DELTA_HEADS}
        keys |= {"ssm.state_size": HEAD_SIZE, "ssm.inner_size": DELTA_HEADS * HEAD_SIZE}
        head = _norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        head["nextn.eh_proj.weight"] = (WIDTH, 2 * WIDTH)
        blocks = [_delta_net() | rest, attention | rest, attention | rest | head]
    return keys, _OUTER | _norms("output_norm") | _numbered(blocks)


def _gpt_oss():
    keys = _shared_keys(EXPERT_HIDDEN) | {
        "expert_count": EXPERTS,
        "expert_used_count": 2,
        "attention.sliding_window": 12,
    }
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
    matrices = (
        _attention(head_norms=False)
        | _swiglu(EXPERT_HIDDEN, "_exps", EXPERTS)
        | {"ffn_gate_inp.weight": (EXPERTS, WIDTH)}
    )
    block = matrices | {name.replace("weight", "bias"): shape[:-1] for name, shape in matrices.items()}
    block |= _norms("attn_norm", "post_attention_norm") | {"attn_sinks.weight": (HEADS,)}
    return keys, _OUTER | _norms("output_norm") | _numbered([block] * LAYERS)


def _gemma(assistant=False):
    """A windowed layer, and a global one whose keys are its values. The assistant is as wide as its target."""
    keys = _shared_keys() | {"attention.sliding_window": 12, "attention.sliding_window_pattern": [True, False]}
    keys |= {
        f"attention.{side}_length{swa}": size
        for side in ("key", "value")
        for swa, size in (("", 512), ("_swa", HEAD_SIZE))
    }
    rest = _swiglu(HIDDEN) | _norms("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    blocks = [_attention(head_norms=True, size=size) | rest for size in (HEAD_SIZE, 512)]
    del blocks[1]["attn_v.weight"]
    outer = _OUTER | _norms("output_norm")
    if assistant:
        keys["embedding_length_out"] = WIDTH
        del outer["output.weight"]
        outer |= {"nextn.pre_projection.weight": (WIDTH, 2 * WIDTH), "nextn.post_projection.weight": (WIDTH, WIDTH)}
        blocks = [
            {name: shape for name, shape in each.items() if not name.startswith(("attn_k", "attn_v"))}
            for each in blocks
        ]
    else:
        keys |= {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": EXPERT_HIDDEN}
        keys["final_logit_softcapping"] = 3.0
        blocks[0] |= _swiglu(EXPERT_HIDDEN, "_exps", EXPERTS) | _norms(
            "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
        )
        blocks[0] |= {"ffn_gate_inp.weight": (EXPERTS, WIDTH), "ffn_gate_inp.scale": (WIDTH,)}
    return keys, outer | _numbered(blocks)


def _flash_next():
    keys, shapes = _family("qwen35moe")
    keys |= {"hyper_connection.count": 2, "hyper_connection.low_rank": RANK, "attention.compress_ratios": [0, 4, 4]}
    keys |= {"attention.indexer.head_count": 4, "attention.indexer.key_length": 16, "attention.indexer.top_k": 12}
    keys |= {
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 1,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 2,
    }
    keys |= {
        "ple.layer_multipliers": (3**28, 5**19, 7**16),
        "ple.head_offsets": (0, 47),
        "ple.head_vocab_sizes": (47, 53),
    }
    keys["embedding_length_per_layer_input"], wide = WIDTH // 2, 2 * WIDTH

    def mixer(stem):
        return _norms(f"{stem}_norm", width=wide) | {
            f"{stem}_down.weight": (RANK, wide),
            f"{stem}_up.weight": (wide, RANK),
        }

    both = (
        mixer("hc_attn") | mixer("hc_ffn") | dict.fromkeys(("hc_attn_inject.weight", "hc_ffn_inject.weight"), (2, wide))
    )
    indexer = _norms("indexer.q_norm", "indexer.k_norm", width=16)
    indexer |= {"indexer.q_proj.weight": (64, WIDTH), "indexer.k_proj.weight": (16, WIDTH)}
    ngrams = _norms("ple_norm_key", "ple_norm_query", "ple_norm_conv", width=wide) | {"ple_conv1d.weight": (wide, 4)}
    ngrams |= {"ple_key.weight": (wide, WIDTH), "ple_value.weight": (WIDTH, WIDTH)}
    head = mixer("nextn.hc_head") | _norms("nextn.hnorm", width=wide)
    replaced = ("attn_norm.weight", "attention_norm.weight", "head_norm.weight", "output_norm.weight")
    shapes = {name: shape for name, shape in shapes.items() if not name.endswith(replaced)}
    shapes |= mixer("output_hc") | {"per_layer_token_embd.weight": (100, WIDTH // 2)}
    return keys, shapes | _numbered([both | ngrams, both | indexer, both | indexer | head])


def _dflash(second_version):
    keys = _shared_keys() | {"block_size": 8, "target_layers": [0, 1], "attention.causal": False}
    keys |= {"attention.sliding_window": 32, "attention.sliding_window_pattern": [True, second_version]}
    block = _attention(head_norms=True) | _swiglu(HIDDEN) | _norms("attn_norm", "ffn_norm")
    outer = {"fc.weight": (WIDTH, 2 * WIDTH)} | _norms("enc.output_norm", "output_norm")
    if second_version:
        keys |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 16}
        for stem in ("attn", "ffn"):
            block |= {f"{stem}_conv_base": (2, 2, WIDTH), f"{stem}_conv_proj.weight": (4 * WIDTH // 16, WIDTH)}
        outer |= {f"selector_{side}.weight": (VOCABULARY, RANK) for side in ("predecessor", "successor")}
        outer["selector_hidden.weight"] = (RANK, WIDTH)
    return keys, outer | _numbered([block] * LAYERS)


def _attention(*, head_norms, gated=False, biased=False, size=HEAD_SIZE):
    queries, keys = HEADS * size, CACHE_HEADS * size
    outputs = {"attn_q": queries * (1 + gated), "attn_k": keys, "attn_v": keys}
    shapes = {f"{stem}.weight": (rows, WIDTH) for stem, rows in outputs.items()}
    if biased:
        shapes |= {f"{stem}.bias": (rows,) for stem, rows in outputs.items()}
    if head_norms:
        shapes |= _norms("attn_q_norm", "attn_k_norm", width=size)
    return shapes | {"attn_output.weight": (WIDTH, queries)}


def _delta_net():
    inner, channels = DELTA_HEADS * HEAD_SIZE, (DELTA_HEADS + 2 * DELTA_KEY_HEADS) * HEAD_SIZE
    outputs = {"attn_qkv": channels, "attn_gate": inner, "ssm_alpha": DELTA_HEADS, "ssm_beta": DELTA_HEADS}
    return {f"{stem}.weight": (size, WIDTH) for stem, size in outputs.items()} | {
        "ssm_a": (DELTA_HEADS,),
        "ssm_dt.bias": (DELTA_HEADS,),
        "ssm_conv1d.weight": (channels, 4),
        "ssm_norm.weight": (HEAD_SIZE,),
        "ssm_out.weight": (WIDTH, inner),
    }


def _swiglu(hidden, suffix="", *experts):
    shapes = {"gate": (hidden, WIDTH), "up": (hidden, WIDTH), "down": (WIDTH, hidden)}
    return {f"ffn_{part}{suffix}.weight": (*experts, *shape) for part, shape in shapes.items()}


def _norms(*stems, width=WIDTH):
    return {f"{stem}.weight": (width,) for stem in stems}


def _numbered(blocks):
    return {f"blk.{index}.{name}": shape for index, block in enumerate(blocks) for name, shape in block.items()}
