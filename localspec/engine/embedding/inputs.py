"""From an embedding request's inputs to token ids."""

from collections.abc import Sequence

from localspec.errors import ContextOverflowError, LocalspecError
from localspec.gguf.metadata import Metadata
from localspec.text.tokenizer.tokenizer import Tokenizer

_MOST_COMPOSED = 4  # characters that NFC makes one


class InputEncoder:
    """Thread-safe."""

    def __init__(self, metadata: Metadata, context: int) -> None:
        self._tokenizer, self._context = Tokenizer(metadata), context
        self._most_characters = _MOST_COMPOSED * max(map(len, self._tokenizer.vocabulary.tokens))  # of one token

    def encode(self, index: int, given: str | Sequence[int]) -> list[int]:
        """`index` is its place in the request, for errors."""
        if isinstance(given, str):
            if len(given) > self._context * self._most_characters:
                raise self._too_long(index, f"{len(given):,} characters")
            # Unlike a prompt, a text gets its BOS and EOS even if it has them already, as it does in llama.cpp.
            plain = self._tokenizer.encode(given, add_special=False, parse_special=True)
            ids = self._tokenizer.added_bos + plain + self._tokenizer.added_eos
        else:
            ids = list(given)
        if not ids:
            raise LocalspecError(f"Input {index} is empty. Give some text to embed.")
        if len(ids) > self._context:
            raise self._too_long(index, f"{len(ids):,} tokens")
        size = len(self._tokenizer.vocabulary)
        if not 0 <= min(ids) <= max(ids) < size:
            raise LocalspecError(f"The token ids of input {index} must be from 0 to {size - 1}.")
        return ids

    def _too_long(self, index: int, size: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"Input {index} has {size}, and this model's maximum context length is {self._context} tokens. "
            "Split it, or raise the model's context in models.toml."
        )
