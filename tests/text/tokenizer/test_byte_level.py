import sys
import threading
import unicodedata

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from text.vocabularies import awkward_texts, byte_level_keys, decode, llama_tokenize, metadata_of, write_vocabulary
from tokenizers import models, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

from localspec.errors import ContextOverflowError, LocalspecError
from localspec.gguf.reader import open_gguf
from localspec.text.tokenizer.bpe import MAX_CHARACTERS
from localspec.text.tokenizer.byte_level import PRE_TOKENIZERS
from localspec.text.tokenizer.tokenizer import Tokenizer


def small_tokenizer(**changes):
    return Tokenizer(metadata_of(**byte_level_keys(**changes)))


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special=False, parse_special=False)


@pytest.fixture(scope="module")
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="module")
def smollm(smollm_gguf):
    return Tokenizer(open_gguf(smollm_gguf("Q8_0")).metadata)


@pytest.mark.parametrize("parse_special", [True, False])
def test_smollm_matches_its_original_tokenizer(smollm, smollm_checkpoint, parse_special):
    original = tokenizers.Tokenizer.from_file(str(smollm_checkpoint / "tokenizer.json"))
    original.encode_special_tokens = not parse_special
    for text in [*awkward_texts(), "", "a\0b", "no token for \x04 this byte"]:
        assert smollm.encode(text, add_special=True, parse_special=parse_special) == original.encode(text).ids, text


@pytest.mark.parametrize("special", [True, False])
def test_smollm_matches_llama_cpp(smollm, smollm_gguf, llama_cpp, special):
    text = "".join(awkward_texts())
    expected = llama_tokenize(llama_cpp, smollm_gguf("Q8_0"), text, special=special)
    assert smollm.encode(text, add_special=special, parse_special=special) == expected


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_matches_llama_cpp(pre, llama_cpp, tmp_path):
    path = write_vocabulary(tmp_path / "vocabulary.gguf", byte_level_keys(pre=pre))
    tokenizer = Tokenizer(open_gguf(path).metadata)
    text = "".join(awkward_texts())
    if pre in ("gpt-4o", "tekken"):  # llama.cpp cuts words at combining marks, which the original patterns do not
        text = "".join(character for character in text if not unicodedata.category(character).startswith("M"))
    for special in (True, False):
        expected = llama_tokenize(llama_cpp, path, text, special=special)
        assert tokenizer.encode(text, add_special=special, parse_special=special) == expected


def test_the_small_vocabulary_tells_the_pre_tokenizers_apart():
    text = "".join(awkward_texts())
    distinct = ["default", "gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "gpt-4o", "tekken"]
    assert len({tuple(plain(small_tokenizer(pre=pre), text)) for pre in distinct}) == len(distinct)


@pytest.mark.parametrize("pre", ["gpt-4o", "tekken"])
def test_combining_marks_stay_inside_a_word(pre):
    tokens = ["e", "Ì", "ģ", "Ìģ", "eÌģ", "eÌģe"]  # Ìģ spells the bytes of U+0301
    keys = {"model": "gpt2", "tokens": tokens, "merges": ["Ì ģ", "e Ìģ", "eÌģ e"], "bos_token_id": 0}
    assert plain(Tokenizer(metadata_of(pre=pre, **keys)), "e\u0301e") == [5]
    assert plain(Tokenizer(metadata_of(pre="qwen2", **keys)), "e\u0301e") == [0, 3, 0]


def original_of(pre, ids, merges):
    """The family's tokenizer as transformers defines it, on the small vocabulary."""
    classes = {"gpt-2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer"}
    if pre in classes:
        return getattr(transformers, classes[pre])(vocab=ids, merges=merges).backend_tokenizer
    original = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    original.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return original


@pytest.mark.parametrize("pre", ["gpt-2", "qwen2", "qwen35", "llama-bpe"])
def test_families_match_transformers(pre):
    keys = byte_level_keys(pre=pre, **{"normalizer.nfc": pre.startswith("qwen")})
    ids = {token: token_id for token_id, token in enumerate(keys["tokens"])}
    original = original_of(pre, ids, [tuple(merge.split(" ")) for merge in keys["merges"]])
    original.add_tokens(keys["tokens"][-5:])
    tokenizer = Tokenizer(metadata_of(**keys))
    for text in awkward_texts():
        assert tokenizer.encode(text, add_special=False, parse_special=True) == original.encode(text).ids, text


@given(st.text())
def test_decoding_undoes_encoding(tokenizer, text):
    assert decode(tokenizer, plain(tokenizer, text)) == text


def test_lone_surrogates_become_replacement_characters_and_nul_survives(tokenizer):
    assert decode(tokenizer, plain(tokenizer, "a\ud83db\0c\udcff")) == "a\ufffdb\0c\ufffd"


@pytest.mark.parametrize("pre", ["smollm", "qwen35", "gpt-4o"])
@pytest.mark.parametrize("unit", [" ", "A", "\n "])
def test_long_runs_survive(pre, unit):
    tokenizer = small_tokenizer(pre=pre)
    text = unit * 100_000 + "!"
    assert decode(tokenizer, plain(tokenizer, text)) == text


def test_other_threads_run_while_a_text_is_tokenized(tokenizer):
    encoding = threading.Thread(target=plain, args=(tokenizer, "many words " * 30_000))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that this thread goes on only when the other gives up the GIL
    try:
        encoding.start()
        assert encoding.is_alive()
    finally:
        sys.setswitchinterval(interval)
        encoding.join()


def test_text_beyond_any_context_is_refused(tokenizer):
    with pytest.raises(ContextOverflowError, match="3,000,001 characters"):
        plain(tokenizer, " " * (MAX_CHARACTERS + 1))


def test_bos_and_eos_are_added_as_the_file_asks_and_never_twice():
    tokenizer = small_tokenizer(add_bos_token=True, add_eos_token=True)
    expected = [tokenizer.vocabulary.bos_id, *plain(tokenizer, "hi"), tokenizer.vocabulary.eos_id]
    assert tokenizer.encode("hi", add_special=True, parse_special=True) == expected
    assert tokenizer.encode("<|endoftext|>hi<|im_end|>", add_special=True, parse_special=True) == expected
    without = small_tokenizer(pre="llama-bpe", add_bos_token=False)
    assert without.encode("", add_special=True, parse_special=True) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "tokenizer model 'bert' is not supported"),
        ({"pre": "falcon"}, "pre-tokenizer 'falcon' is not supported"),
        ({"pre": None}, "lacks the key tokenizer.ggml.pre"),
        ({"merges": ["a"]}, "the merge 'a' does not join"),
        ({"merges": ["<|endoftext|> <|endoftext|>"]}, "does not join"),
        ({"add_bos_token": True, "bos_token_id": None}, "adds BOS but has no"),
    ],
)
def test_an_unusable_tokenizer_is_refused_by_name(changes, message):
    with pytest.raises(LocalspecError, match=f"small.gguf.*{message}"):
        small_tokenizer(**changes)
