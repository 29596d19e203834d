"""Prompt lookup: finds the latest n-gram earlier in the sequence or in an earlier reply, and drafts what followed."""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from localspec.cache.sequence import CachedSequence, Cursor
from localspec.program.step_buffers import LONGEST_MATCH
from localspec.speculation.drafter import Estimator, HostDrafter, Offer, VerifyResult
from localspec.speculation.estimates import AcceptanceRate

# Matches are classed by length. For each class: the shortest in it, and a prior that the next token matches too.
_LENGTHS = (2, 3, 4, 6, 9, LONGEST_MATCH)
_PRIORS = (0.25, 0.4, 0.5, 0.65, 0.8, 0.9)
_ARCHIVE_TOKENS = 1 << 16
_SEPARATOR = "\0"


@dataclass
class _Search(Cursor):
    """Tokens are held as the characters of a string, whose search is fast and needs no index to keep up."""

    text: str = ""  # earlier replies, and then the sequence
    archived: int = 0  # the length of those replies
    matched: int = 0  # the length of the match behind the proposal
    match_end: int = 0
    proposal: str = ""


class Lookup(HostDrafter):
    name = "lookup"

    def __init__(self) -> None:
        self._archive = ""
        self._latest: list[str] = []  # the replies that have ended since a sequence last began

    def new_estimator(self) -> Estimator:
        return _LookupEstimator()

    def new_cursor(self, sequence: CachedSequence, cached: int) -> Cursor:
        prompt = _characters(sequence.tokens)
        # Those that the prompt does not continue, as after a retry.
        others = "".join(reply + _SEPARATOR for reply in self._latest if reply not in prompt)
        self._archive, self._latest = (self._archive + others)[-_ARCHIVE_TOKENS:], []
        archive = self._archive if sequence.cache_prompt else ""
        return _Search(text=archive + prompt, archived=len(archive))

    def drafts(self, sequence: CachedSequence, count: int) -> list[int]:
        return [ord(character) - 1 for character in _search_of(sequence).proposal[:count]]

    def replays(self, sequence: CachedSequence) -> bool:
        search = _search_of(sequence)
        return search.match_end < search.archived

    def remember(self, finished: CachedSequence | None) -> None:
        if finished is None:
            self._archive, self._latest = "", []
        elif finished.num_generated:  # with the prompt's end, from which a retry finds its start
            self._latest.append(_characters(finished.tokens[max(0, finished.num_prompt_tokens - _LENGTHS[-1]) :]))


class _LookupEstimator(Estimator):
    """An offer needs the match, so the search is made here."""

    def __init__(self) -> None:
        self.reset()

    def fork(self) -> Self:
        return copy.deepcopy(self)

    def reset(self) -> None:
        self._rates = [AcceptanceRate() for _ in _LENGTHS]

    def offer(self, sequence: CachedSequence, most: int) -> Offer:
        search = _search_of(sequence)
        search.matched, search.match_end, search.proposal = _continuation(search.text, most)
        classes = [_class_of(search.matched + index) for index in range(len(search.proposal))]
        return Offer([self._rates[each].estimate(_PRIORS[each]) for each in classes], [0.0] * len(classes))

    def match_probs(self) -> list[float]:
        by_class = [rate.estimate(prior) for rate, prior in zip(self._rates, _PRIORS, strict=True)]
        return [by_class[_class_of(length)] if length >= _LENGTHS[0] else 0 for length in range(1, LONGEST_MATCH + 1)]

    def observe(
        self, sequence: CachedSequence, tokens: list[int], own: VerifyResult | None, asked: int, batch_size: int
    ) -> None:
        # The proposal is scored whether or not it was submitted, so lookup learns at no cost while it is idle.
        search, actual = _search_of(sequence), _characters(tokens)
        for index, (proposed, real) in enumerate(zip(search.proposal, actual, strict=False)):
            self._rates[_class_of(search.matched + index)].observe(proposed == real)
            if proposed != real:
                break
        search.text, search.proposal = search.text + actual, ""


def _search_of(sequence: CachedSequence) -> _Search:
    search = sequence.draft_cursors[Lookup.name]
    assert isinstance(search, _Search)
    return search


def _characters(tokens: Sequence[int]) -> str:
    """Of at least one token."""
    return str((np.array(tokens, "<u4") + 1).view(f"<U{len(tokens)}").item())


def _class_of(length: int) -> int:
    return bisect.bisect_right(_LENGTHS, length) - 1


def _continuation(text: str, count: int) -> tuple[int, int, str]:
    """The length of the longest suffix that also stands earlier, where its latest appearance ends, and what follows."""
    matched, match_end = 0, len(text) - 1
    for length in range(_LENGTHS[0], min(_LENGTHS[-1], len(text) - 1) + 1):
        # A longer match cannot end later than a shorter one, so the searches add up to one scan.
        start = text.rfind(text[-length:], 0, match_end)
        if start < 0:
            break
        matched, match_end = length, start + length
    if not matched:
        return 0, match_end, ""
    # Reaching the end of the text means that it is repeating itself, so the copy goes round again.
    return matched, match_end, (text[match_end : match_end + count] * count)[:count].partition(_SEPARATOR)[0]
