"""Escapes control tokens in a template's input, so that only the template's own text can produce them."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from localspec.errors import LocalspecError
from localspec.text.tokenizer.tokenizer import any_of

MAX_NESTING = 100


@dataclass(frozen=True)
class AroundToken:
    """A string with one real control token in it, for markup that a template expects in a message's content."""

    before: str
    token: str
    after: str


class ControlMask:
    """Replaces the first character of each spelling with a secret number followed by that character's code.

    Digits pass unchanged through whatever templates do to text: trimming, changes of case, JSON and `repr`.
    """

    def __init__(self, spellings: Collection[str]) -> None:
        self._spelling = any_of(spellings)
        self._prefixes = {spelling[:length] for spelling in spellings for length in range(1, len(spelling))}
        self._first_character = any_of({spelling[:1] for spelling in spellings})
        self._longest = max(map(len, spellings), default=0)
        self._secret = f"{secrets.randbelow(10**24):024d}"
        self._masked = re.compile(self._secret + "([0-9]{7})")

    def hide(self, value: object, depth: int = 0) -> object:
        """A copy of a JSON value, with every string masked, keys included."""
        if depth > MAX_NESTING:
            raise LocalspecError(f"The messages are nested more than {MAX_NESTING} levels deep. Flatten them.")
        if isinstance(value, str):
            return self._hide_in_text(value)
        if isinstance(value, AroundToken):
            return self._hide_in_text(value.before) + value.token + self._hide_in_text(value.after)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, dict | Mapping):
            return {self._hide_in_text(str(key)): self.hide(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | Sequence) and not isinstance(value, bytes | bytearray):
            return [self.hide(item, depth + 1) for item in value]
        raise LocalspecError(f"A chat template cannot take a value of type {type(value).__name__}. Pass JSON values.")

    def reveal(self, text: str) -> str:
        return self._masked.sub(lambda match: chr(min(int(match[1]), 0x10FFFF)), text)

    def _hide_in_text(self, text: str) -> str:
        if not self._first_character.search(text):
            return text
        starts = set()
        match = self._spelling.search(text)
        while match:
            starts.add(match.start())
            match = self._spelling.search(text, match.start() + 1)  # spellings may overlap
        # The template may trim this string and join it to another that finishes the spelling.
        for end in {len(text), len(text.rstrip())}:
            starts.update(at for at in range(max(0, end - self._longest), end) if text[at:end] in self._prefixes)

        parts, done = [], 0
        for start in sorted(starts):
            parts.append(f"{text[done:start]}{self._secret}{ord(text[start]):07d}")
            done = start + 1
        return "".join(parts) + text[done:]
