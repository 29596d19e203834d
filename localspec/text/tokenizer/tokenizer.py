"""Text to token ids, from a GGUF file's metadata."""

import re
from collections.abc import Iterable, Mapping

from localspec.gguf.metadata import Metadata
from localspec.text.tokenizer.byte_level import ByteLevelEncoder
from localspec.text.tokenizer.gemma4 import Gemma4Encoder
from localspec.text.tokenizer.sentence_piece import SentencePieceEncoder
from localspec.text.tokenizer.vocabulary import BYTE_LEVEL, GEMMA4, TokenType, Vocabulary, damaged_tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts at a position, as group 1. With no texts it never matches."""
    alternatives = "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True) if text)
    return re.compile(f"({alternatives or '(?!)'})")


class _Literals:
    """Special tokens, which are matched literally before BPE runs."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
        self._pattern = any_of(ids)

    def split(self, text: str) -> list[str | int]:
        parts = self._pattern.split(text)  # text, literal, text, ..., text
        return [self._ids[part] if index % 2 else part for index, part in enumerate(parts) if part]


class Tokenizer:
    """Thread-safe."""

    def __init__(self, metadata: Metadata, *, lazy: bool = False) -> None:
        """`lazy` is for a caller that may encode nothing: the merges, which take long, are read at the first use."""
        self.vocabulary = vocabulary = Vocabulary(metadata)
        self._encoder = _encoder(metadata, vocabulary, lazy=lazy)

        self.control_ids = vocabulary.ids_by_text(TokenType.CONTROL, TokenType.UNKNOWN)
        user_defined = vocabulary.ids_by_text(TokenType.USER_DEFINED)
        self._user_defined = _Literals(user_defined)
        self._all_special = _Literals(user_defined | self.control_ids)

        # Gemma 4's first files say not to add BOS, though the model needs it.
        adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", self._encoder.adds_bos) or vocabulary.model == GEMMA4
        adds_eos = metadata.flag("tokenizer.ggml.add_eos_token", False)
        # What `add_special` puts around a text: one id, or none.
        self.added_bos = [_added_token(metadata, "bos", vocabulary.bos_id)] if adds_bos else []
        self.added_eos = [_added_token(metadata, "eos", vocabulary.eos_id)] if adds_eos else []

    def encode(self, text: str, *, add_special: bool, parse_special: bool, continues: bool = False) -> list[int]:
        """`add_special` adds the BOS and EOS that the file asks for, unless the text already has them there.

        `parse_special` matches control tokens in the text. User-defined tokens are always matched.
        `continues`: the ids must decode to exactly this text, so it gets no space prefix.
        """
        text = _SURROGATE.sub("\ufffd", text)
        ids: list[int] = []
        for part in self.split_at_special(text) if parse_special else self._user_defined.split(text):
            ids += [part] if isinstance(part, int) else self._encoder.encode(part, continues=continues)
        if add_special and ids[:1] != self.added_bos:
            ids[:0] = self.added_bos
        if add_special and ids[-1:] != self.added_eos:
            ids += self.added_eos
        return ids

    def split_at_special(self, text: str) -> list[str | int]:
        """The ids of the control and user-defined tokens in the text, and the spans between them."""
        return self._all_special.split(text)


def _encoder(
    metadata: Metadata, vocabulary: Vocabulary, *, lazy: bool
) -> ByteLevelEncoder | Gemma4Encoder | SentencePieceEncoder:
    if vocabulary.model == BYTE_LEVEL:
        return ByteLevelEncoder(metadata, vocabulary, lazy=lazy)
    if vocabulary.model == GEMMA4:
        return Gemma4Encoder(metadata, vocabulary, lazy=lazy)
    return SentencePieceEncoder(metadata, vocabulary)


def _added_token(metadata: Metadata, name: str, token_id: int | None) -> int:
    if token_id is None:
        raise damaged_tokenizer(metadata, f"it adds {name.upper()} but has no tokenizer.ggml.{name}_token_id")
    return token_id
