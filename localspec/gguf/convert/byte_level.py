"""Byte-level BPE from tokenizer.json. A GGUF stores only the name of the pre-tokenizer."""

from localspec.gguf.convert.settings import Settings, unsupported
from localspec.gguf.convert.vocabulary import Vocabulary, read_merges, read_tokens, steps

_WORD_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_RULE_OF_PATTERN = {
    _WORD_START + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES: "qwen2",
    _WORD_START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES: "qwen35",
    _WORD_START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES: "llama-bpe",
}


def is_byte_level(tokenizer: Settings) -> bool:
    return any(step.get("type", str) == "ByteLevel" for step in _pre_tokenizers(tokenizer))


def read_byte_level(tokenizer: Settings) -> Vocabulary:
    model = tokenizer.section("model")
    if (kind := model.get("type", str, "BPE")) != "BPE":
        raise unsupported(tokenizer.path, f"a {kind!r} tokenizer")
    rule = _pre_tokenizer_name(tokenizer)
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"):
        if model.values.get(option) and (option, rule) != ("ignore_merges", "llama-bpe"):
            raise unsupported(tokenizer.path, f"{option} with the {rule} pre-tokenizer")
    normalizers = {step.get("type", str) for step in steps(tokenizer.section("normalizer"), "normalizers")}
    if unknown := normalizers - {"NFC"}:
        raise unsupported(tokenizer.path, f"the normalizer {min(unknown)!r}")

    keys = {
        "model": "gpt2",
        "pre": rule,
        "merges": [f"{left} {right}" for left, right in read_merges(model)],
        "normalizer.nfc": "NFC" in normalizers,
    }
    return Vocabulary(keys, read_tokens(model))


def _pre_tokenizers(tokenizer: Settings) -> list[Settings]:
    return steps(tokenizer.section("pre_tokenizer"), "pretokenizers")


def _pre_tokenizer_name(tokenizer: Settings) -> str:
    *splitters, last = [step.values for step in _pre_tokenizers(tokenizer)]
    if last["type"] == "ByteLevel" and not last.get("add_prefix_space"):
        match splitters, last.get("use_regex", True):
            case [], True:
                return "gpt-2"
            case [{"type": "Digits", "individual_digits": True}], True:
                return "smollm"
            case [
                {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}
            ], False if pattern in _RULE_OF_PATTERN:
                return _RULE_OF_PATTERN[pattern]
    known = ", ".join(["gpt-2", "smollm", *_RULE_OF_PATTERN.values()])
    raise unsupported(tokenizer.path, f"an unknown pre-tokenizer (known: {known})")
