import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quantize
from safetensors.numpy import load_file
from support.checkpoints import convert, edit_json, edit_tensors, weight_bytes
from support.tiny_models import make_checkpoint
from transformers import AutoModelForCausalLM

from localspec.errors import LocalspecError
from localspec.gguf.conversion_types import CONVERSION_TYPES, CONVERSION_VERSION
from localspec.gguf.convert.encode import encode
from localspec.gguf.convert.writer import convert_checkpoint

NORM = "model.norm.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize("name", CONVERSION_TYPES)
def test_encoding_gives_the_bytes_of_the_gguf_package(name):
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    values[0] = 0
    values[1] = np.arange(256) % 32 - 15.5  # exact halves under a scale of 1, and a tie in magnitude
    values[1, :224:32] = 127
    values[2] *= 1e-20
    weight_type = GGMLQuantizationType[name]
    assert encode(values, weight_type).tobytes() == quantize(values, weight_type).tobytes()


@pytest.mark.parametrize(
    ("asked", "matrix", "head"), [("f16", "F16", "F16"), ("Bf16", "BF16", "BF16"), ("q4_0", "Q4_0", "Q8_0")]
)
def test_types_of_matrices_norms_and_the_head(checkpoint, asked, matrix, head):
    file = convert(checkpoint, asked)
    names = ("token_embd.weight", "blk.0.attn_q.weight", "output.weight", "output_norm.weight")
    assert [file.tensors[name].type.name for name in names] == [matrix, matrix, head, "F32"]
    assert file.metadata.integer("localspec.conversion_version") == CONVERSION_VERSION


def test_rows_that_do_not_fit_the_block_stay_f16(tmp_path):
    tensors = convert(make_checkpoint(tmp_path / "odd", "llama", intermediate_size=72), "Q8_0").tensors
    assert (tensors["blk.0.ffn_down.weight"].type.name, tensors["blk.0.ffn_up.weight"].type.name) == ("F16", "Q8_0")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_checkpoints_convert_exactly(checkpoint, tmp_path, dtype):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="1MB")
    for path in checkpoint.glob("tokenizer*"):
        (tmp_path / "sharded" / path.name).write_bytes(path.read_bytes())
    model.float().save_pretrained(checkpoint)
    shards = sorted((tmp_path / "sharded").glob("*.safetensors"))
    assert len(shards) > 1
    assert weight_bytes(convert(tmp_path / "sharded")) == weight_bytes(convert(checkpoint))
    shards[-1].unlink()
    with pytest.raises(LocalspecError, match=shards[-1].name):
        convert(tmp_path / "sharded")


def test_a_tied_head_is_left_out_only_when_it_repeats_the_embedding(checkpoint):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    assert "output.weight" in convert(checkpoint).tensors
    embedding = load_file(checkpoint / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(checkpoint, {"lm_head.weight": embedding})
    assert "output.weight" not in convert(checkpoint).tensors


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 2},
        {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512, "beta_fast": 16},
        {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    ],
    ids=lambda scaling: scaling["type"],
)
def test_old_and_new_forms_of_rope_settings_give_the_same_file(checkpoint, scaling):
    plain = convert(checkpoint).path.read_bytes()
    edit_json(checkpoint / "config.json", rope_parameters=scaling | {"rope_type": scaling["type"], "rope_theta": 1e4})
    new = convert(checkpoint).path.read_bytes()
    edit_json(checkpoint / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=10000)
    assert convert(checkpoint).path.read_bytes() == new != plain


def test_the_old_top_level_rope_theta_is_read(checkpoint):
    edit_json(checkpoint / "config.json", rope_parameters=None, rope_theta=123456)
    assert convert(checkpoint).metadata.number("llama.rope.freq_base") == 123456


