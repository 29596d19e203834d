"""Files that llama-quantize wrote, run here and by llama.cpp."""

import subprocess

import numpy as np
import pytest
from scipy.special import log_softmax
from support.llama_cpp import next_token_logprobs
from support.passes import ModelRunner, mean_kl
from support.real_models import sample_ids
from support.tiny_models import GEMMA_EXPERTS, make_gguf

from localspec.gguf.reader import open_gguf


def quantized(llama_cpp, source, folder, kind):
    output = folder / f"{kind}.gguf"
    command = [llama_cpp / "llama-quantize", "--allow-requantize", source, output, kind, "2"]
    subprocess.run(command, check=True, capture_output=True)
    return output


def kl_from_llama_cpp(llama_cpp, path, tokens, logits, positions):
    found = next_token_logprobs(llama_cpp, path, [tokens[: position + 1] for position in positions], count=100)
    # Over llama.cpp's hundred likeliest tokens, which hold nearly all the mass.
    ours = [log_softmax(logits[position])[list(each)] for position, each in zip(positions, found, strict=True)]
    return mean_kl(np.array([list(each.values()) for each in found]), np.array(ours))


@pytest.fixture(scope="module")
def tiny_f32(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("tiny-f32"), "qwen3")


@pytest.mark.parametrize(
    "kind",
    [
        "F16",
        "BF16",
        "Q8_0",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "Q2_K",
        "Q3_K",
        "IQ4_NL",
        "IQ4_XS",
        "IQ3_S",
    ],
)
def test_every_type_agrees(llama_cpp, tiny_f32, tmp_path, kind):
    path = quantized(llama_cpp, tiny_f32, tmp_path, kind)
    assert kind in {tensor.type.name for tensor in open_gguf(path).tensors.values()}
    tokens = np.random.default_rng(0).integers(3, 448, 40).tolist()
    assert kl_from_llama_cpp(llama_cpp, path, tokens, ModelRunner(path, "cpu").logits(tokens), range(0, 40, 4)) < 0.004


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in ("qwen35", "qwen35moe", "qwen3moe", "granitemoe", "mistral3", "gemma4")),
        ("gemma4", GEMMA_EXPERTS),
        ("qwen4exp", {"mtp": True}),
        # Without YaRN, whose ramp llama.cpp rounds and this model's definition does not.
        ("gpt-oss", {"rope_parameters": {"rope_type": "default", "rope_theta": 150000.0}}),
    ],
)
def test_each_family_agrees(llama_cpp, tmp_path, family, config):
    path, tokens = make_gguf(tmp_path, family, **config), np.random.default_rng(0).integers(3, 448, 40).tolist()
    logits = ModelRunner(path, "cpu", cache=("f32", "f32")).logits(tokens, [30, 1, 4])
    assert kl_from_llama_cpp(llama_cpp, path, tokens, logits, range(0, 40, 3)) < 1e-6


def test_smollm_in_q4_k_m_agrees(llama_cpp, smollm_gguf, tmp_path):
    path = quantized(llama_cpp, smollm_gguf("F16"), tmp_path, "Q4_K_M")
    tokens = sample_ids(path)
    reference = ModelRunner(path, "torch").logits(tokens)
    assert mean_kl(ModelRunner(path, "cpu").logits(tokens), reference) < 0.004
    # On the quantized file llama.cpp rounds its activations, which alone costs it a KL of 0.004 on this model.
    # On the same weights, decoded by its own tool, it does not, and the two must agree far more closely.
    decoded = quantized(llama_cpp, path, tmp_path, "F32")
    assert kl_from_llama_cpp(llama_cpp, decoded, tokens, reference, range(0, len(tokens), 9)) < 2e-5
