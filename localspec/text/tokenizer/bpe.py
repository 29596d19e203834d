"""What the tokenizers that merge by rank share, on the `tokenizers` library."""

import os
from collections.abc import Callable
from functools import cached_property

import tokenizers

from localspec.errors import ContextOverflowError
from localspec.gguf.metadata import Metadata
from localspec.text.tokenizer.vocabulary import Vocabulary, damaged_tokenizer

# The library's regex engine panics on a longer run of one kind of character. No context holds this much text.
MAX_CHARACTERS = 3_000_000

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a batch is one text, so a pool would only take cores


class Bpe:
    """With `lazy`, the merges, which take long to read, are read at the first use."""

    def __init__(self, build: Callable[[], tokenizers.Tokenizer], *, lazy: bool) -> None:
        self._build = build
        if not lazy:
            self._tokenizer = build()

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return self._build()

    def token_id(self, text: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(text)
        return token_id

    def encode(self, texts: list[str]) -> list[list[int]]:
        if (length := sum(map(len, texts))) > MAX_CHARACTERS:
            raise ContextOverflowError(
                f"The text has {length:,} characters, and the tokenizer takes {MAX_CHARACTERS:,}. Shorten it."
            )
        # Unlike encode(), this releases the GIL, so replies go on while a long prompt is tokenized.
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def read_merges(metadata: Metadata, vocabulary: Vocabulary) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Each token's id, and the merges in order of rank."""
    ids = dict(zip(vocabulary.tokens, range(len(vocabulary)), strict=True))
    merges = []
    for merge in metadata.strings("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        # Checked here because the library answers some bad merges with a Rust panic.
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged_tokenizer(metadata, f"the merge {merge[:40]!r} does not join two tokens into a third")
        merges.append((left, right))
    return ids, merges
