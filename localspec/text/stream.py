"""Turns a reply's tokens into text as they arrive, and watches for stop strings."""

import codecs
from collections.abc import Sequence

from localspec.errors import LocalspecError
from localspec.text.vocabulary import Vocabulary


class TextStream:
    """The text that comes out does not depend on how it was cut into tokens.

    So the stop string that counts is the one that is complete first, and the longest of those that end together.
    """

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str] = ()) -> None:
        if "" in stop:
            raise LocalspecError("A stop string is empty, so it would end every reply at once. Remove it.")
        self._vocabulary = vocabulary
        self._stops = tuple(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # the beginning of a stop string, perhaps
        self.stop_string: str | None = None  # the one that ended the text

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int) -> str:
        """The new text that is safe to show. After a stop string there is none."""
        return self._release(self._decoder.decode(self._vocabulary.piece(token_id)))

    def finish(self) -> str:
        """The text that was held back. An unfinished character becomes U+FFFD."""
        text = self._release(self._decoder.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new_text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new_text
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            _, start, self.stop_string = min(matches)
            self._held = ""
            return text[:start]
        safe = min((_start_of_unfinished(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_unfinished(stop: str, text: str) -> int:
    """Where the longest end of the text that begins the stop string starts; the text's length if none does."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
