"""A made-up byte-level BPE vocabulary with the size and the special ids of Qwen3.5's."""

import itertools
import string
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

# The vocabulary ends with special and filler tokens. Of 248,320 tokens, the first of those has the id 248044.
_TAIL_LENGTH = 276
_CONTROL = {0: "<|endoftext|>", 1: "<|im_start|>", 2: "<|im_end|>"}  # by place in the tail
_CONTROL |= {9: "<|vision_start|>", 10: "<|vision_end|>", 12: "<|image_pad|>"}
_LITERAL = {
    14: "<tool_call>",
    15: "</tool_call>",
    22: "<tool_response>",
    23: "</tool_response>",
    24: "<think>",
    25: "</think>",
}
_MASK_PLACE = 26
_SPACE = "Ġ"
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tokenizer_keys(size: int, *, with_mask: bool) -> dict[str, Any]:
    """The same for every model of one vocabulary size, so that one can draft for another."""
    tail_start, single_bytes = size - _TAIL_LENGTH, [*bytes_to_unicode().values()]
    merges = dict(itertools.islice(_merges(), tail_start - len(single_bytes)))
    tail = [(f"[PAD{token}]", TokenType.UNUSED) for token in range(tail_start, size)]
    for texts, token_type in ((_CONTROL, TokenType.CONTROL), (_LITERAL, TokenType.USER_DEFINED)):
        for place, text in texts.items():
            tail[place] = (text, token_type)
    keys = {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": [*single_bytes, *merges, *(text for text, _ in tail)],
        "token_type": [int(TokenType.NORMAL)] * tail_start + [int(token_type) for _, token_type in tail],
        "merges": list(merges.values()),
        "bos_token_id": tail_start,
        "padding_token_id": tail_start,
        "eos_token_id": tail_start + 2,
        "add_bos_token": False,
    }
    if with_mask:
        keys["mask_token_id"] = tail_start + _MASK_PLACE
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": _CHAT_TEMPLATE}


def _merges() -> Iterator[tuple[str, str]]:
    """(token, "left right") without end: all short runs of letters, then longer ones at random.

    The short runs keep English text at two or three letters a token. The rest bring the header to its real size.
    """
    tokens = [_SPACE, *string.ascii_lowercase]
    for length in (1, 2):
        for left, right in itertools.product([each for each in tokens if len(each) == length], string.ascii_lowercase):
            tokens.append(left + right)
            yield left + right, f"{left} {right}"
    endings = [token for token in tokens if not token.startswith(_SPACE)]
    known, rng = set(tokens), np.random.default_rng(0)
    while True:
        for first, second in rng.integers((len(tokens), len(endings)), size=(1 << 14, 2)).tolist():
            left, right = tokens[first], endings[second]
            if (token := left + right) not in known:
                known.add(token)
                tokens.append(token)
                yield token, f"{left} {right}"
