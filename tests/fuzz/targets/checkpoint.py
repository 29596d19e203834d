"""The JSON files of a checkpoint, and its table of tensors, through a whole conversion."""

import json
import math
import shutil
import struct
from contextlib import contextmanager, suppress
from pathlib import Path

from localspec.gguf.convert.families import convert_network, language_model_config
from localspec.gguf.convert.plan import PlannedTensor
from localspec.gguf.convert.settings import Settings
from localspec.gguf.convert.vision import STORED_PREFIX, Tower
from localspec.gguf.convert.writer import convert_checkpoint, convert_mmproj
from localspec.gguf.reader import open_gguf

IS_JSON = True

_SHARD, _ZEROS = "shard.safetensors", 8192
_DATA = bytes(_ZEROS) + struct.pack("<128h", *range(128))
_FILES = ("config", "generation_config", "tokenizer", "tokenizer_config", "added_tokens", "model.safetensors.index")
_FILES += ("preprocessor_config",)
_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8, "patch_size": 2}
_TOWER |= {"spatial_merge_size": 2, "num_position_embeddings": 4}
_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 8,
    "vocab_size": 264,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "eos_token_id": [2, 1],
}
_FAMILIES = [
    {
        "model_type": "llama",
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    {
        "model_type": "qwen3_5_moe_text",
        "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "full_attention_interval": 4,
        "shared_expert_intermediate_size": 8,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_conv_kernel_dim": 2,
    },
]
_WORDS = {"a": 3, "b": 4, "ab": 5}
_TOKENIZERS = [
    {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}]},
        "model": {
            "byte_fallback": True,
            "vocab": _WORDS | {f"<0x{byte:02X}>": 6 + byte for byte in range(256)},
            "merges": ["a b"],
        },
        "post_processor": {"single": [{"SpecialToken": {}}, {"Sequence": {}}]},
    },
    {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "ByteLevel"}]},
        "model": {"type": "BPE", "vocab": _WORDS, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 2, "content": "</s>", "special": True}],
    },
]


class _Table(dict):
    """Notes the tensors that a conversion asks for. They all lie over the same zeros."""

    def take(self, name, gguf_name, shape):
        self[name] = {"dtype": "F16", "shape": shape, "data_offsets": [0, 2 * math.prod(shape)]}
        return PlannedTensor(gguf_name, shape, None)

    def leave_out(self, prefix):
        pass

    def require_all_taken(self):
        pass


def seeds():
    checkpoints = []
    for family, tokenizer in zip(_FAMILIES, _TOKENIZERS, strict=True):
        convert_network(language_model_config(Settings(Path(), _CONFIG | family)), table := _Table())
        files = {
            "config": _CONFIG | family,
            "generation_config": {"temperature": 0.7, "top_k": 20, "bos_token_id": 1},
            "tokenizer": tokenizer,
            "tokenizer_config": {
                "added_tokens_decoder": {"1": {"content": "<s>", "special": True}},
                "eos_token": {"content": "</s>"},
                "chat_template": [{"name": "default", "template": "a"}, {"name": "tools", "template": "b"}],
            },
            "added_tokens": {"<unk>": 0},
            "model.safetensors.index": {"weight_map": {"any": _SHARD}},
            "table": table,
        }
        checkpoints.append(json.dumps(files).encode())
    return [*checkpoints, json.dumps(_paroquant(files)).encode(), json.dumps(_with_tower(files)).encode()]


def _paroquant(files):
    """One quantized matrix. Only its pairs need other values than zeros."""
    config = _CONFIG | {"model_type": "llama", "intermediate_size": 128}
    convert_network(language_model_config(Settings(Path(), config)), table := _Table())
    del table[f"{(stem := 'model.layers.0.mlp.down_proj')}.weight"]
    for suffix, dtype, shape, start in (
        *(("qweight", "I32", [128, 1], 0), ("qzeros", "I32", [1, 1], 0), ("scales", "F16", [1, 8], 0)),
        *(("pairs", "I16", [1, 128], _ZEROS), ("theta", "F16", [1, 64], 0), ("channel_scales", "F16", [1, 128], 0)),
    ):
        end = start + math.prod(shape) * int(dtype[1:]) // 8
        table[f"{stem}.{suffix}"] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    config["quantization_config"] = {"quant_method": "paroquant", "bits": 4, "group_size": 128, "krot": 1}
    return files | {"config": config, "table": table}


def _with_tower(files):
    shapes = dict(Tower(1, 8, 8, 2, 8, 2, 2, 2).table().values()) | {"patch_embed.proj.weight": (8, 3, 2, 2, 2)}
    for name, shape in shapes.items():
        files["table"].take(STORED_PREFIX + name, "", shape)
    return files | {
        "config": files["config"] | {"vision_config": _TOWER},
        "preprocessor_config": {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.5, 0.5]},
        "model.safetensors.index": {"weight_map": {f"{STORED_PREFIX}any": _SHARD}},
    }


@contextmanager
def target(folder):
    checkpoint, output = folder / "checkpoint", folder / "converted.gguf"

    def run(data):
        files = json.loads(data or "{}")
        with suppress(FileNotFoundError):
            shutil.rmtree(checkpoint)
        checkpoint.mkdir()
        for name in files.keys() & _FILES:
            (checkpoint / f"{name}.json").write_text(json.dumps(files[name]))
        table = json.dumps(files.get("table")).encode()
        (checkpoint / _SHARD).write_bytes(len(table).to_bytes(8, "little") + table + _DATA)
        if convert_mmproj(checkpoint, output):
            assert open_gguf(output).tensors
        convert_checkpoint(checkpoint, output, "F16")
        assert open_gguf(output).tensors

    yield run
