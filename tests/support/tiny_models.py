"""Small seeded random models, saved by transformers, and converted by localspec where it can."""

import copy
import functools
import re
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from localspec.gguf.convert.writer import convert_checkpoint
from support.unconverted_models import WRITERS, write_gguf

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
VOCABULARY_SIZE = 448
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_PATTERN = QWEN2_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
TRAINING_TEXT = """\
The user asks a question and the assistant writes an answer, while the system keeps them both on the subject.
A small model guesses the next few words, and a large model checks all of those guesses in one pass.
When the guess is right, we've saved some time; when it's wrong, nothing is lost but a little work.
Hello world! Once upon a time there were 12 foxes, 345 rivers and 6789 stars over the quiet northern hills.
def add(left, right):
    total = left + right
    return total

Café, naïve, über, 你好, こんにちは, привет 🙂
"""

DEFAULT_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# The real head sizes. DeltaNet and attention alternate, so each kind has two layers, and the MTP block stands where
# the interval would put a DeltaNet layer.
_HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
_YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 64}
# The real head sizes, and a window that tests outgrow.
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 24,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
# A score is 0 when every head's is negative, and ties have no set order. With 16 heads hardly any is.
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_compress_ratio": 4}
# As in the real models, the heads of qwen3 and later are together wider than the residual stream.
FAMILY_CONFIG = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3moe": _EXPERTS | {"head_dim": 128, "norm_topk_prob": True},
    "qwen35": _HYBRID,
    "qwen35moe": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 512},
    "qwen4exp": _HYBRID
    | _EXPERTS
    | _INDEXER
    | {
        "shared_expert_intermediate_size": 256,
        "output_gate_type": "sigmoid",
        "hc_lowrank": 64,
        "indexer_budget": 24,
        "ple_layer_ids": [3],
        "heads_per_ngram": 4,
        "ngram_vocab_size_base": 200,
        "split_ngram_parts": 2,
    },
    "gemma4": _GEMMA | {"final_logit_softcapping": 8.0},
    "gpt-oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 96,
        "sliding_window": 24,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 128,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 3.0,
        "tie_word_embeddings": True,
    },
    "mistral3": {
        "rope_parameters": _YARN
        | {
            "original_max_position_embeddings": 16,
            "factor": 128.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        }
    },
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 96}
_MODEL_TYPES = {"qwen3moe": "qwen3_moe", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
_MODEL_TYPES |= {"qwen4exp": "qwen4_exp_text", "gemma4": "gemma4_text", "gpt-oss": "gpt_oss", "mistral3": "ministral3"}


@functools.cache
def _tokenizer_json(family: str) -> str:
    tokenizer = Tokenizer(models.BPE())
    if qwen_style := family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
        pattern = QWEN35_PATTERN if family.startswith("qwen35") else QWEN2_PATTERN
        splitter = pre_tokenizers.Split(Regex(pattern), "isolated")
    else:
        splitter = pre_tokenizers.Digits(individual_digits=True)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not qwen_style)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    return tokenizer.to_str()


def _random_parameter(family, name, noise):
    if family == "gpt-oss" and "experts" in name:  # [experts, inputs, outputs], and large enough to be clamped
        return (
            0.3 * noise if name.endswith("bias") else (5 if "gate_up" in name else 0.1) * noise / noise.shape[1] ** 0.5
        )
    if family == "gemma4" and "q_norm" in name:  # its scores are not scaled
        return (2 + 0.4 * noise) / len(noise) ** 0.5
    if noise.ndim > 1:
        # Unit gain keeps activations near 1; attention scores and logits get a spread of about 2.
        gain = 2 if any(part in name for part in ("q_proj", "lm_head", "embed_tokens")) else 1
        return gain * noise / noise.shape[-1] ** 0.5
    if name.endswith(("A_log", "dt_bias")):
        return noise - 1.5  # some heads forget within a few tokens, and some over hundreds
    if name.endswith(".bias"):
        return 0.3 * noise
    stored_minus_one = family.startswith(("qwen35", "qwen4")) and "linear_attn" not in name
    return 0.2 * noise if stored_minus_one else 1 + 0.2 * noise


