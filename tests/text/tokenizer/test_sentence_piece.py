import pytest
from text.vocabularies import (
    awkward_texts,
    decode,
    llama_tokenize,
    metadata_of,
    sentencepiece_keys,
    trained_sentencepiece,
    write_vocabulary,
)

from localspec.errors import LocalspecError
from localspec.gguf.reader import open_gguf
from localspec.text.tokenizer.tokenizer import Tokenizer


def small_tokenizer(**changes):
    return Tokenizer(metadata_of(**sentencepiece_keys(trained_sentencepiece(), **changes)))


@pytest.mark.parametrize("split_by_whitespace", [True, False])
def test_ids_match_sentencepiece(split_by_whitespace):
    trained = trained_sentencepiece(split_by_whitespace=split_by_whitespace)
    tokenizer = Tokenizer(metadata_of(**sentencepiece_keys(trained)))
    for text in [*awkward_texts(), "", " ", "a\0b"]:
        assert tokenizer.encode(text, add_special=True, parse_special=False) == trained.encode(text, add_bos=True), text


@pytest.mark.parametrize("variant", ["plain", "no prefix", "tied scores", "user-defined"])
def test_ids_match_llama_cpp(variant, llama_cpp, tmp_path):
    keys = sentencepiece_keys(trained_sentencepiece())
    keys |= {
        "plain": {},
        "no prefix": {"add_space_prefix": False, "add_bos_token": False},
        "tied scores": {"scores": [score // 200 for score in keys["scores"]]},
        "user-defined": {
            "tokens": [*keys["tokens"], "<think>", "<think>so"],
            "scores": [*keys["scores"], 0.0, 0.0],
            "token_type": [*keys["token_type"], 4, 4],
        },
    }[variant]
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys)
    tokenizer = Tokenizer(open_gguf(path).metadata)
    text = "".join(awkward_texts())
    expected = llama_tokenize(llama_cpp, path, text, special=True)
    assert tokenizer.encode(text, add_special=True, parse_special=True) == expected


def test_decoding_gives_the_text_after_its_space_prefix():
    tokenizer = small_tokenizer()
    for text in [*awkward_texts(), " " * 50_000, "a" * 50_000]:
        assert decode(tokenizer, tokenizer.encode(text, add_special=True, parse_special=False)) == " " + text


def test_without_byte_tokens_a_strange_character_is_the_unknown_token():
    trained = trained_sentencepiece(byte_fallback=False)
    tokenizer = Tokenizer(metadata_of(**sentencepiece_keys(trained)))
    ids = tokenizer.encode("a ☃ b", add_special=False, parse_special=False)
    assert ids == trained.encode("a ☃ b")
    assert trained.unk_id() in ids


def test_scores_must_cover_the_tokens():
    with pytest.raises(LocalspecError, match="900 tokens but 2 scores"):
        small_tokenizer(scores=[0.0, 0.0])
