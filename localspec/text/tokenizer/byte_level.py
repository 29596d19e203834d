"""Byte-level BPE (tokenizer model `gpt2`) on the `tokenizers` library."""

from dataclasses import dataclass
from functools import partial

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.text.tokenizer.bpe import Bpe, read_merges
from localspec.text.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class PreTokenizer:
    """What a value of `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each cuts the pieces of the one before; text between matches is a piece too
    adds_bos: bool = False
    ignore_merges: bool = False  # a piece that is itself a token skips merging


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_QWEN2 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35 = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_LLAMA3 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_GPT4O = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES

PRE_TOKENIZERS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
    "gpt-2": PreTokenizer((_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2,))),
    "qwen35": PreTokenizer((_QWEN35,)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), PreTokenizer((_LLAMA3,), adds_bos=True, ignore_merges=True)),
    "glm4": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "gpt-4o": PreTokenizer((_GPT4O,)),
    "tekken": PreTokenizer((_TEKKEN,), adds_bos=True, ignore_merges=True),
}


class ByteLevelEncoder:
    """Encodes text that holds no special tokens."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary, *, lazy: bool = False) -> None:
        name = metadata.string("tokenizer.ggml.pre")
        if name not in PRE_TOKENIZERS:
            raise LocalspecError(
                f"{metadata.path}: the pre-tokenizer {name!r} is not supported. "
                f"Choose a file with one of {', '.join(sorted(PRE_TOKENIZERS))}."
            )
        pre = PRE_TOKENIZERS[name]
        self.adds_bos = pre.adds_bos
        self._bpe = Bpe(partial(_build_tokenizer, metadata, vocabulary, pre), lazy=lazy)

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        return self._bpe.encode([text])[0]


def _build_tokenizer(metadata: Metadata, vocabulary: Vocabulary, pre: PreTokenizer) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.BPE(*read_merges(metadata, vocabulary), ignore_merges=pre.ignore_merges))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    if metadata.flag("tokenizer.ggml.normalizer.nfc", False):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer
