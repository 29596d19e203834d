"""Which waiting or swapped sequence may run next, in the one pool of pages that all share."""

import bisect

from localspec.cache.kv_cache import KVCache
from localspec.cache.pages import common_prefix
from localspec.engine.sequence import Sequence
from localspec.program.operands import PAGE_TOKENS

# Tokens that a sequence must have room to grow by. With fewer than a round's it could be swapped in and out for ever.
HEADROOM = PAGE_TOKENS
_LEAST_SHARED = 16  # tokens. Prefilling fewer costs about as much as the checkpoint that would save it


def next_to_run(cache: KVCache, served: list[Sequence]) -> Sequence | None:
    """Of the sequences that have a slot or a claim to one, oldest first.

    One may overtake an older one that cannot run yet only if both will fit beside the others that have overtaken it.
    So the older waits for nobody younger.
    """
    running = [each for each in served if each.admitted and not each.swapped]
    room = cache.pages.num_available - sum(max(0, _demand(each) - len(each.pages)) for each in running)
    room_to_overtake = cache.layout.pages
    for place, sequence in enumerate(served):
        if sequence in running:
            continue
        cached, shared_pages = cache.lookup(sequence)
        fits = _demand(sequence) - shared_pages <= room and _demand(sequence) <= room_to_overtake
        if not _follows_a_prefill(cache, sequence, cached, running) and fits:
            return sequence
        younger = sum(_demand(each) for each in served[place:] if each in running)
        room_to_overtake = min(room_to_overtake, cache.layout.pages - _demand(sequence) - younger)
    return None


def _demand(sequence: Sequence) -> int:
    """In pages."""
    return -(-(len(sequence.tokens) + min(sequence.remaining, HEADROOM)) // PAGE_TOKENS)


def _follows_a_prefill(cache: KVCache, sequence: Sequence, cached: int, running: list[Sequence]) -> bool:
    """Whether another is about to compute more of its prompt. That one is then given a checkpoint where they part."""
    if sequence.admitted or not (sequence.cache_prompt and cache.shares_prefixes):
        return False
    follows = False
    for leader in (each for each in running if each.num_to_prefill):
        shared = min(common_prefix(sequence.keys, leader.keys), len(sequence.tokens) - 1, len(leader.tokens) - 1)
        if shared > leader.cursor.num_computed and shared >= cached + _LEAST_SHARED:
            if not any(0 <= shared - position < _LEAST_SHARED for position in leader.checkpoints_ahead):
                bisect.insort(leader.checkpoints_ahead, shared)
            follows = True
    return follows
