"""Small seeded random models, saved by transformers and converted by localspec."""

import functools
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from localspec.files.convert import convert_checkpoint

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
# As in the real models, qwen3's heads together are wider than its residual stream.
FAMILY_CONFIG = {"llama": {}, "mistral": {"sliding_window": None}, "qwen2": {}, "qwen3": {"head_dim": 128}}


@functools.cache
def _tokenizer_json(qwen_style: bool) -> str:
    tokenizer = Tokenizer(models.BPE())
    if qwen_style:
        tokenizer.normalizer = normalizers.NFC()
        splitter = pre_tokenizers.Split(Regex(QWEN2_PATTERN), "isolated")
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


def make_checkpoint(folder: Path, family: str, *, seed: int = 0, **config_overrides) -> Path:
    """Saves a model into `folder` and returns it. Models of one family share a tokenizer, whatever the seed."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family, **DEFAULT_CONFIG | FAMILY_CONFIG[family] | config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(0.3 * noise if name.endswith(".bias") else 1 + 0.2 * noise)
            else:
                # Unit gain keeps activations near 1; attention scores and logits get a spread of about 2.
                gain = 2 if any(part in name for part in ("q_proj", "lm_head", "embed_tokens")) else 1
                parameter.copy_(gain * noise / parameter.shape[1] ** 0.5)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_tokenizer_json(family.startswith("qwen"))),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return folder


def make_gguf(folder: Path, family: str, weight_type: str = "F32", *, seed: int = 0, **config_overrides) -> Path:
    """Saves a checkpoint into `folder`, and converts it to a file in that same folder."""
    output = folder / f"{family}-{seed}-{weight_type.lower()}.gguf"
    convert_checkpoint(make_checkpoint(folder, family, seed=seed, **config_overrides), output, weight_type)
    return output


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The path of a Q8_0 GGUF. Its checkpoint is the folder that holds it."""
    return make_gguf(tmp_path_factory.mktemp("tiny-llama"), "llama", "Q8_0")
