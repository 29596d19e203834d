"""Validates streamed JSON against its schema: an answer, or a strict call's arguments."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

from localspec.files.json_spans import members
from localspec.text.parts import Schema
from localspec.text.schema import identity


class CheckedJson:
    """Validation runs at the end. Duplicates in a uniqueItems array are dropped, so such a text is buffered.

    No grammar can express uniqueness, and masking the end of a duplicate makes a model write nonsense in its place.
    """

    def __init__(self, schema: Schema, begun: str = "") -> None:
        self._schema, self._pieces, self._begun = schema, [begun], len(begun)
        self._buffering = '"uniqueItems": true' in json.dumps(schema)
        self.violation: str | None = None

    def push(self, text: str) -> str:
        """What may be sent now."""
        self._pieces.append(text)
        return "" if self._buffering else text

    def held(self) -> list[tuple[int, str]]:
        """For a text that was cut off: the unsent pieces, each with its offset in the pushed text."""
        text, self._buffering = "".join(self._pieces[1:]) * self._buffering, False
        return [(0, text)] if text else []

    def conclude(self, closing: str = "") -> list[tuple[int, str]]:
        """Like `held`, for a complete text, which `closing` ends. Sets `violation`."""
        from localspec.text.validation import paths_of_repeats, violation  # slow to import; most replies have no schema

        text, kept, start = "".join(self._pieces), [], self._begun
        with suppress(ValueError, RecursionError):
            paths = paths_of_repeats(self._schema, json.loads(text + closing)) if self._buffering else ()
            for low, high in sorted(_repeats(text + closing, paths)):
                if low >= start:  # not within the prompt, or within an item that is left out
                    kept.append((start, text[start:low]))
                    start = high
        kept.append((start, text[start:]))
        try:
            whole = "".join([text[: self._begun], *(piece for _, piece in kept), closing])
            self.violation = violation(self._schema, json.loads(whole))
        except (ValueError, RecursionError):
            self.violation = "JSON's syntax"
        unsent, self._buffering = kept * self._buffering, False
        return [(at - self._begun, piece) for at, piece in unsent if piece]


def _repeats(text: str, paths: Iterable[tuple[str | int, ...]]) -> Iterator[tuple[int, int]]:
    """The span of each repeated item of the arrays at these paths, with the comma before it."""
    for path in paths:
        start = len(text) - len(text.lstrip())
        for step in path:
            start = {key: at for key, _, at, _ in members(text, start)}[step]
        seen, last_end = set(), start
        for _, _, at, end in members(text, start):
            if (item := identity(json.loads(text[at:end]))) in seen:
                yield last_end, end
            seen.add(item)
            last_end = end
