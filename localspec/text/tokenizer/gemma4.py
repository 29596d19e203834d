"""Gemma 4's BPE (tokenizer model `gemma4`): SentencePiece's spelling and byte fallback, but merged by rank."""

import re
from functools import partial

import tokenizers
from tokenizers import models

from localspec.gguf.metadata import Metadata
from localspec.text.tokenizer.bpe import Bpe, read_merges
from localspec.text.tokenizer.vocabulary import SPACE_MARK, TokenType, Vocabulary

_SPAN = re.compile(r"\n+|[^\n]+")


class Gemma4Encoder:
    """Encodes text that holds no special tokens. No merge crosses a line's end."""

    adds_bos = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, *, lazy: bool = False) -> None:
        self._bpe = Bpe(partial(_build_tokenizer, metadata, vocabulary), lazy=lazy)

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        spans = _SPAN.findall(text.replace(" ", SPACE_MARK))
        merged = zip(spans, self._bpe.encode(spans), strict=True)
        return [token_id for span, ids in merged for token_id in self._whole_run(span) or ids]

    def _whole_run(self, span: str) -> list[int]:
        """A run of line breaks that is itself a token skips merging."""
        token_id = self._bpe.token_id(span) if span.startswith("\n") else None
        return [] if token_id is None else [token_id]


def _build_tokenizer(metadata: Metadata, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    ids, merges = read_merges(metadata, vocabulary)
    # Nothing splits a line into words, so merges could otherwise assemble a control token from a user's text.
    control = vocabulary.ids_by_text(TokenType.CONTROL)
    merges = [(left, right) for left, right in merges if left + right not in control]
    return tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
