"""Enforces uniqueItems, which no grammar can: it takes from a mask the tokens that would repeat an item of a set."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

import llguidance
import numpy as np
from numpy.typing import NDArray

from localspec.text.grammar.containers import SET_CAPTURE

Mask = NDArray[np.uint32]

_LONGEST_TOKEN = 32  # that is looked for at the beginning of an item
_DECODER = json.JSONDecoder()


class RepeatFilter:
    """Items are compared as they are spelled. Two spellings of one value are left to validation."""

    def __init__(self, pieces: Sequence[bytes], mask_of: Callable[[llguidance.LLMatcher], Mask]) -> None:
        self._pieces, self._mask_of = pieces, mask_of
        self._order = np.array(sorted(range(len(pieces)), key=pieces.__getitem__))
        self._sorted = sorted(pieces)
        self._ids = {piece: token for token, piece in enumerate(pieces)}

    def mask(self, matcher: llguidance.LLMatcher, text: bytes) -> Mask:
        """After `text`, which the matcher has taken. If every way on repeats an item, it is the grammar's own."""
        own = self._mask_of(matcher)
        if not (rests := _ways_to_repeat(matcher.get_capture(SET_CAPTURE), text)):
            return own
        allowed, undecided = self._without(own, rests)
        is_free = 2 * allowed.sum() > len(self._pieces)  # in free text, any beginning can still become something new
        allowed[[token for token in undecided if is_free or self._can_differ(matcher, token, rests)]] = 1
        return np.packbits(allowed, bitorder="little").view(np.uint32) if allowed.any() else own

    def _without(self, mask: Mask, rests: set[bytes]) -> tuple[NDArray[np.uint8], list[int]]:
        """A flag for each token of the mask that departs from all the texts; and those that only begin one."""
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        for rest in rests:
            if (start := bisect_left(self._sorted, rest)) < len(self._sorted) and self._sorted[start].startswith(rest):
                allowed[self._order[start : bisect_left(self._sorted, rest + b"\xff", start)]] = 0
        beginnings = {rest[:end] for rest in rests for end in range(1, min(len(rest), _LONGEST_TOKEN))}
        undecided = [token for token in map(self._ids.get, beginnings) if token is not None and allowed[token]]
        allowed[undecided] = 0
        return allowed, undecided

    def _can_differ(self, matcher: llguidance.LLMatcher, token: int, rests: set[bytes]) -> bool:
        """Whether the grammar has a way on from this token that completes none of the texts."""
        waiting, seen = [(matcher, token, b"")], set()
        while waiting:
            matcher, token, taken = waiting.pop()
            if (taken := taken + self._pieces[token]) not in seen:
                seen.add(taken)
                (ahead := matcher.deep_copy()).consume_token(token)
                left = {rest[len(taken) :] for rest in rests if rest.startswith(taken)}
                allowed, undecided = self._without(self._mask_of(ahead), left)
                if allowed.any():
                    return True
                waiting += ((ahead, each, taken) for each in undecided)
        return False


def _ways_to_repeat(capture: bytes | None, text: bytes) -> set[bytes]:
    """If the text ends inside a set: each continuation that would make the present item an earlier one."""
    if not capture:
        return set()
    written = text[text.rfind(capture) + 1 :].decode("latin-1")  # a character for each byte, as the last may be half
    earlier, at, is_whole = [], 0, False
    with suppress(ValueError, RecursionError):
        while True:
            start = len(written) - len(written[at:].lstrip(" \n\t"))
            end = _DECODER.raw_decode(written, start)[1]
            if written[end : end + 1] != ",":
                is_whole = end == len(written)
                break
            earlier.append(written[start:end])
            at = end + 1
    present = written[at:].lstrip(" \n\t")

    def spellings(items: list[str], leads: list[str]) -> list[str]:
        """A number goes on until something else follows it."""
        ended = [item + end for item in items for end in (",] \n" if item[-1].isdigit() else [""])]
        return [lead + each for each in ended for lead in leads]

    # A token may bring the blank before an item, and the comma too.
    repeats = spellings(earlier, [""] if present else ["", " "])
    rests = [each.removeprefix(present) for each in repeats if each.startswith(present)]
    rests += spellings([*earlier, present], [",", ", "]) if is_whole else []
    return {rest.encode("latin-1") for rest in rests if rest}
