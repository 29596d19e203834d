"""A model that is not exactly what its family expects is refused at start, by name."""

from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.gguf_edit import edited
from support.replies import open_engine, reply

from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.gguf.reader import GgufFile, GgufTensor
from localspec.models.blocks import Experts
from localspec.models.weights import Weights
from localspec.program.operands import RMSNorm

TERNARY = GgufTensor("", Type.TQ2_0, (256, 512), np.zeros(256 * 2 * 66, np.uint8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"tensors": {"blk.0.attn_k.weight": np.ones((256, 256))}}, r"blk.0.attn_k.weight in the shape \[256, 256\]"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4)}}, "no part of a llama model: 'blk.0.attn_sinks.weight'"),
        ({"tensors": {"output_norm.weight": np.full(256, np.nan)}}, "damaged: the tensor output_norm.weight"),
        ({"tensors": {"token_embd.weight": np.ones((400, 256))}}, "token_embd.weight in the shape"),
        ({"tensors": {"blk.0.ffn_down.weight": TERNARY}}, "blk.0.ffn_down.weight is of type TQ2_0"),
        ({"keys": {"general.architecture": "mamba"}}, "'mamba' model, and localspec runs llama"),
        ({"keys": {"llama.block_count": 1}}, "no part of a llama model: 'blk.1"),
        ({"keys": {"llama.block_count": 2**31 - 1}}, "lacks the tensor blk.2"),
        ({"keys": {"llama.attention.head_count": 0}}, "head_count to 0"),
        ({"keys": {"llama.attention.head_count_kv": 3}}, "cannot share evenly"),
        ({"keys": {"llama.attention.key_length": 384, "llama.attention.value_length": 384}}, "heads of size 384"),
        ({"keys": {"llama.rope.dimension_count": 66}}, "turns 66 of a head's 64"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"keys": {"llama.embedding_length": None}}, "lacks the key llama.embedding_length"),
        ({"keys": {"llama.attention.head_count": 2**20}}, "head_count to 1048576, and localspec runs 1 to 1024"),
        ({"keys": {"llama.attention.layer_norm_rms_epsilon": 1e-40}}, "epsilon to .*, which is impossible"),
        ({"keys": {"llama.rope.freq_base": 1e38}}, "freq_base to .*, which is impossible"),
        ({"tensors": {"rope_freqs.weight": np.zeros(32)}}, "divisors that are not positive"),
        ({"tensors": {"rope_freqs.weight": np.full(32, 1e-44)}}, "beyond the range of fp32"),
        ({"keys": {"prism.hadamard.block": 64}}, "rotated weights"),
    ],
)
def test_refused_with_the_cause(tiny_llama, tmp_path, changes, message):
    with pytest.raises(LocalspecError, match=message) as refusal:
        open_engine(edited(tiny_llama, tmp_path / "model.gguf", **changes))
    assert str(refusal.value).count("\n") <= 1


def test_weights_that_are_not_numbers_give_an_error_and_no_text(tiny_llama, tmp_path):
    path = edited(tiny_llama, tmp_path / "model.gguf", tensors={"blk.0.ffn_up.weight": np.full((512, 256), np.nan)})
    with pytest.raises(LocalspecError, match="damaged"):
        reply(open_engine(path), "Hello")


@pytest.mark.parametrize(
    ("keys", "read", "message"),
    [
        ({}, lambda weights: weights.matrix("wide", 1, 2**17 + 1), "rows of 131073 in the tensor wide.weight"),
        ({"tokenizer.ggml.tokens": []}, Weights.vocabulary, "has 0 tokens"),
        ({"tokenizer.ggml.tokens": ["a"] * (2**20 + 1)}, Weights.vocabulary, "has 1048577 tokens"),
        (
            {"llama.embedding_length": 32, "llama.expert_count": 1, "llama.expert_feed_forward_length": 2**15 + 1},
            lambda weights: Experts(weights, "blk.0", RMSNorm(np.ones(32), 1)),
            "expert_feed_forward_length to 32769",
        ),
    ],
)
def test_sizes_that_the_kernels_could_not_count_are_refused(keys, read, message):
    metadata = Metadata(Path(), keys | {"general.architecture": "llama"})
    with pytest.raises(LocalspecError, match=message):
        read(Weights(GgufFile(Path(), metadata, {}, 0)))
