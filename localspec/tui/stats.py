"""What /stats shows: the figures of a whole conversation, for each model that has answered in it."""

from collections.abc import Iterator, Sequence
from statistics import median

from localspec.conversations.records import Conversation
from localspec.conversations.totals import Totals
from localspec.tui.wording import counted, describe_rate, printable

Rows = list[tuple[str, str]]

_BAR = 24


def conversation_stats(conversation: Conversation) -> dict[str, Rows]:
    """Every version of a reply counts."""
    by_model: dict[str, list[Totals]] = {}
    for reply in (reply for turn in conversation.turns for reply in turn.versions):
        by_model.setdefault(printable(reply.model) or "The model", []).append(reply.totals)
    return {model: list(_rows(replies)) for model, replies in by_model.items()}


def _rows(replies: Sequence[Totals]) -> Iterator[tuple[str, str]]:
    fresh = [each for each in replies if not each.is_replay]
    whole, decoded = sum(replies, Totals()), sum(fresh, Totals())
    yield "Replies", f"{len(replies):,}, of {counted(whole.tokens, 'token')}"
    if replays := len(replies) - len(fresh):
        yield "", f"{replays:,} that lookup replayed: left out of speed and acceptance"
    if decoded.seconds and decoded.rounds:
        speed, a_round = decoded.tokens / decoded.seconds, decoded.tokens / decoded.rounds
        yield "Speed", f"{speed:.1f} tok/s, {a_round:.2f} tokens a round"
    if decoded.speed_up:
        yield "Over plain", f"≈{decoded.speed_up:.2f}×, an estimate. localspec bench --chats measures it"
    if rate := whole.prefill_per_second:
        yield "Prefill", f"{rate:,.0f} tok/s, over {counted(whole.prefilled, 'token')}"
    if whole.prompt:
        yield "Cached", f"{whole.cached / whole.prompt:.0%} of {counted(whole.prompt, 'prompt token')}"
    if waits := [each.first_token_seconds for each in replies if each.first_token_seconds]:
        yield "First token", f"{median(waits):.2f} s in the median, {max(waits):.2f} s at worst"
    rates = [("Acceptance", decoded.acceptance)] * bool(decoded.drafted)
    rates += [(f"  {printable(name)[:18]}", rate) for name, rate in decoded.by_drafter.items()]
    rates += [(f"  position {number}", rate) for number, rate in enumerate(decoded.by_position, 1)]
    for name, each in rates:
        percent, counts = describe_rate(each)
        yield name, f"{'━' * round(_BAR * (each.value or 0)) * each.sure:─<{_BAR}} {percent:>4}  {counts}"
