"""Watches text for stop strings as it arrives."""

from collections.abc import Sequence

from localspec.errors import LocalspecError


class StopStrings:
    """The text that comes out does not depend on how it is chunked.

    So the stop string that counts is the one that is complete first, and the longest of those that end together.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        if "" in stop:
            raise LocalspecError("A stop string is empty, so it would end every reply at once. Remove it.")
        self.stops = tuple(stop)
        self.held = ""  # the beginning of a stop string, perhaps
        self.found: str | None = None  # the one that ended the text

    def push(self, new_text: str) -> str:
        """The new text that is safe to show. After a stop string there is none."""
        if self.found:
            return ""
        text = self.held + new_text
        matches = [(start + len(stop), start, stop) for stop in self.stops if (start := text.find(stop)) >= 0]
        if matches:
            _, start, self.found = min(matches)
            self.held = ""
            return text[:start]
        safe = min((partial_match_start(stop, text) for stop in self.stops), default=len(text))
        self.held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back."""
        held, self.held = self.held, ""
        return held


def find_first(tags: Sequence[str], text: str) -> tuple[int, str]:
    """Where the first of the tags starts, and which it is. With none: where one may be starting, and ""."""
    found = [(start, tag) for tag in tags if (start := text.find(tag)) >= 0]
    return min(found) if found else (min((partial_match_start(tag, text) for tag in tags), default=len(text)), "")


def partial_match_start(stop: str, text: str) -> int:
    """Where the longest end of the text that begins the stop string starts; the text's length if none does."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
