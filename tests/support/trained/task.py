"""The synthetic task: reciting passages that are different orderings of the same phrases.

A text reads `3 Kd oPa x ... 4 oPa Zu Kd ...`, without the spaces. A digit opens a passage, and the passage's last
phrase leads to the next digit. A letter belongs to one phrase only, so it fixes the rest of its phrase, but which
phrase comes next depends on a digit up to 46 tokens back. The target's hidden state carries that digit. Suffix lookup
only finds a phrase in some other passage, where something else follows it.

Drafters are never taught to predict a digit, so however well they train, the ends of passages cause rejections.
"""

import random
import string
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

PASSAGE_COUNT = 8
_FIRST_DIGIT = ord("0")
_PHRASE_LENGTHS = [1, 2, 2, 3] * 6  # short, so that the newest token alone is worth about one draft
# Slips make prompts differ, give the target's distribution some entropy, and stop recent phrases from
# standing in for the digit. Each chance applies once a phrase.
_CHANCE_OF_OTHER_PASSAGE = 0.02
_CHANCE_OF_OTHER_PHRASE = 0.05


def _make_passages() -> list[list[bytes]]:
    rng = random.Random(0)
    letters = iter(rng.sample(string.ascii_letters.encode(), sum(_PHRASE_LENGTHS)))
    phrases = [bytes(islice(letters, length)) for length in _PHRASE_LENGTHS]
    passages: list[list[bytes]] = []
    while len(passages) < PASSAGE_COUNT:
        passage = rng.sample(phrases, rng.randint(19, 23))
        # One passage of each length, so that a rejection falls on every slot of a block of eight.
        if sum(map(len, passage)) == 39 + len(passages):
            passages.append(passage)
    return passages


_PASSAGES = _make_passages()


class Step(NamedTuple):
    token: int
    passage: int
    draftable: bool  # neither a digit nor a slip


def recite(rng: random.Random) -> Iterator[Step]:
    """An endless text with slips."""
    passage = rng.randrange(PASSAGE_COUNT)
    while True:
        yield Step(_FIRST_DIGIT + passage, passage, False)
        phrases, following, place = _PASSAGES[passage], (passage + 1) % PASSAGE_COUNT, 0
        while place < len(phrases):
            chance = rng.random()
            if chance < _CHANCE_OF_OTHER_PASSAGE:
                following = rng.randrange(PASSAGE_COUNT)
                break
            slipped = chance > 1 - _CHANCE_OF_OTHER_PHRASE
            if slipped:
                place = rng.randrange(len(phrases))
            for offset, letter in enumerate(phrases[place]):
                yield Step(letter, passage, offset > 0 or not slipped)
            place += 1
        passage = following


def prompts(count: int, length: int) -> list[list[int]]:
    """Seeded prompts. A slip-free start is common, so short ones can coincide."""
    return [[step.token for step in islice(recite(random.Random(f"prompt {index}")), length)] for index in range(count)]


def continuation(prompt: list[int], length: int) -> list[int]:
    """The slip-free text after `prompt`: what a perfect target decodes greedily."""
    digits = range(_FIRST_DIGIT, _FIRST_DIGIT + PASSAGE_COUNT)
    cycle = b"".join(bytes([digit]) + b"".join(phrases) for digit, phrases in zip(digits, _PASSAGES, strict=True))
    last_digit = next(token for token in reversed(prompt) if token in digits)
    place = cycle.index(prompt[-1], cycle.index(last_digit))
    return [cycle[(place + 1 + offset) % len(cycle)] for offset in range(length)]
