"""The vocabulary: each token's text and type, and the end-of-generation tokens."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from gguf import TokenType as TokenType
from gguf.vocab import bytes_to_unicode

from localspec.errors import LocalspecError
from localspec.gguf.metadata import Metadata

BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
GEMMA4 = "gemma4"
SPACE_MARK = "\u2581"  # how SentencePiece spells a space

_STOP_TEXTS = frozenset(
    {
        "<|im_end|>",
        "<|endoftext|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<end_of_turn>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
        "<|return|>",
        "<|call|>",
        "</s>",
        "<|end|>",
    }
)
# Fill-in-the-middle separators stop a reply too. They are found by text when the file has no key for them.
_SEPARATOR_TEXTS = {
    "fim_pad": ("<|fim_pad|>", "<fim_pad>"),
    "fim_rep": ("<|repo_name|>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# Likewise the tokens of a fill-in-the-middle prompt, as Qwen, StarCoder, DeepSeek and Code Llama spell them.
_FIM_TEXTS = {
    "pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "▁<PRE>"),
    "suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "▁<SUF>"),
    "mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "▁<MID>"),
    "rep": _SEPARATOR_TEXTS["fim_rep"],
    "sep": _SEPARATOR_TEXTS["fim_sep"],
}
# Gemma 4's control tokens that converters label as user-defined. As such, a tool's result could end its own string.
_GEMMA4_MARKUP = frozenset({"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'})
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_PADDING_TEXT = re.compile(r"\[PAD\d+\]")
_BYTE_TEXT = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.model = model = metadata.string("tokenizer.ggml.model")
        if model not in (BYTE_LEVEL, SENTENCEPIECE, GEMMA4):
            raise LocalspecError(
                f"{metadata.path}: the tokenizer model {model!r} is not supported. "
                f"Choose a file with {BYTE_LEVEL!r} (byte-level BPE), {SENTENCEPIECE!r} (SentencePiece) or {GEMMA4!r}."
            )
        self.tokens = tokens = metadata.strings("tokenizer.ggml.tokens")  # as the file spells them
        if not tokens:
            raise damaged_tokenizer(metadata, "it has no tokens")
        self.types = _read_types(metadata, tokens)  # a TokenType for each token
        ids = _read_named_ids(metadata, len(tokens), _SENTENCEPIECE_IDS if model == SENTENCEPIECE else {})

        stops_by_text = _find_stops_by_text(tokens, ids)
        for token_id in stops_by_text:
            # Converters often mislabel these. As ordinary tokens, a message could end its own turn with one.
            self.types[token_id] = TokenType.CONTROL
        stops_by_key = [ids[name] for name in ("eos", "eot", "eom", *_SEPARATOR_TEXTS) if name in ids]
        self.stop_ids = frozenset(stops_by_text + stops_by_key)
        # Harmony's <|end|> ends a message, and not the reply.
        self.message_end_ids = self.stop_ids | {tokens.index("<|end|>")} if "<|end|>" in tokens else self.stop_ids
        self.suppressed_ids = frozenset(metadata.integers("tokenizer.ggml.suppress_tokens", []))  # never sampled
        if not all(0 <= token_id < len(tokens) for token_id in self.suppressed_ids):
            raise damaged_tokenizer(metadata, f"it suppresses a token that is not among its {len(tokens)}")
        self.bos_id, self.eos_id, self.unknown_id = ids.get("bos"), ids.get("eos"), ids.get("unknown")
        self._named_ids = ids

    @cached_property
    def fim_ids(self) -> dict[str, int]:
        """Those that it has of pre, suf, mid, rep and sep."""
        roles = {text: role for role, texts in _FIM_TEXTS.items() for text in texts}
        by_text = {roles[text]: token_id for token_id, text in enumerate(self.tokens) if text in roles}
        return by_text | {
            role: self._named_ids[key] for role in _FIM_TEXTS if (key := f"fim_{role}") in self._named_ids
        }

    def __len__(self) -> int:
        return len(self.tokens)

    def ids_by_text(self, *types: TokenType) -> dict[str, int]:
        """The tokens of these types. Where two are spelled alike the later one counts, as in llama.cpp."""
        wanted = frozenset(types)
        return {self.tokens[token_id]: token_id for token_id, kind in enumerate(self.types) if kind in wanted}

    def piece(self, token_id: int) -> bytes:
        """What the token adds to a reply: maybe part of a character, and nothing for control tokens and padding."""
        if not 0 <= token_id < len(self.tokens):
            raise LocalspecError(f"There is no token {token_id}. This model's ids run from 0 to {len(self) - 1}.")
        text = self.tokens[token_id]
        match self.types[token_id]:
            case TokenType.NORMAL if self.model == BYTE_LEVEL:
                return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in text)
            case TokenType.NORMAL:
                return text.replace(SPACE_MARK, " ").encode()
            case TokenType.USER_DEFINED:
                return text.encode()
            case TokenType.BYTE:
                return bytes.fromhex(text[3:5])
            case _:
                return b""

    def first_difference(self, other: "Vocabulary") -> str | None:
        """Describes the first id whose text differs. Padding, and ids that one side lacks, are ignored."""
        for token_id, (ours, theirs) in enumerate(zip(self.tokens, other.tokens, strict=False)):
            if ours != theirs and TokenType.UNUSED not in (self.types[token_id], other.types[token_id]):
                return f"token {token_id} is {ours!r} in one and {theirs!r} in the other"
        return None


def damaged_tokenizer(metadata: Metadata, cause: str) -> LocalspecError:
    return LocalspecError(f"{metadata.path}: the tokenizer is damaged: {cause}. Download or convert the file again.")


def _read_types(metadata: Metadata, tokens: Sequence[str]) -> list[int]:
    key = "tokenizer.ggml.token_type"
    types = list(metadata.integers(key)) if key in metadata else [TokenType.NORMAL.value] * len(tokens)
    if len(types) != len(tokens):
        raise damaged_tokenizer(metadata, f"it has {len(tokens)} tokens but {len(types)} token types")
    if strange := set(types) - set(TokenType):
        raise damaged_tokenizer(metadata, f"token {types.index(min(strange))} has the unknown type {min(strange)}")
    normal = TokenType.NORMAL
    for token_id in [token_id for token_id, kind in enumerate(types) if kind != normal]:
        text = tokens[token_id]
        if types[token_id] == TokenType.BYTE and not _BYTE_TEXT.fullmatch(text):
            raise damaged_tokenizer(metadata, f"the byte token {token_id} is spelled {text[:40]!r}")
        if _PADDING_TEXT.fullmatch(text):  # older converters label padding as user-defined
            types[token_id] = TokenType.UNUSED
        if text in _GEMMA4_MARKUP:
            types[token_id] = TokenType.CONTROL
    return types


def _read_named_ids(metadata: Metadata, token_count: int, defaults: Mapping[str, int]) -> dict[str, int]:
    ids = dict(defaults)
    for name in ("bos", "eos", "eot", "eom", "unknown", "fim_pre", "fim_suf", "fim_mid", *_SEPARATOR_TEXTS):
        key = f"tokenizer.ggml.{name}_token_id"
        if key in metadata:
            ids[name] = metadata.integer(key)
        if name in ids and not 0 <= ids[name] < token_count:
            raise damaged_tokenizer(metadata, f"{key} is {ids[name]}, but there are {token_count} tokens")
    return ids


def _find_stops_by_text(tokens: Sequence[str], named_ids: Mapping[str, int]) -> list[int]:
    texts = _STOP_TEXTS.union(*(each for name, each in _SEPARATOR_TEXTS.items() if name not in named_ids))
    found = {text: token_id for token_id, text in enumerate(tokens) if text in texts}
    if "<|return|>" in found and "<|call|>" in found:  # gpt-oss ends each part of a reply with <|end|>
        found.pop("<|end|>", None)
    if "<|tool_response>" in found:  # to Gemma 4, </s> is an HTML tag
        found.pop("</s>", None)
    return list(found.values())
