"""The synthetic models against the published figures of the files that they stand for."""

import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support.llama_cpp import next_token_logprobs

from localspec.errors import LocalspecError
from localspec.gguf.dequantize import decode_rows
from localspec.gguf.reader import open_gguf
from localspec.gguf.synthetic.kinds import KINDS
from localspec.gguf.synthetic.writer import write_synthetic_model
from localspec.text.tokenizer.vocabulary import Vocabulary

TINY = "tiny-MXFP4-native"


@pytest.fixture(scope="module")
def synthetic_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")

    def opened(kind):
        if not (path := folder / f"{kind}.gguf").exists():
            write_synthetic_model(path, kind)
        return open_gguf(path)

    return opened


def parameters(file):
    return sum(math.prod(tensor.shape) for tensor in file.tensors.values())


def shares_of_bytes(file):
    shares = Counter()
    for tensor in file.tensors.values():
        shares[tensor.type.name] += tensor.data.size / file.size_bytes
    return shares


def types_of(file, *names):
    return [file.tensors[f"{name}.weight"].type.name for name in names]


def test_the_headline_file(synthetic_model):
    file = synthetic_model("UD-Q4_K_XL")
    assert (len(file.tensors), parameters(file)) == (866, 27_320_697_856)
    assert file.size_bytes == pytest.approx(17_559_178_144, rel=0.001)
    assert file.path.stat().st_blocks * 512 < 20e6 + shares_of_bytes(file)["F32"] * file.size_bytes
    counts = {"F32": 360, "Q5_K": 191, "Q8_0": 110, "IQ4_XS": 70, "Q4_K": 69, "Q6_K": 56, "IQ4_NL": 6, "Q3_K": 3}
    assert Counter(tensor.type.name for tensor in file.tensors.values()) == counts | {"IQ3_S": 1}
    shapes = {
        "output": (248320, 5120),
        "blk.0.attn_qkv": (10240, 5120),
        "blk.0.ssm_out": (5120, 6144),
        "blk.3.attn_q": (12288, 5120),
        "blk.64.ffn_down": (5120, 17408),
        "blk.64.nextn.eh_proj": (5120, 10240),
    }
    assert {name: file.tensors[f"{name}.weight"].shape for name in shapes} == shapes


def test_the_file_whose_header_is_known(synthetic_model):
    file = synthetic_model("UD-Q4_K_M")
    assert file.size_bytes == pytest.approx(16_464_440_224, abs=5e6)  # the vocabulary is made up
    counts = {"F32": 360, "Q5_K": 131, "IQ4_XS": 117, "Q8_0": 106, "Q4_K": 104, "Q6_K": 30, "Q3_K": 7, "IQ4_NL": 7}
    assert Counter(tensor.type.name for tensor in file.tensors.values()) == counts | {"IQ3_S": 4}
    assert types_of(file, "blk.0.ffn_up", "blk.3.attn_output", "blk.3.ffn_down") == ["Q3_K", "Q6_K", "IQ4_NL"]
    head = [f"blk.64.{role}" for role in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_down")]
    assert (
        types_of(file, *head)
        == types_of(synthetic_model("UD-Q4_K_XL"), *head)
        == ["Q6_K", "Q8_0", "Q8_0", *["Q6_K"] * 3]
    )


@pytest.mark.parametrize("roles", [("ffn_gate", "ffn_up"), ("attn_qkv", "attn_gate"), ("attn_q", "attn_k", "attn_v")])
def test_matrices_that_share_an_input_often_differ_in_type(synthetic_model, roles):
    file = synthetic_model("UD-Q4_K_XL")
    layers = [layer for layer in range(65) if f"blk.{layer}.{roles[0]}.weight" in file.tensors]
    mixed = [len(set(types_of(file, *(f"blk.{layer}.{role}" for role in roles)))) > 1 for layer in layers]
    assert np.mean(mixed) > 0.5


def test_the_vocabulary_has_qwens_size_and_special_ids(synthetic_model):
    metadata = synthetic_model("UD-Q4_K_XL").metadata
    tokens, merges = metadata.strings("tokenizer.ggml.tokens"), metadata.strings("tokenizer.ggml.merges")
    assert len(set(tokens)) == len(tokens) == 248320
    assert [merge.replace(" ", "") for merge in merges] == list(tokens[256:248044])
    assert {part for merge in merges for part in merge.split(" ")} <= set(tokens)
    special = {248044: "<|endoftext|>", 248045: "<|im_start|>", 248058: "<tool_call>", 248069: "</think>"}
    assert {token: tokens[token] for token in special} == special
    assert tokens[metadata.integer("tokenizer.ggml.eos_token_id")] == tokens[248046] == "<|im_end|>"


def test_the_six_bit_file(synthetic_model):
    file = synthetic_model("UD-Q6_K_XL")
    assert file.size_bytes == pytest.approx(25_299_061_664, rel=0.002)
    assert shares_of_bytes(file) == pytest.approx({"Q8_0": 0.535, "Q6_K": 0.422, "Q5_K": 0.042, "F32": 0}, abs=0.003)


def test_the_mxfp4_files(synthetic_model):
    names = ("token_embd", "output", "blk.0.ssm_alpha", "blk.63.ffn_up", "blk.64.ffn_up", "blk.64.nextn.eh_proj")
    assert types_of(synthetic_model("MXFP4"), *names) == ["MXFP4", "Q6_K", "MXFP4", "MXFP4", "MXFP4", "MXFP4"]
    native = synthetic_model("MXFP4-native")
    assert types_of(native, *names) == ["BF16", "BF16", "MXFP4", "MXFP4", "BF16", "BF16"]
    assert shares_of_bytes(native)["MXFP4"] * native.size_bytes == pytest.approx(12.9e9, rel=0.005)


def test_the_drafter(synthetic_model):
    file, target = synthetic_model("DFlash2"), synthetic_model("UD-Q4_K_XL")
    assert (len(file.tensors), parameters(file)) == (81, 1_924_404_480)
    assert file.size_bytes == pytest.approx(1_143_006_816, rel=0.002)
    assert file.metadata.integer("tokenizer.ggml.mask_token_id") == 248070
    assert not Vocabulary(target.metadata).first_difference(Vocabulary(file.metadata))


def test_the_small_model_has_every_type_of_the_headline_file(synthetic_model):
    file = synthetic_model("2B")
    assert parameters(file) == pytest.approx(2e9, rel=0.1)
    assert shares_of_bytes(file).keys() == shares_of_bytes(synthetic_model("UD-Q4_K_XL")).keys()


def test_random_weights_are_seeded_and_of_unit_gain(tmp_path):
    command = [sys.executable, "-m", "localspec.files.synthetic", TINY, tmp_path / "a.gguf", "--random"]
    subprocess.run(command, check=True)
    write_synthetic_model(tmp_path / "b.gguf", TINY, random=True)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    for name, tensor in open_gguf(tmp_path / "a.gguf").tensors.items():
        values = decode_rows(tensor)
        if tensor.type.name != "F32":
            assert values.std() * tensor.shape[1] ** 0.5 == pytest.approx(1, rel=0.25), name
        if name.endswith("ssm_a"):
            assert (values < 0).all()
        if name == "output.weight":  # equal rows would tie for the best logit
            assert len(np.unique(values, axis=0)) == len(values)


def test_llama_cpp_runs_a_filled_synthetic_model(llama_cpp, tmp_path):
    write_synthetic_model(tmp_path / "tiny.gguf", TINY, random=True)
    [found] = next_token_logprobs(llama_cpp, tmp_path / "tiny.gguf", [list(range(300, 340))])
    assert len(set(found.values())) == 20
    assert all(-7 < logprob < -1 for logprob in found.values())


def test_only_a_synthetic_model_is_replaced(tiny_llama, tmp_path):
    path = tmp_path / "model.gguf"
    for content, message in [(b"notes", "not a GGUF file"), (tiny_llama.read_bytes(), "not a synthetic one")]:
        path.write_bytes(content)
        with pytest.raises(LocalspecError, match=message):
            write_synthetic_model(path, TINY)
        assert path.read_bytes() == content
    path.unlink()
    write_synthetic_model(path, TINY)
    write_synthetic_model(path, TINY, random=True)
    assert open_gguf(path).tensors["output.weight"].data.any()


def test_an_unknown_kind_lists_the_known_ones(tmp_path):
    with pytest.raises(LocalspecError, match=", ".join(KINDS)):
        write_synthetic_model(tmp_path / "model.gguf", "Q4")
