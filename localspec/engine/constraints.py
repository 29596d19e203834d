"""Logits constraints: forced tokens that close the thinking, and the grammar of the answer.

Every change of constraint is a function of the tokens so far, and ends the round. So a reply is the same whatever was
drafted, and rounds of thinking do not pay for the masks of a grammar that binds only afterwards.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from localspec.text.reader import ReplyReader
from localspec.text.thinking import Phase

if TYPE_CHECKING:
    from localspec.text.grammar.matcher import Matcher


class Constraints:
    def __init__(
        self, reader: ReplyReader, encode: Callable[[str], list[int]], budget: int | None, matcher: "Matcher | None"
    ) -> None:
        self._reader, self._encode, self._budget, self._matcher = reader, encode, budget, matcher
        self._thought = 0  # tokens
        self.forced: list[int] = []  # the next tokens, whatever the model says
        self._close_if_spent()

    @property
    def grammar(self) -> "Matcher | None":
        """That constrains the next token."""
        return None if self.forced or self._thinking else self._matcher

    def may_change(self, count: int) -> bool:
        """Within as many tokens, which neither open nor close the thinking, nor end the reply."""
        spent = self._budget is not None and self._thinking and self._thought + count >= self._budget
        return bool(spent or self.forced or self.grammar)

    def substitute(self, piece: bytes, *, ends_reply: bool) -> int | None:
        """The token to put in place of one that must not stand."""
        if not self._thinking or self.forced:
            return None
        if ends_reply and not self._reader.thinking.final_calls():
            self.forced = self._encode(self._reader.thinking.closing())
        elif self._matcher:
            # Where the closing tag is several tokens, its last may run on into the answer, past the grammar.
            held, tag = self._reader.thinking.held.encode(), self._reader.thinking.tags.close.encode()
            thought, _, answer = (held + piece).partition(tag)
            if answer.strip(b"\n"):
                self.forced = self._encode((thought + tag)[len(held) :].decode(errors="replace"))
        return self.forced[0] if self.forced else None

    def accept(self, token: int, grammar: "Matcher | None") -> bool:
        """Advances past a token that was sampled under `grammar`. False if the round must end there."""
        if grammar:
            grammar.take(token)
        if self.forced:
            del self.forced[0]
        else:
            self._thought += 1
            if self._close_if_spent():
                return False
        return self.grammar is grammar

    @property
    def _thinking(self) -> bool:
        return self._reader.thinking.phase == Phase.THINKING

    def _close_if_spent(self) -> bool:
        spent = self._budget is not None and self._thought >= self._budget
        if spent and self._thinking and not self._reader.mid_character:
            self.forced = self._encode(self._reader.thinking.closing())
        return bool(self.forced)
