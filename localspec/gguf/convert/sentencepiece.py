"""SentencePiece BPE, from tokenizer.model or from a tokenizer.json of that kind."""

import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from gguf import TokenType

from localspec.gguf.convert.settings import Settings, damaged, read_bytes, unsupported
from localspec.gguf.convert.vocabulary import Vocabulary, read_merges, read_tokens, steps

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))

# Field numbers and values of sentencepiece_model.proto. Its piece types are GGUF's token types.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX = 3, 24
_CHARACTER_MAP, _DUMMY_PREFIX, _SQUEEZE_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2


def read_sentencepiece_model(path: Path) -> Vocabulary:
    try:
        model = _repeated_fields(read_bytes(path))
        trainer, normalizer = _fields(b"".join(model[_TRAINER])), _fields(b"".join(model[_NORMALIZER]))
        pieces = dict(enumerate(map(_fields, model[_PIECES])))
        tokens = {index: piece[_TEXT].decode() for index, piece in pieces.items()}
        types = {index: TokenType(piece.get(_TYPE, TokenType.NORMAL)) for index, piece in pieces.items()}
        scores = {index: struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for index, piece in pieces.items()}
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise damaged(path, "it is not a SentencePiece model") from None
    if not normalizer:
        raise damaged(path, "it is cut short")
    if trainer.get(_ALGORITHM, _UNIGRAM) != _BPE:
        raise unsupported(path, "a SentencePiece algorithm other than BPE")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZE_SPACES, True) or trainer.get(_SPACE_AS_SUFFIX):
        raise unsupported(path, "SentencePiece's text normalization")
    _require_byte_tokens(path, tokens)
    return _vocabulary(tokens, types, scores, space_prefix=bool(normalizer.get(_DUMMY_PREFIX, True)))


def read_sentencepiece_json(tokenizer: Settings) -> Vocabulary:
    model = tokenizer.section("model")
    if (kind := model.get("type", str, "BPE")) != "BPE" or not model.get("byte_fallback", bool, False):
        raise unsupported(tokenizer.path, f"a {kind!r} tokenizer without byte fallback or a ByteLevel pre-tokenizer")
    tokens = read_tokens(model)
    _require_byte_tokens(tokenizer.path, tokens)
    unknown = model.get("unk_token", str, None)
    types = {index: TokenType.BYTE for index, token in tokens.items() if token in _BYTE_TOKENS}
    types |= {index: TokenType.UNKNOWN for index, token in tokens.items() if token == unknown}

    # The merges are sorted by the score of the token that they make, so the first rank of each restores that order.
    ranks: dict[str, int] = {}
    for left, right in read_merges(model):
        ranks.setdefault(left + right, len(ranks))
    scores = {index: -float(ranks.get(token, len(ranks))) for index, token in tokens.items()}
    return _vocabulary(tokens, types, scores, space_prefix=_adds_space_prefix(tokenizer))


def _vocabulary(
    tokens: dict[int, str], types: dict[int, TokenType], scores: dict[int, float], *, space_prefix: bool
) -> Vocabulary:
    return Vocabulary({"model": "llama", "pre": "default", "add_space_prefix": space_prefix}, tokens, types, scores)


def _require_byte_tokens(path: Path, tokens: dict[int, str]) -> None:
    if not _BYTE_TOKENS.issubset(tokens.values()):
        raise unsupported(path, "SentencePiece without byte fallback")


def _adds_space_prefix(tokenizer: Settings) -> bool:
    normalizers = steps(tokenizer.section("normalizer"), "normalizers")
    prefix = False
    for step in normalizers + steps(tokenizer.section("pre_tokenizer"), "pretokenizers"):
        match step.values:
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            case {"type": "Prepend", "prepend": "▁"}:
                prefix = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                prefix |= step.get("prepend_scheme", str, "always") != "never"
            case _:
                raise unsupported(tokenizer.path, f"this form of the tokenizer step {step.get('type', str)!r}")
    return prefix


def _fields(message: bytes) -> dict[int, Any]:
    return {number: values[-1] for number, values in _repeated_fields(message).items()}


def _repeated_fields(message: bytes) -> defaultdict[int, list[Any]]:
    """One level of a protobuf message: an int for each varint, bytes for everything else."""
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            fields[number].append(value)
            continue
        length, position = _varint(message, position) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], position)
        if position + length > len(message):
            raise ValueError("a field runs past the end")
        fields[number].append(message[position : position + length])
        position += length
    return fields


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number has no end")
