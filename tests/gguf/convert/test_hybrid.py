"""The forms that hybrid and expert checkpoints come in. test_oracles.py checks the values."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import convert, edit_json, edit_tensors, weight_bytes
from support.tiny_models import make_checkpoint

from localspec.errors import LocalspecError
from localspec.gguf.dequantize import decode_rows


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    small = {"num_hidden_layers": 2, "num_experts": 4, "moe_intermediate_size": 64}
    return {
        family: make_checkpoint(tmp_path_factory.mktemp(family), family, mtp=family != "qwen3moe", **small)
        for family in ("qwen35", "qwen35moe", "qwen3moe")
    }


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda family: shutil.copytree(originals[family], tmp_path / "checkpoint")


def stored(folder):
    return {name: tensor.copy() for name, tensor in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
@pytest.mark.parametrize(("family", "model_type"), [("qwen35", "qwen3_5"), ("qwen35moe", "qwen3_5_moe")])
def test_the_multimodal_wrapper_gives_the_text_only_file(copy_of, family, model_type, prefix):
    folder = copy_of(family)
    expected = convert(folder).path.read_bytes()
    tensors = {re.sub(r"^model\.(language_model\.)?", prefix, name): each for name, each in stored(folder).items()}
    save_file(tensors | {"model.visual.pos_embed.weight": np.ones((4, 8), np.float32)}, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    wrapper = {"model_type": model_type, "text_config": text, "vision_config": {"hidden_size": 8}}
    (folder / "config.json").write_text(json.dumps(wrapper))
    assert convert(folder).path.read_bytes() == expected

    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, {"lm_head.weight": None})
    assert "output.weight" not in convert(folder).tensors


@pytest.mark.parametrize("family", ["qwen35moe", "qwen3moe"])
def test_fused_experts_give_the_file_of_separate_ones(copy_of, family):
    folder = copy_of(family)
    expected, tensors = weight_bytes(convert(folder, "Q8_0")), stored(folder)
    # The MTP head keeps separate experts, so one checkpoint has both forms.
    prefixes = {name.split(".0.gate_proj")[0] for name in tensors if re.match(r"model\..*experts\.0\.gate_proj", name)}
    assert len(prefixes) == 2
    for prefix in prefixes:
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{expert}.{role}_proj.weight") for expert in range(4)])
            for role in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    save_file(tensors, folder / "model.safetensors")
    assert weight_bytes(convert(folder, "Q8_0")) == expected


def test_the_mtp_head_becomes_the_last_block(copy_of):
    folder = copy_of("qwen35")
    file, tensors = convert(folder), stored(folder)
    assert [file.metadata.integer(f"qwen35.{key}") for key in ("block_count", "nextn_predict_layers")] == [3, 1]
    assert sum(name.startswith("blk.2.") for name in file.tensors) == 15
    for name, stored_name, added in [
        ("nextn.eh_proj", "fc", 0),
        ("nextn.enorm", "pre_fc_norm_embedding", 1),
        ("nextn.hnorm", "pre_fc_norm_hidden", 1),
        ("nextn.shared_head_norm", "norm", 1),
        ("attn_q", "layers.0.self_attn.q_proj", 0),
        ("attn_k_norm", "layers.0.self_attn.k_norm", 1),
    ]:
        found = decode_rows(file.tensors[f"blk.2.{name}.weight"])
        np.testing.assert_array_equal(found, tensors[f"mtp.{stored_name}.weight"] + added)


def test_a_checkpoint_that_lost_its_head_has_no_mtp_block(copy_of):
    folder = copy_of("qwen35")
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    edit_tensors(folder, {name: None for name in stored(folder) if name.startswith("mtp.")})
    metadata = convert(folder).metadata
    assert (metadata.integer("qwen35.block_count"), metadata.integer("qwen35.nextn_predict_layers", 0)) == (2, 0)


def test_the_router_and_the_convolution_are_never_quantized(copy_of):
    tensors = convert(copy_of("qwen35moe"), "Q4_0").tensors
    names = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ffn_down_exps", "ssm_out")
    assert [tensors[f"blk.0.{name}.weight"].type.name for name in names] == ["F32", "F32", "F32", "Q4_0", "Q4_0"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen35", {"layer_types": ["linear_attention", "sparse_attention"]}, "layer type 'sparse_attention'"),
        ("qwen35", {"layer_types": ["linear_attention"]}, "1 layer_types for 2 layers"),
        ("qwen35", {"num_hidden_layers": 2**31 - 1}, "num_hidden_layers should be at most 65536, not 2147483647"),
        ("qwen35", {"linear_num_value_heads": 5}, "5 linear value heads on 2"),
        ("qwen35", {"linear_key_head_dim": 64}, "differs from linear_value_head_dim"),
        ("qwen35", {"rope_parameters": {"partial_rotary_factor": 2}}, "turns 512 of a head's 256"),
        ("qwen35", {"text_config": {"quantization_config": {}}}, "already quantized"),
        ("qwen35moe", {"num_experts_per_tok": 5}, "picks 5 of 4 experts"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "layers without experts"),
    ],
)
def test_an_unsupported_or_wrong_configuration_is_refused_by_name(copy_of, family, changes, message):
    folder = copy_of(family)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(LocalspecError, match=message):
        convert(folder)
