"""Where prefill takes checkpoints: the positions at which a later prompt is likely to diverge."""

from collections.abc import Collection, Sequence

LONGEST_GAP = 2048
_SHORTEST_GAP_IN_HISTORY = 512  # a replayed history has too many turns to checkpoint each
_LAST_TURNS = 2
_RECENT_TURNS, _SHORTEST_RECENT_GAP = 16, 32  # where edits mostly are
_LONGEST_OPENING = 64  # tokens, of the assistant's turn at a prompt's end


def system_prompt_end(prompt: Sequence[int], end_ids: Collection[int]) -> int | None:
    return next((index + 1 for index, token in enumerate(prompt) if token in end_ids), None)


def last_turn_end(prompt: Sequence[int], end_ids: Collection[int]) -> int:
    """How much of the prompt the next one will repeat, whether or not it keeps the reply's opening and thinking."""
    end = len(prompt) - 1
    return next((at for at in range(end, max(0, end - _LONGEST_OPENING), -1) if prompt[at - 1] in end_ids), end)


def checkpoint_positions(
    prompt: Sequence[int], start: int, matched: int, end_ids: Collection[int], interval: int | None = None
) -> list[int]:
    """For a prefill from `start`: after the system prompt, where an earlier prompt diverged (`matched`), at the ends of
    turns, at intervals, and before the prompt's last token, which the first round computes.

    An `interval` is for passes that cost much however short they are. It replaces all but the last turns' ends too.
    """
    end = len(prompt) - 1
    turn_ends = [position for position in range(start + 1, end) if prompt[position - 1] in end_ids]
    certain = {system_prompt_end(prompt, end_ids) or 0, matched, *turn_ends[-_LAST_TURNS:], end}
    recent, found = set(turn_ends[-_RECENT_TURNS:]), [start]
    longest = interval or LONGEST_GAP
    for position in sorted(certain if interval else certain.union(turn_ends)):
        while position - found[-1] > longest and position <= end:
            found.append(found[-1] + longest)
        gap = 1 if position in certain else _SHORTEST_RECENT_GAP if position in recent else _SHORTEST_GAP_IN_HISTORY
        if found[-1] + gap <= position <= end:
            found.append(position)
    return found[1:]
