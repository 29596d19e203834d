"""Where prefill pauses for a checkpoint: the places from which a later prompt is likely to go another way."""

from collections.abc import Collection, Sequence

from localspec.cache.prefix_cache import Resumed

LONGEST_GAP = 2048
_SHORTEST_GAP_IN_HISTORY = 512  # a replayed history has too many turns to pause at each
_RECENT_TURNS = 2


def first_turn_end(prompt: Sequence[int], end_ids: Collection[int]) -> int | None:
    return next((index + 1 for index, token in enumerate(prompt) if token in end_ids), None)


def plan_stops(prompt: Sequence[int], resumed: Resumed, end_ids: Collection[int]) -> list[int]:
    """After the system text, where an earlier prompt differed, at the ends of turns, at intervals, and before the
    reply, whose first round evaluates the prompt's last token."""
    start, end = resumed.position, len(prompt) - 1
    turn_ends = [position for position in range(start + 1, end) if prompt[position - 1] in end_ids]
    certain = {first_turn_end(prompt, end_ids) or 0, resumed.matched, *turn_ends[-_RECENT_TURNS:], end}
    stops = [start]
    for position in sorted(certain.union(turn_ends)):
        while position - stops[-1] > LONGEST_GAP and position <= end:
            stops.append(stops[-1] + LONGEST_GAP)
        if stops[-1] < position <= end and (position in certain or position - stops[-1] >= _SHORTEST_GAP_IN_HISTORY):
            stops.append(position)
    return stops[1:]
