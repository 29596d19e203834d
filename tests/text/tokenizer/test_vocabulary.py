import pytest
from text.vocabularies import metadata_of

from localspec.errors import LocalspecError
from localspec.text.tokenizer.vocabulary import Vocabulary


def vocabulary_of(tokens, types=None, model="gpt2", **keys):
    return Vocabulary(metadata_of(model=model, tokens=tokens, token_type=types, **keys))


def pieces(vocabulary):
    return [vocabulary.piece(token_id) for token_id in range(len(vocabulary))]


def test_byte_level_pieces():
    vocabulary = vocabulary_of(["Ġa", "Ċ", "Ã", "<|x|>", "<é>", "[PAD5]", "[PAD6]"], [1, 1, 1, 3, 4, 5, 4])
    assert pieces(vocabulary) == [b" a", b"\n", b"\xc3", b"", "<é>".encode(), b"", b""]


def test_sentencepiece_pieces():
    vocabulary = vocabulary_of(["<unk>", "<s>", "</s>", "<0xC3>", "▁é▁"], [2, 3, 3, 6, 1], model="llama")
    assert pieces(vocabulary) == [b"", b"", b"", b"\xc3", " é ".encode()]
    assert (vocabulary.bos_id, vocabulary.eos_id) == (1, 2)


@pytest.mark.parametrize("token_id", [-1, 2])
def test_an_id_out_of_range_has_no_piece(token_id):
    with pytest.raises(LocalspecError, match=f"no token {token_id}.*0 to 1"):
        vocabulary_of(["a", "b"]).piece(token_id)


@pytest.mark.parametrize(
    ("tokens", "keys", "stops"),
    [
        (["a", "b", "c", "d"], {"bos_token_id": 0, "eos_token_id": 1, "eot_token_id": 2, "eom_token_id": 3}, {1, 2, 3}),
        (["a", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "</s>", "<|end|>"], {}, {2, 3, 4, 5}),
        (["a", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], {}, {1, 2, 3}),
        (["a", "<|end_of_text|>", "<fim_pad>", "<reponame>"], {}, {1, 2, 3}),
        (["a", "<|fim_pad|>"], {"fim_pad_token_id": 0}, {0}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {1, 2}),
        (["</s>", "<turn|>", "<|tool_response>"], {}, {1, 2}),
    ],
)
def test_stop_ids(tokens, keys, stops):
    assert vocabulary_of(tokens, **keys).stop_ids == stops


def test_a_mislabelled_end_of_turn_is_a_control_token():
    assert pieces(vocabulary_of(["a", "<|im_end|>"], [1, 4])) == [b"a", b""]


def test_the_first_difference_is_named():
    difference = vocabulary_of(["a", "b", "c"]).first_difference(vocabulary_of(["a", "x", "y"]))
    assert difference == "token 1 is 'b' in one and 'x' in the other"


def test_padding_is_no_difference():
    short = vocabulary_of(["a", "<unused>", "[PAD2]"], [1, 5, 4])
    long = vocabulary_of(["a", "[PAD1]", "<think>", "[PAD3]"], [1, 5, 4, 5])
    assert short.first_difference(long) is None
    assert long.first_difference(short) is None


@pytest.mark.parametrize(
    ("tokens", "types", "keys", "message"),
    [
        ([], [], {}, "no tokens"),
        (["a", "b"], [1], {}, "2 tokens but 1 token types"),
        (["a", "b"], [1, 9], {}, "token 1 has the unknown type 9"),
        (["a", "b"], [1, 6], {}, "byte token 1 is spelled 'b'"),
        (["a", "b"], [1, 1], {"eos_token_id": 2}, "eos_token_id is 2, but there are 2 tokens"),
    ],
)
def test_damage_is_named(tokens, types, keys, message):
    with pytest.raises(LocalspecError, match=f"small.gguf.*{message}"):
        vocabulary_of(tokens, types, **keys)
