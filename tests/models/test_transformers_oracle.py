"""The reference back end against transformers, and the cpu back end against the reference."""

import numpy as np
import pytest
import torch
from support.passes import ModelRunner, mean_kl, relative_error, same_bits
from support.real_models import sample_ids
from support.tiny_models import GEMMA_EXPERTS, VOCABULARY_SIZE, load_checkpoint, make_gguf

EXACT_CACHE = ("f32", "f32")
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY_SIZE, 90).tolist()


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 20000.0, **settings}}


CONFIGS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama tied, linear": ("llama", {"tie_word_embeddings": True, **rope("linear", factor=3.0)}),
    "llama 3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "qwen2": ("qwen2", {}),
    "qwen2 yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=512)),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3moe", {}),
    "qwen35": ("qwen35", {}),
    "qwen35 tied, with an MTP head": ("qwen35", {"tie_word_embeddings": True, "mtp": True}),
    "qwen35moe": ("qwen35moe", {}),
    "qwen4exp, with an MTP head": ("qwen4exp", {"mtp": True}),
    "gemma4": ("gemma4", {}),
    "gemma4 with experts": ("gemma4", GEMMA_EXPERTS),
    "gpt-oss": ("gpt-oss", {}),
    "granitemoe": ("granitemoe", {}),
    "mistral3": ("mistral3", {}),
}


def transformers_logits(checkpoint, tokens):
    with torch.no_grad():
        return load_checkpoint(checkpoint)(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("name", CONFIGS)
def test_small_models_match_transformers(name, tmp_path):
    family, config = CONFIGS[name]
    path = make_gguf(tmp_path, family, **config)
    expected = transformers_logits(tmp_path, TOKENS)
    for device in ("torch", "cpu"):
        assert relative_error(ModelRunner(path, device, cache=EXACT_CACHE).logits(TOKENS, [70, 1, 9]), expected) < 1e-4


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "qwen4exp"])
def test_a_prompt_that_goes_round_every_ring_matches_transformers(family, tmp_path):
    """Passes are as long as the rings allow, and the end token, which cuts n-grams, is among the tokens."""
    path, tokens = make_gguf(tmp_path, family), np.random.default_rng(1).integers(0, VOCABULARY_SIZE, 600)
    tokens[[0, 231, 232, 400]] = 2
    expected = transformers_logits(tmp_path, tokens.tolist())
    for device in ("torch", "cpu"):
        runner = ModelRunner(path, device, 600, EXACT_CACHE, prefill_rows=232)
        assert all(state.slot_rows == 1 for state in runner.layout.states)
        assert relative_error(runner.logits(tokens, [232, 1, 9, 232, 16]), expected) < 1e-4


@pytest.fixture(scope="module")
def sample(smollm_gguf):
    return sample_ids(smollm_gguf("Q8_0"))


def test_smollm_matches_transformers(smollm_checkpoint, smollm_gguf, sample):
    ours = ModelRunner(smollm_gguf("BF16"), "torch", cache=EXACT_CACHE).logits(sample)
    assert relative_error(ours, transformers_logits(smollm_checkpoint, sample)) < 1e-4


@pytest.mark.parametrize("weight_type", ["F16", "Q8_0", "Q4_0"])
def test_smollm_on_the_cpu_is_close_to_the_reference(smollm_gguf, sample, weight_type):
    ours, expected = (ModelRunner(smollm_gguf(weight_type), device).logits(sample) for device in ("cpu", "torch"))
    assert mean_kl(ours, expected) < 0.004


def test_smollm_has_the_same_bits_at_1_to_16_rows(smollm_gguf, sample):
    runner, ids = ModelRunner(smollm_gguf("Q4_0"), "cpu"), sample[:136]
    assert len(ids) == sum(range(1, 17))
    assert same_bits(runner.logits(ids, 1), runner.logits(ids, list(range(1, 17))))


def test_a_whole_model_has_the_same_bits_at_1_to_16_rows_in_every_build(new_device, tiny_llama):
    runner, ids = ModelRunner(tiny_llama, new_device()), np.resize(TOKENS, 136)
    assert same_bits(runner.logits(ids, 1), runner.logits(ids, list(range(1, 17))))
