"""SentencePiece BPE (tokenizer model `llama`).

The `tokenizers` library merges by rank, which cannot express "best score, then leftmost". Scores do tie (every run
of spaces has the same one in Llama 2 and Mistral), so the merging is done here.
"""

import heapq
import re

from localspec.gguf.metadata import Metadata
from localspec.text.tokenizer.vocabulary import SPACE_MARK, TokenType, Vocabulary, damaged_tokenizer


class SentencePieceEncoder:
    """Encodes text that holds no special tokens."""

    adds_bos = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        self._scores = metadata.numbers("tokenizer.ggml.scores")
        if len(self._scores) != len(vocabulary):
            raise damaged_tokenizer(metadata, f"it has {len(vocabulary)} tokens but {len(self._scores)} scores")
        self._prefix = SPACE_MARK if metadata.flag("tokenizer.ggml.add_space_prefix", True) else ""
        self._ids = vocabulary.ids_by_text(TokenType.NORMAL, TokenType.USER_DEFINED)
        self._byte_ids = {vocabulary.piece(i)[0]: i for i in vocabulary.ids_by_text(TokenType.BYTE).values()}
        self._unknown_id = vocabulary.unknown_id

        # No merge crosses a space unless some token has a space after that character, so words merge on their own.
        inner = [token for token in self._ids if SPACE_MARK in token[1:]]
        joiners = {token[at - 1] for token in inner for at in range(1, len(token)) if token[at] == SPACE_MARK}
        self._word_start = re.compile(f"(?<![{re.escape(''.join(sorted(joiners)) + SPACE_MARK)}])(?={SPACE_MARK})")

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        words = self._word_start.split(("" if continues else self._prefix) + text.replace(" ", SPACE_MARK))
        ids_of_word = {word: self._encode_word(word) for word in set(words)}
        return [token_id for word in words for token_id in ids_of_word[word]]

    def _encode_word(self, word: str) -> list[int]:
        ids = []
        for symbol in self._merge(word):
            ids += [self._ids[symbol]] if symbol in self._ids else self._byte_fallback(symbol)
        return ids

    def _merge(self, word: str) -> list[str]:
        """Starts from characters and joins the best-scoring pair of neighbours until none makes a token."""
        size = len(word)
        end_of = {start: start + 1 for start in range(size)}  # the live symbols, in order: word[start:end]
        start_of = {end: start for start, end in end_of.items()}
        pairs: list[tuple[float, int, int, int]] = []  # a heap of (-score, start, middle, end)

        def offer_pair_at(middle: int) -> None:
            if 0 < middle < size:
                start, end = start_of[middle], end_of[middle]
                if (token_id := self._ids.get(word[start:end])) is not None:
                    heapq.heappush(pairs, (-self._scores[token_id], start, middle, end))

        for middle in range(1, size):
            offer_pair_at(middle)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if end_of.get(start) == middle and end_of[middle] == end:  # else one half has since merged elsewhere
                del end_of[middle]
                end_of[start], start_of[end] = end, start
                offer_pair_at(start)
                offer_pair_at(end)
        return [word[start:end] for start, end in end_of.items()]

    def _byte_fallback(self, character: str) -> list[int]:
        encoded = character.encode()
        if all(byte in self._byte_ids for byte in encoded):
            return [self._byte_ids[byte] for byte in encoded]
        assert self._unknown_id is not None  # SentencePiece vocabularies default it to 0
        return [self._unknown_id]
