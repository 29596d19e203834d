import json

import pytest
import tokenizers
import transformers
from text.vocabularies import awkward_texts, decode, llama_tokenize, metadata_of, write_vocabulary
from tokenizers import models, trainers

from localspec.gguf.reader import open_gguf
from localspec.text.tokenizer.tokenizer import Tokenizer
from localspec.text.tokenizer.vocabulary import TokenType

CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>"]
QUOTE = '<|"|>'


@pytest.fixture(scope="module")
def keys():
    """Merges cross spaces, and the rarer characters have no token."""
    trained = tokenizers.Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=1200, limit_alphabet=90, max_token_length=6, show_progress=False)
    trained.train_from_iterator("".join(awkward_texts()).replace(" ", "▁").split("\n"), trainer)
    model = json.loads(trained.to_str())["model"]
    normal = [*sorted(model["vocab"], key=model["vocab"].get), "\n", "\n\n"]
    groups = {
        TokenType.CONTROL: CONTROL,
        TokenType.USER_DEFINED: [QUOTE],
        TokenType.BYTE: [f"<0x{byte:02X}>" for byte in range(256)],
        TokenType.NORMAL: normal,
    }
    return {
        "model": "gemma4",
        "tokens": [token for tokens in groups.values() for token in tokens],
        "token_type": [int(kind) for kind, tokens in groups.items() for _ in tokens],
        "merges": ["\n \n", *(" ".join(pair) for pair in model["merges"])],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "add_bos_token": False,
    }


def test_it_matches_transformers_and_decodes_back(keys):
    ids = {token: token_id for token_id, token in enumerate(keys["tokens"])}
    original = transformers.GemmaTokenizer(vocab=ids, merges=[tuple(merge.split(" ")) for merge in keys["merges"]])
    tokenizer, kinds = Tokenizer(metadata_of(**keys)), set()
    for text in awkward_texts():
        ours = tokenizer.encode(text, add_special=False, parse_special=False)
        assert ours == original.encode(text, add_special_tokens=False), text
        assert decode(tokenizer, ours) == text
        kinds |= {keys["token_type"][token] for token in ours}
    assert kinds == {TokenType.NORMAL, TokenType.BYTE}


def test_it_matches_llama_cpp_which_always_adds_bos(keys, llama_cpp, tmp_path):
    no_merge_leads_here = {"tokens": [*keys["tokens"], "\n\n\n"], "token_type": [*keys["token_type"], 1]}
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys | no_merge_leads_here)
    text = f"<turn|> {QUOTE}\n\n\n\n\n".join(awkward_texts())
    ours = Tokenizer(open_gguf(path).metadata).encode(text, add_special=True, parse_special=True)
    assert ours == llama_tokenize(llama_cpp, path, text, special=True)
    assert ours[0] == keys["bos_token_id"] and len(keys["tokens"]) in ours


def test_plain_text_gives_no_control_token():
    tokens = ["<bos>", "<eos>", QUOTE, *'<>eos|"', "<e", "<eo", "<eos"]
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [3, 3, 4, *[1] * 10], "bos_token_id": 0}
    tokenizer = Tokenizer(metadata_of(merges=["< e", "<e o", "<eo s", "<eos >"], **keys))
    text = f"<eos>{QUOTE}"
    assert decode(tokenizer, tokenizer.encode(text, add_special=False, parse_special=False)) == text
    assert tokenizer.encode(text, add_special=False, parse_special=True) == [1, 2]