def _randomized(module, family, generator):
    import torch

    scalars = [(name, buffer) for name, buffer in module.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for name, parameter in (*module.named_parameters(), *scalars):
            parameter.copy_(_random_parameter(family, name, torch.randn(parameter.shape, generator=generator)))
    return module.eval()


def flash_next_mtp_layer(config):
    """A random one, as transformers defines it. Its index in a cache is the first attention layer's."""
    import torch
    from transformers.modeling_layers import MtpLayerHC
    from transformers.models.qwen4_exp import modeling_qwen4_exp as parts

    classes = parts.Qwen4ExpTextDecoderLayer, parts.Qwen4ExpTextRMSNorm, parts.Qwen4ExpTextGatedResidual
    layer = MtpLayerHC(config, *classes, config.layer_types.index("indexed_attention"))
    return _randomized(layer, "qwen4exp", torch.Generator().manual_seed(1))


def make_assistant(target: Path, weight_type: str = "F32"):
    """A random assistant for the gemma4 that make_gguf wrote there: transformers' model, and a GGUF beside it."""
    import torch
    import transformers

    shared = transformers.AutoConfig.from_pretrained(target.parent)
    own = {"hidden_size": 96, "num_hidden_layers": 2, "layer_types": _GEMMA["layer_types"][1:]}
    own |= {name: getattr(shared.per_layer_config[0], name) for name in ("head_dim", "num_key_value_heads")}
    text = transformers.AutoConfig.for_model("gemma4_text", **copy.deepcopy(DEFAULT_CONFIG | _GEMMA | own))
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=shared.hidden_size)
    model = _randomized(transformers.Gemma4AssistantForCausalLM(config), "gemma4", torch.Generator().manual_seed(1))
    return model, write_gguf(model, "gemma4-assistant", target.parent, target.with_name("assistant.gguf"), weight_type)


def _add_mtp_head(folder, config, random_parameter):
    """transformers has no module for the head, and skips its tensors when it loads the checkpoint."""
    from safetensors.torch import load_file, save_file

    path, width = folder / "model.safetensors", config.hidden_size
    tensors = load_file(path)
    in_attention_layer = re.compile(rf".*\.layers\.{config.layer_types.index('full_attention')}\.(.*)")
    matches = filter(None, map(in_attention_layer.fullmatch, sorted(tensors)))
    shapes = {f"mtp.layers.0.{match[1]}": tensors[match[0]].shape for match in matches}
    shapes |= {f"mtp.{norm}.weight": (width,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["mtp.fc.weight"] = (width, 2 * width)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}  # they map the file that is to be replaced
    save_file(tensors | {name: random_parameter(name, shapes[name]) for name in shapes}, path, {"format": "pt"})


def make_checkpoint(
    folder: Path, family: str, *, seed: int = 0, mtp: bool = False, more_tokens=(), **config_overrides
) -> Path:
    """Saves a model into `folder` and returns it. Models of one family share a tokenizer, whatever the seed.

    `mtp` adds a random MTP head to a qwen35 or qwen35moe model, and changes none of its other weights.
    """
    import torch
    import transformers

    def random_parameter(name, shape):
        return _random_parameter(family, name, torch.randn(shape, generator=generator))

    transformers.logging.disable_progress_bar()
    settings = copy.deepcopy(DEFAULT_CONFIG | FAMILY_CONFIG[family] | config_overrides)
    config = transformers.AutoConfig.for_model(_MODEL_TYPES.get(family, family), **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    _randomized(model, family, generator).save_pretrained(folder)
    if mtp:
        _add_mtp_head(folder, config, random_parameter)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_tokenizer_json(family)),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
        **({"extra_special_tokens": list(more_tokens)} if more_tokens else {}),
    ).save_pretrained(folder)
    return folder


def make_gguf(folder: Path, family: str, weight_type: str = "F32", *, seed: int = 0, **options) -> Path:
    """Saves a checkpoint into `folder`, and converts it to a file in that same folder. See `make_checkpoint`."""
    output = folder / f"{family}-{seed}-{weight_type.lower()}.gguf"
    if family not in WRITERS:
        convert_checkpoint(make_checkpoint(folder, family, seed=seed, **options), output, weight_type)
        return output
    mtp = options.pop("mtp", False)
    model = load_checkpoint(make_checkpoint(folder, family, seed=seed, **options))
    heads = {"mtp": flash_next_mtp_layer(model.config)} if mtp else {}
    return write_gguf(model, family, folder, output, weight_type, **heads)


def load_checkpoint(folder: Path):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The path of a Q8_0 GGUF. Its checkpoint is the folder that holds it."""
    return make_gguf(tmp_path_factory.mktemp("tiny-llama"), "llama", "Q8_0")
