"""Files that store one model in different ways."""

import itertools

import numpy as np
import pytest
from support.gguf_edit import edited
from support.passes import ModelRunner, relative_error, same_bits
from support.tiny_models import make_gguf

from localspec.gguf.dequantize import decode_rows
from localspec.gguf.reader import open_gguf

TOKENS = np.random.default_rng(0).integers(0, 448, 30).tolist()
FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("moe"), "qwen35moe")


def fused(path, output, expected):
    tensors, changes, found = open_gguf(path).tensors, {}, set()
    for name, parts in FUSIONS.items():
        for block, (suffix, axis) in itertools.product(range(4), (("weight", -2), ("bias", -1))):
            names = [f"blk.{block}.{part}.{suffix}" for part in parts]
            if all(each in tensors for each in names):
                joined = np.concatenate([decode_rows(tensors[each]) for each in names], axis)
                changes |= dict.fromkeys(names) | {f"blk.{block}.{name}.{suffix}": joined}
                found.add(name)
    assert found == expected
    return edited(path, output, tensors=changes)


def test_fused_qkv_with_biases_is_the_same_model(tmp_path):
    path = make_gguf(tmp_path, "qwen2")
    files = (path, fused(path, tmp_path / "fused.gguf", {"attn_qkv"}))
    assert same_bits(*(ModelRunner(each, "cpu").logits(TOKENS) for each in files))


def test_every_fused_tensor_of_a_hybrid_is_the_same_model(moe, tmp_path):
    path = fused(moe, tmp_path / "fused.gguf", set(FUSIONS))
    assert same_bits(*(ModelRunner(each, "cpu").logits(TOKENS) for each in (moe, path)))
    assert (
        relative_error(*(ModelRunner(each, "torch", cache=("f32", "f32")).logits(TOKENS) for each in (moe, path)))
        < 1e-5
    )


def test_a_list_of_recurrent_layers_overrides_the_interval(moe, tmp_path):
    keys = {"qwen35moe.full_attention_interval": 3, "qwen35moe.attention.recurrent_layers": [True, False] * 2}
    assert same_bits(
        *(ModelRunner(each, "cpu").logits(TOKENS) for each in (moe, edited(moe, tmp_path / "a.gguf", keys)))
    )


@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_a_scale_tensor_multiplies_its_matrix(moe, tmp_path, device):
    """Powers of two, so that no bit may change."""
    changes = {}
    for name, tensor in open_gguf(moe).tensors.items():
        if len(tensor.shape) > 1 and "conv1d" not in name and "inp_shexp" not in name:
            stem, experts = name.removesuffix(".weight"), tensor.shape[:-2]
            scales = 2.0 ** (np.arange(*experts or [1]) % 3 + 1)
            changes |= {f"{stem}.scale": scales, f"{stem}.input_scale": np.ones(1)}
            changes[name] = decode_rows(tensor) / scales.reshape(*experts, 1, 1)
    scaled = edited(moe, tmp_path / "scaled.gguf", tensors=changes)
    assert same_bits(*(ModelRunner(each, device).logits(TOKENS) for each in (moe, scaled)))
