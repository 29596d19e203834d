"""Token masks for a grammar, from llguidance."""

from collections.abc import Callable, Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from localspec.errors import LocalspecError
from localspec.text.tokenizer.tokenizer import Tokenizer

# Far above what the checks of each value and the limits of a schema leave, so that no reply fails in its middle.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=200_000,
    step_max_items=5_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=4_000_000,
    verbose_errors=False,
)


class _Pieces:
    """A vocabulary in the form that llguidance.TokenizerWrapper reads.

    The garbage collector cannot see llguidance's reference to it, so it must not keep `piece`, and so its owner.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, piece: Callable[[int], bytes], end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_ids[0]
        pieces = list(map(piece, range(len(tokenizer.vocabulary))))
        self._silent = {token for token, text in enumerate(pieces) if not text}
        pieces = [b"" if token in end_ids else text for token, text in enumerate(pieces)]
        self.special_token_ids = [token for token, text in enumerate(pieces) if not text]
        self.tokens = [text or b"<[%d]>" % token for token, text in enumerate(pieces)]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("Only whole characters can be encoded.")  # this is how the wrapper finds that out
        ids = []
        for part in self._tokenizer.split_at_special(text):
            if isinstance(part, int) and part not in self._silent:
                ids.append(part)
            else:
                spelling = self._tokenizer.vocabulary.tokens[part] if isinstance(part, int) else part
                ids += self._tokenizer.encode(spelling, add_special=False, parse_special=False, continues=True)
        return ids


class GrammarCompiler:
    """Slow to build, as it indexes the vocabulary. `width` is the number of logits."""

    def __init__(self, tokenizer: Tokenizer, piece: Callable[[int], bytes], width: int) -> None:
        end_ids = sorted(tokenizer.vocabulary.stop_ids)
        if not end_ids:
            raise LocalspecError("This model has no end-of-sequence token, so it cannot be held to a grammar.")
        pieces = llguidance.TokenizerWrapper(_Pieces(tokenizer, piece, end_ids))
        try:
            self._tokenizer = llguidance.LLTokenizer(pieces, n_vocab=width, eos_token=end_ids)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which no module exports
                raise
            raise LocalspecError(
                "This model's tokens are too long to index, so it cannot be held to a grammar."
            ) from None
        self._words = -(-width // 32)

    def compile(self, grammar: str) -> "Matcher":
        return Matcher(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS), self._words)


class Matcher:
    """One reply's grammar state."""

    def __init__(self, matcher: llguidance.LLMatcher, words: int) -> None:
        self._matcher, self._words = matcher, words
        self.masks([])  # some grammar errors show only at the first mask

    def masks(self, drafts: Sequence[int]) -> NDArray[np.uint32]:
        """[row, word]: a bit for each token allowed after the first `row` drafts.

        The verifier stops at the first draft that is not allowed, so the rows after it only repeat its mask.
        """
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        rows = [self._mask(ahead)]
        for draft in drafts:
            if not rows[-1][draft >> 5] >> (draft & 31) & 1:
                break
            ahead.consume_token(draft)
            rows.append(self._mask(ahead))
        return np.stack(rows + rows[-1:] * (len(drafts) + 1 - len(rows)))

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)

    def begin_with(self, tokens: list[int]) -> bool:
        """Takes the tokens if the grammar allows them all, and returns whether it does."""
        return self._matcher.validate_tokens(tokens) == len(tokens) and self._matcher.consume_tokens(tokens)

    def _mask(self, matcher: llguidance.LLMatcher) -> NDArray[np.uint32]:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._words]  # it may have a spare word
        if matcher.is_error():
            cause = matcher.get_error().strip().partition("\n")[0][:300]
            raise LocalspecError(f"The schema or grammar cannot be enforced: {cause}. Simplify it.")
        return mask
