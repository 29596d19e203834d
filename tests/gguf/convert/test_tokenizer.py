import io
import json
import subprocess

import pytest
import sentencepiece
from gguf import TokenType
from support.checkpoints import convert, edit_json
from support.tiny_models import CHAT_TEMPLATE, QWEN2_PATTERN, TRAINING_TEXT, VOCABULARY_SIZE
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from localspec.errors import LocalspecError

TEXT = "Hello world!  We've 12345 foxes,\n\n\tthe café's naïve question: 你好 🙂 привет ☃ "


def split_by(pattern):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])


RULES = {
    "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]),
    "qwen2": split_by(QWEN2_PATTERN),
    "qwen35": split_by(QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"^\s\p{L}", r"^\s\p{L}\p{M}")),
    "llama-bpe": split_by(QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
}


def edit_tokenizer(checkpoint, **parts):
    path = str(checkpoint / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(path)
    return tokenizer


def llama_cpp_ids(llama_cpp, file):
    command = [llama_cpp / "llama-tokenize", "-m", file.path, "--ids", "--stdin", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=TEXT.encode(), check=True, capture_output=True).stdout)


@pytest.mark.parametrize("rule", RULES)
def test_the_pre_tokenizer_is_recognised_and_llama_cpp_gives_the_same_ids(llama_cpp, checkpoint, rule):
    tokenizer = edit_tokenizer(checkpoint, pre_tokenizer=RULES[rule])
    file = convert(checkpoint)
    assert file.metadata.string("tokenizer.ggml.pre") == rule
    assert llama_cpp_ids(llama_cpp, file) == tokenizer.encode(TEXT).ids


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"pre_tokenizer": split_by(r"\w+")}, "unknown pre-tokenizer"),
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}, "unknown pre-tokenizer"),
        ({"pre_tokenizer": pre_tokenizers.Whitespace()}, "without byte fallback"),
        ({"normalizer": normalizers.Lowercase()}, "normalizer 'Lowercase'"),
    ],
)
def test_other_tokenizers_are_refused(checkpoint, parts, message):
    edit_tokenizer(checkpoint, **parts)
    with pytest.raises(LocalspecError, match=message):
        convert(checkpoint)


def test_nfc_and_a_leading_bos_are_recorded(checkpoint):
    keys = ("tokenizer.ggml.normalizer.nfc", "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token")
    assert list(map(convert(checkpoint).metadata.flag, keys)) == [False, False, False]
    with_bos = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    post_processor = processors.Sequence([processors.ByteLevel(), with_bos])
    edit_tokenizer(checkpoint, normalizer=normalizers.NFC(), post_processor=post_processor)
    assert list(map(convert(checkpoint).metadata.flag, keys)) == [True, True, False]


def test_a_tokenizer_larger_than_the_model_is_refused(checkpoint):
    (checkpoint / "added_tokens.json").write_text(json.dumps({"<extra>": VOCABULARY_SIZE}))
    with pytest.raises(LocalspecError, match=f"has the id {VOCABULARY_SIZE}"):
        convert(checkpoint)


def test_the_chat_template_comes_from_either_file(checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", chat_template="inline")
    assert convert(checkpoint).metadata.string("tokenizer.chat_template") == CHAT_TEMPLATE
    (checkpoint / "chat_template.jinja").unlink()
    assert convert(checkpoint).metadata.string("tokenizer.chat_template") == "inline"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    metadata = convert(checkpoint).metadata
    assert [metadata.string(f"tokenizer.chat_template{name}") for name in ("", ".tool_use")] == ["plain", "tools"]


def use_sentencepiece(checkpoint, **overrides):
    """Replaces the checkpoint's tokenizer with a tokenizer.model of 440 pieces, trained as Llama's was."""
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "hard_vocab_limit": False,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING_TEXT.splitlines()),
        model_writer=model,
        vocab_size=440,
        minloglevel=2,
        num_threads=1,
        **options | overrides,
    )
    (checkpoint / "tokenizer.model").write_bytes(model.getvalue())
    (checkpoint / "tokenizer.json").unlink()
    (checkpoint / "tokenizer_config.json").write_text('{"bos_token": {"content": "<s>"}, "eos_token": "</s>"}')
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("space_prefix", [True, False])
def test_tokenizer_model_gives_the_ids_of_sentencepiece(llama_cpp, checkpoint, space_prefix):
    processor = use_sentencepiece(checkpoint, add_dummy_prefix=space_prefix)
    assert llama_cpp_ids(llama_cpp, convert(checkpoint)) == processor.encode(TEXT, add_bos=True)


def test_a_sentencepiece_tokenizer_json_gives_the_ids_of_sentencepiece(llama_cpp, checkpoint):
    processor = use_sentencepiece(checkpoint)
    (checkpoint / "tokenizer.model").unlink()
    pieces = [processor.id_to_piece(index) for index in range(len(processor))]
    ids = {piece: len(pieces) - 1 - index for index, piece in enumerate(pieces)}  # so that ids do not tell the order
    halves = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    assert llama_cpp_ids(llama_cpp, convert(checkpoint)) == [ids[pieces[index]] for index in processor.encode(TEXT)]


def test_added_tokens_and_spare_rows_get_their_types(checkpoint):
    use_sentencepiece(checkpoint)
    added = {"440": {"content": "<turn>", "special": True}, "441": {"content": "<think>", "special": False}}
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder=added)
    metadata = convert(checkpoint).metadata
    types = metadata.integers("tokenizer.ggml.token_type")
    assert metadata.strings("tokenizer.ggml.tokens")[440:443] == ["<turn>", "<think>", "[PAD442]"]
    assert types[:4] == [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.BYTE]
    assert types[440:] == [TokenType.CONTROL, TokenType.USER_DEFINED] + [TokenType.UNUSED] * 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "unigram"}, "other than BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalization"),
        ({"byte_fallback": False}, "without byte fallback"),
    ],
)
def test_other_sentencepiece_models_are_refused(checkpoint, overrides, message):
    use_sentencepiece(checkpoint, **overrides)
    with pytest.raises(LocalspecError, match=message):
        convert(checkpoint)


def test_a_piece_that_is_not_utf_8_is_refused(checkpoint):
    use_sentencepiece(checkpoint)
    path = checkpoint / "tokenizer.model"
    path.write_bytes(path.read_bytes().replace(b"<s>", b"<\xff>", 1))
    with pytest.raises(LocalspecError, match=r"tokenizer\.model is damaged"):
        convert(checkpoint)


def test_a_cut_tokenizer_model_is_named(checkpoint):
    use_sentencepiece(checkpoint)
    path = checkpoint / "tokenizer.model"
    content = path.read_bytes()
    for length in range(0, len(content), 211):
        path.write_bytes(content[:length])
        with pytest.raises(LocalspecError, match=r"tokenizer\.model is damaged"):
            convert(checkpoint)
