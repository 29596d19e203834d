"""What the converter writes, run by llama.cpp and compared with transformers."""

import subprocess

import numpy as np
import pytest
import torch
from support.checkpoints import convert, weight_bytes
from support.llama_cpp import next_token_logprobs
from support.tiny_models import VOCABULARY_SIZE, make_gguf
from transformers import AutoModelForCausalLM

from localspec.gguf.reader import open_gguf

SCALED = {"factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 50000.0}
MODELS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3, tied": (
        "llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "mistral, linear": ("mistral", {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3moe", {}),
    "qwen35 with MTP": ("qwen35", {"mtp": True}),
    "qwen35, tied, irregular layers": (
        "qwen35",
        {"tie_word_embeddings": True, "layer_types": ["full_attention", "linear_attention"] * 2},
    ),
    "qwen35moe with MTP": ("qwen35moe", {"mtp": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_log_probabilities_of_transformers(llama_cpp, tmp_path, name):
    family, overrides = MODELS[name]
    model = make_gguf(tmp_path, family, **overrides)
    prompt = np.random.default_rng(0).integers(3, VOCABULARY_SIZE, 100).tolist()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([prompt])).logits[0, -1]

    [found] = next_token_logprobs(llama_cpp, model, [prompt])
    assert logits.std() > 1
    assert len(found) == 20
    np.testing.assert_allclose(list(found.values()), logits.log_softmax(0)[list(found)], atol=2e-3)


def test_llama_cpp_runs_a_converted_real_model(llama_cpp, smollm_gguf):
    options = ["-p", "The capital of France is", "-n", "2", "--temp", "0", "-no-cnv", "-t", "1", "-c", "256"]
    command = [llama_cpp / "llama-completion", "-m", smollm_gguf("Q8_0"), *options]
    assert b"Paris" in subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL).stdout


@pytest.mark.parametrize("weight_type", ["Q8_0", "Q4_0"])
def test_quantized_weights_are_those_of_llama_quantize(llama_cpp, checkpoint, tmp_path, weight_type):
    theirs = tmp_path / "theirs.gguf"
    options = ["--pure", "--output-tensor-type", "q8_0"]
    command = [llama_cpp / "llama-quantize", *options, convert(checkpoint).path, theirs, weight_type, "1"]
    subprocess.run(command, check=True, capture_output=True)
    assert weight_bytes(convert(checkpoint, weight_type)) == weight_bytes(open_gguf(theirs))
