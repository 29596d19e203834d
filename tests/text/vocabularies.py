"""Small vocabularies, awkward text, and llama.cpp's opinion of it."""

import io
import json
import random
import subprocess
from functools import cache
from pathlib import Path

import gguf
import sentencepiece
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from localspec.gguf.metadata import Metadata
from localspec.text.tokenizer.vocabulary import TokenType

AWKWARD = [
    "Hello, world! The quick brown fox jumps over the lazy dog.",
    " leading, trailing and   inner    spaces     ",
    " " * 37 + "x" + " " * 18,
    "\n",
    "a\r\nb\r\n\r\n  \r\n\tc\n\n\n \n d\t\t\n",
    "def f(x):\n    if x:\n        return {'a': [1, 2]}  # ok\n\n",
    "1 12 123 1234 1234567 3.14159 1,000,000 x86_64   42 ½ ² ٣٤٥٦ Ⅷ",
    "I'm sure they've said it's fine, we'll see; DON'T, I'M, He'D, 'tis y'all's ''s it’s",
    "camelCaseWord HTTPServer ALLCAPS iPhone McDonald's",
    "😀 👩‍👩‍👧‍👦 🇯🇵🇫🇷 ❤️ ok👍🏽ok",
    "cafe\u0301 café a\u0308\u0323b \u0301alone नमस्ते दुनिया สวัสดี",
    "日本語のテキスト、中文文本。한국어 텍스트 Привет, мир! مرحبا بالعالم",
    "no\u00a0break\u2003em\u3000wide\u200bzero\u2028line\ufeffmark \x0b\x0c \x7f",
    "https://example.com/a/b?c=1&d=2#e ../x//\n/y $5+<3>=^~|`z` !!!???...\n\n",
    "a" * 70 + " " + "ab" * 30 + " " + "=" * 50,
    "<|im_start|>user\nhi <|im_end|> <|im_end|><|im_end|>x<|im_end<|endoftext|>",
    "<think>so</think> <think> <thin <s>one</s> two<s> three",
]


def awkward_texts():
    """The samples, and seeded shuffles of their fragments, which put unlike things side by side."""
    rng = random.Random(0)
    whole = "".join(AWKWARD)
    cuts = [[rng.randrange(len(whole)) for _ in range(30)] for _ in range(60)]
    return AWKWARD + ["".join(whole[at : at + rng.randint(1, 8)] for at in starts) for starts in cuts]


def metadata_of(**keys):
    """Keywords are keys under `tokenizer.ggml.`, and `chat_template`. None leaves a key out."""
    return Metadata(Path("small.gguf"), _full_names(keys))


def decode(tokenizer, ids):
    """As a reply would show them: no control tokens, and U+FFFD for invalid bytes."""
    return b"".join(map(tokenizer.vocabulary.piece, ids)).decode(errors="replace")


def _full_names(keys):
    return {
        ("tokenizer." if name == "chat_template" else "tokenizer.ggml.") + name: value
        for name, value in keys.items()
        if value is not None
    }


def write_vocabulary(path, keys):
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in _full_names(keys).items():
        kind = gguf.GGUFValueType.UINT32 if name.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def llama_tokenize(llama_cpp, model, text, *, special):
    """`special` turns both the added BOS and the parsing of control tokens on or off."""
    options = [] if special else ["--no-bos", "--no-parse-special"]
    command = [llama_cpp / "llama-tokenize", "-m", model, "--stdin", "--ids", "--no-escape", *options]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


@cache
def _train_byte_level():
    # Trained with no splitting, so its merges cross every boundary and a misplaced split changes the ids.
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, max_token_length=6, show_progress=False)
    trained.train_from_iterator(awkward_texts(), trainer)
    model = json.loads(trained.to_str())["model"]
    # No merge leads to the last token, so only pre-tokenizers that keep whole tokens find it.
    return [*sorted(model["vocab"], key=model["vocab"].get), "ĠMcDonald"], model["merges"]


def byte_level_keys(**changes):
    normal, merges = _train_byte_level()
    control, user_defined = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], ["<think>", "</think>"]
    types = [TokenType.NORMAL] * len(normal) + [TokenType.CONTROL] * 3 + [TokenType.USER_DEFINED] * 2
    return {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": normal + control + user_defined,
        "token_type": [int(kind) for kind in types],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": len(normal),
        "eos_token_id": len(normal) + 2,
    } | changes


@cache
def trained_sentencepiece(*, byte_fallback=True, split_by_whitespace=True):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(awkward_texts()),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        character_coverage=0.98,
        byte_fallback=byte_fallback,
        split_by_whitespace=split_by_whitespace,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_keys(trained, **changes):
    def type_of(token_id):
        tests = {
            TokenType.UNKNOWN: trained.is_unknown,
            TokenType.CONTROL: trained.is_control,
            TokenType.BYTE: trained.is_byte,
        }
        return int(next((kind for kind, test in tests.items() if test(token_id)), TokenType.NORMAL))

    ids = range(trained.vocab_size())
    return {
        "model": "llama",
        "tokens": [trained.id_to_piece(token_id) for token_id in ids],
        "scores": [trained.get_score(token_id) for token_id in ids],
        "token_type": [type_of(token_id) for token_id in ids],
    } | changes
