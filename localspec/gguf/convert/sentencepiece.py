"""SentencePiece BPE, from tokenizer.model or from a tokenizer.json of that kind."""

from pathlib import Path

from gguf import TokenType

from localspec.gguf.convert.settings import Keys, Settings, damaged, read_bytes, unsupported
from localspec.gguf.convert.vocabulary import Vocabulary, read_merges, read_tokens, steps

_KEYS: Keys = {"model": "llama", "pre": "default"}
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def read_sentencepiece_model(path: Path) -> Vocabulary:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(read_bytes(path))
    except (DecodeError, UnicodeDecodeError):
        raise damaged(path, "it is not a SentencePiece model") from None
    trainer, normalizer, pieces = model.trainer_spec, model.normalizer_spec, dict(enumerate(model.pieces))
    tokens = {index: piece.piece for index, piece in pieces.items()}
    if not all(isinstance(token, str) for token in tokens.values()):  # protobuf gives bytes for invalid UTF-8
        raise damaged(path, "one of its pieces is not UTF-8")
    if not normalizer.ListFields():  # it is stored last
        raise damaged(path, "it is cut short")
    if trainer.model_type != TrainerSpec.BPE:
        raise unsupported(path, "a SentencePiece algorithm other than BPE")
    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces or trainer.treat_whitespace_as_suffix:
        raise unsupported(path, "SentencePiece's text normalization")
    _require_byte_tokens(path, tokens)
    types = {index: TokenType(piece.type) for index, piece in pieces.items()}  # GGUF took over its numbering
    scores = {index: piece.score for index, piece in pieces.items()}
    return Vocabulary(_KEYS | {"add_space_prefix": normalizer.add_dummy_prefix}, tokens, types, scores)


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
    return Vocabulary(_KEYS | {"add_space_prefix": _adds_space_prefix(tokenizer)}, tokens, types, scores)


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
