"""A SentencePiece tokenizer.model."""

import io
from contextlib import contextmanager

import sentencepiece

from localspec.gguf.convert.sentencepiece import read_sentencepiece_model


def seeds():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a small model guesses, and a large model checks"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return [model.getvalue()]


@contextmanager
def target(folder):
    def run(data):
        (folder / "tokenizer.model").write_bytes(data)
        vocabulary = read_sentencepiece_model(folder / "tokenizer.model")
        assert vocabulary.tokens.keys() == vocabulary.types.keys() == vocabulary.scores.keys()

    yield run
