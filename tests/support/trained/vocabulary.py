"""A byte-level vocabulary in which a byte's id is its value."""

import gguf

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
MERGES = ["t h", "th e"]
VOCABULARY_SIZE = 288
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _byte_tokens() -> list[str]:
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    synthetic_models = iter(range(256, 512))
    return [chr(byte if byte in printable else next(synthetic_models)) for byte in range(256)]


_NORMAL_TOKENS = _byte_tokens() + [merge.replace(" ", "") for merge in MERGES]
_USED_TOKENS = _NORMAL_TOKENS + SPECIAL_TOKENS
_FILLER_TOKENS = [f"[PAD{token}]" for token in range(len(_USED_TOKENS), VOCABULARY_SIZE)]

END_TOKEN = _USED_TOKENS.index("<|im_end|>")
MASK_TOKEN = _USED_TOKENS.index("<|mask|>")


def add_tokenizer(writer: gguf.GGUFWriter) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(_USED_TOKENS + _FILLER_TOKENS)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(_NORMAL_TOKENS)
        + [gguf.TokenType.CONTROL] * len(SPECIAL_TOKENS)
        + [gguf.TokenType.UNUSED] * len(_FILLER_TOKENS)
    )
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(_USED_TOKENS.index("<|endoftext|>"))
    writer.add_eos_token_id(END_TOKEN)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