def test_sampling_defaults_and_further_end_tokens_are_carried_over(checkpoint):
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25, "eos_token_id": [0, 2]}
    edit_json(checkpoint / "generation_config.json", **settings)
    metadata = convert(checkpoint).metadata
    found = [metadata.number(f"general.sampling.{key}") for key in ("temp", "top_k", "top_p", "penalty_repeat")]
    assert found == [0.5, 20, 1, 1.25]
    assert [metadata.integer(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot")] == [2, 0]


def test_a_window_that_is_not_in_use_is_no_obstacle(checkpoint):
    expected = weight_bytes(convert(checkpoint))
    edit_json(checkpoint / "config.json", sliding_window=64, use_sliding_window=False)
    assert weight_bytes(convert(checkpoint)) == expected
    edit_json(checkpoint / "config.json", model_type="mistral", sliding_window=2048)
    assert weight_bytes(convert(checkpoint)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma3"}, "model_type 'gemma3'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"model_type": "mistral", "sliding_window": 64}, "sliding_window of 64"),
        ({"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}, "sliding_window of 64"),
        ({"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 64}, "sliding_window of 64"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "scaling 'longrope'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_size": "256"}, "hidden_size should be a whole number, not '256'"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps should be at most .*, not 1000"),
        ({"rope_parameters": {"rope_theta": 5e-324}}, "rope_theta should be at least .*, not 5e-324"),
        ({"num_attention_heads": 0}, "num_attention_heads should be at least 1, not 0"),
        ({"num_attention_heads": True}, "num_attention_heads should be a whole number"),
        ({"num_attention_heads": 512, "head_dim": None}, "head_dim should be at least 1"),
        (
            {"intermediate_size": 768},
            r"gate_proj.weight has the shape \[512, 256\], but config.json implies \[768, 256\]",
        ),
        ({"num_hidden_layers": 1}, "unknown tensor 'model.layers.1.input_layernorm.weight' and 8 more"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_an_unsupported_or_wrong_configuration_is_refused_by_name(checkpoint, changes, message):
    edit_json(checkpoint / "config.json", **changes)
    with pytest.raises(LocalspecError, match=message):
        convert(checkpoint)


@pytest.mark.parametrize(
    ("value", "weight_type"), [(np.nan, "Q8_0"), (-np.inf, "Q4_0"), (1e30, "Q8_0"), (1e5, "F16"), (np.nan, "BF16")]
)
def test_values_that_the_type_cannot_hold_are_refused(checkpoint, tmp_path, value, weight_type):
    matrix = np.ones((256, 512), np.float32)
    matrix[200, 7] = value
    edit_tensors(checkpoint, {DOWN: matrix})
    with pytest.raises(LocalspecError, match=r"blk\.1\.ffn_down\.weight holds values"):
        convert(checkpoint, weight_type)
    assert not list((tmp_path / "out").iterdir())


def safetensors_with(entry):
    table = json.dumps({NORM: entry}).encode()
    return len(table).to_bytes(8, "little") + table + bytes(64)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda content: content[:-1], "cut short"),
        ("model.safetensors", lambda content: content[:50], "cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (
            "model.safetensors",
            lambda _: safetensors_with({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}),
            "size",
        ),
        ("model.safetensors", lambda _: safetensors_with({"dtype": "I8", "shape": [8], "data_offsets": [0, 8]}), "I8"),
        ("config.json", lambda content: content[:-9], "not JSON"),
        ("tokenizer.json", lambda _: b"[]", "no JSON object"),
        ("generation_config.json", lambda _: b'{"temperature": 1e39}', "temperature should be at most .*, not 1e"),
    ],
)
def test_a_damaged_file_is_named(checkpoint, name, change, message):
    (checkpoint / name).write_bytes(change((checkpoint / name).read_bytes()))
    with pytest.raises(LocalspecError, match=f"{name}.*{message}"):
        convert(checkpoint)


@pytest.mark.parametrize("shard", ["../model.safetensors", "a\0b", "\ud83d", 3])
def test_an_index_may_name_only_files_beside_it(checkpoint, shard):
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: shard}}))
    with pytest.raises(LocalspecError, match="other than a file beside it"):
        convert(checkpoint)


def test_text_that_utf_8_cannot_hold_is_refused(checkpoint):
    (checkpoint / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(checkpoint / "tokenizer_config.json", chat_template="\ud83d")
    with pytest.raises(LocalspecError, match="half a surrogate pair"):
        convert(checkpoint)


def test_an_unknown_weight_type_lists_the_known_ones(checkpoint):
    with pytest.raises(LocalspecError, match=r"'Q4_K_M'.*Q8_0, Q4_0"):
        convert(checkpoint, "Q4_K_M")


def test_an_output_that_is_no_gguf_is_never_replaced(checkpoint):
    weights = checkpoint / "model.safetensors"
    before = weights.read_bytes()
    with pytest.raises(LocalspecError, match="not a GGUF file"):
        convert_checkpoint(checkpoint, weights, "F16")
    assert weights.read_bytes() == before


def test_progress_rises_to_the_total(checkpoint, tmp_path):
    calls = []
    convert_checkpoint(checkpoint, tmp_path / "model.gguf", "Q8_0", lambda *call: calls.append(call))
    total = sum(map(len, weight_bytes(convert(checkpoint, "Q8_0")).values()))
    assert len(calls) > 10
    assert calls == sorted(set(calls))
    assert calls[-1] == (total, total)


def test_memory_stays_far_below_the_largest_tensor(checkpoint, tmp_path):
    rows = 1 << 16
    edit_json(checkpoint / "config.json", vocab_size=rows, tie_word_embeddings=True)
    embedding = np.ones((rows, 256), np.float32)
    edit_tensors(checkpoint, {"model.embed_tokens.weight": embedding, "lm_head.weight": None})

    def trace_the_weights(done, total):  # not the header, whose strings make tracing slow
        if not tracemalloc.is_tracing():
            tracemalloc.start()

    try:
        convert_checkpoint(checkpoint, tmp_path / "model.gguf", "Q8_0", trace_the_weights)
        assert 0 < tracemalloc.get_traced_memory()[1] < embedding.nbytes / 3
    finally:
        tracemalloc.stop()


def test_converting_imports_no_torch(checkpoint, tmp_path):
    program = """
import sys
from pathlib import Path
from localspec.gguf.convert.writer import convert_checkpoint
convert_checkpoint(Path(sys.argv[1]), Path(sys.argv[2]), "F16")
print(sorted({"torch", "transformers", "safetensors"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program, checkpoint, tmp_path / "m.gguf"]) == b"[]\n"
