"""Drafts by finding the latest tokens earlier in the prompt or in an earlier reply, and copying what followed."""

import bisect
from collections.abc import Sequence

import numpy as np

from localspec.backends.device import Device
from localspec.program.operands import Buffer
from localspec.speculation.drafter import Drafter, Offer
from localspec.speculation.estimates import AcceptanceRate

# Matches are classed by length. For each class: the shortest in it, and a prior that the next token matches too.
_LENGTHS = (2, 3, 4, 6, 9, 16)
_PRIORS = (0.25, 0.4, 0.5, 0.65, 0.8, 0.9)
_ARCHIVE_TOKENS = 1 << 16
_SEPARATOR = "\0"


class Lookup(Drafter):
    """Tokens are held as the characters of a string, whose search is fast and needs no index to keep up."""

    name = "lookup"
    certain = True

    def __init__(self, device: Device, tokens: Buffer) -> None:
        self._device, self._tokens = device, tokens
        self.forget()

    def forget(self) -> None:
        self._archive = self._searched_archive = self._sequence = ""
        self._reply_start = 0
        self._accept_probs = [AcceptanceRate() for _ in _LENGTHS]
        self._matched, self._proposal = 0, ""

    def begin(self, tokens: Sequence[int], kept: int, cached: int) -> None:
        # A reply that the new prompt does not continue, as after a retry, is still worth searching.
        if max(kept, self._reply_start) < len(self._sequence):
            reply = self._sequence[max(0, self._reply_start - _LENGTHS[-1]) :]
            self._archive = (self._archive + reply + _SEPARATOR)[-_ARCHIVE_TOKENS:]
        self._sequence = self._sequence[:kept] + _characters(tokens[kept:])
        self._reply_start = len(tokens)
        self._searched_archive, self._proposal = self._archive, ""

    def hide_earlier_text(self) -> None:
        self._searched_archive = ""

    def offer(self, most: int) -> Offer:
        self._matched, self._proposal = _continuation(self._searched_archive + self._sequence, most)
        classes = [_class_of(self._matched + slot) for slot in range(len(self._proposal))]
        return Offer([self._accept_probs[each].estimate(_PRIORS[each]) for each in classes], [0.0] * len(classes))

    def draft(self, count: int) -> None:
        drafts = np.array([ord(character) - 1 for character in self._proposal[:count]], np.int32)
        self._device.write(self._tokens, drafts, len(self._sequence))

    def commit(self, tokens: Sequence[int], accepted: int) -> None:
        # The proposal is scored whether or not it was submitted, so lookup learns at no cost while it is idle.
        actual = _characters(tokens)
        for slot, (proposed, real) in enumerate(zip(self._proposal, actual, strict=False)):
            self._accept_probs[_class_of(self._matched + slot)].observe(proposed == real)
            if proposed != real:
                break
        self._sequence += actual
        self._proposal = ""


def _characters(tokens: Sequence[int]) -> str:
    return "".join([chr(token + 1) for token in tokens])


def _class_of(length: int) -> int:
    return bisect.bisect_right(_LENGTHS, length) - 1


def _continuation(text: str, count: int) -> tuple[int, str]:
    """The length of the longest suffix that also stands earlier, and what followed its latest appearance."""
    matched, match_end = 0, len(text) - 1
    for length in range(_LENGTHS[0], min(_LENGTHS[-1], len(text) - 1) + 1):
        # A longer match cannot end later than a shorter one, so the searches add up to one scan.
        start = text.rfind(text[-length:], 0, match_end)
        if start < 0:
            break
        matched, match_end = length, start + length
    if not matched:
        return 0, ""
    # Reaching the end of the text means that it is repeating itself, so the copy goes round again.
    return matched, (text[match_end : match_end + count] * count)[:count].partition(_SEPARATOR)[0]
