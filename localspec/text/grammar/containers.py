"""The Lark rules of an object and of an array, given those of their values."""

from collections.abc import Sequence
from dataclasses import dataclass

from localspec.text.grammar.lark import Rules, either, repeated

# A rule's parameter has 64 bits: one for each member that is tracked, and then a count of the others.
_TRACKED, _COUNT = 48, "[48:64]"
MOST_COUNTED = 1000  # counting takes right recursion, whose depth the parser limits


@dataclass(frozen=True)
class Punctuation:
    opening: str
    comma: str
    closing: str
    empty: str


def json_punctuation(rules: Rules, brackets: str, depth: int) -> Punctuation:
    """White space as formatters write it: a blank, or a line break and up to four blanks or a tab for each level."""
    inner, outer = (rf"( |\n {{0,{4 * level}}}|\n\t{{0,{level}}})?" for level in (depth + 1, depth))
    opening, closing = (f"\\{each}" for each in brackets)
    texts = (opening + inner, f",{inner}", outer + closing, f"{opening} ?{closing}")
    return Punctuation(*(rules.terminal(f"/{text}/") for text in texts))


def object_rule(
    rules: Rules,
    marks: Punctuation,
    required: Sequence[str],
    optional: Sequence[str],
    others: Sequence[str],
    *,
    count: tuple[int, int | None],
    in_order: bool,
    others_first: bool,
) -> str:
    """Members in any order, each once, but for `others`, whose keys vary.

    `count` bounds the members that are not required. `in_order` keeps the required ones in their order among
    themselves, and `others_first` lets one of the others come before them.
    """
    low, high = count
    if high == 0:
        optional = others = ()
    tracked = [*required, *optional][:_TRACKED]
    untracked = [*[*required, *optional][max(_TRACKED, len(required)) :], *others]
    last = "".join(f"{marks.comma} {member} " for member in required[_TRACKED:])
    if not (tracked or untracked):
        return marks.empty
    # Parametric rules: at the start, after a member, and after a run of those that need no tracking.
    has_run = bool(untracked) and high is None
    first, tail = rules.new_name(), rules.new_name()
    rest = rules.new_name() if has_run else tail

    def at_least(number: int) -> str:
        """Of members that are not required: those whose bits are set, and those that were counted."""
        if len(tracked) <= len(required) or not number:
            return f"ge({_COUNT}, {number})"
        bits, most = f"[{len(required)}:{len(tracked)}]", min(number, len(tracked) - len(required))
        return _any_of(
            [f"and(bit_count_ge({bits}, {each}), ge({_COUNT}, {number - each}))" for each in range(most + 1)]
        )

    has_required = f"is_ones([0:{min(len(required), _TRACKED)}])" if required else "true"
    has_enough, has_room = at_least(low), "true" if high is None else f"not({at_least(high)})"
    may_vary = "true" if others_first else has_required

    def members(lead: str) -> list[str]:
        ways = []
        for bit, member in enumerate(tracked):
            after_earlier = f"is_ones([0:{bit}])" if in_order and bit else "true"
            allowed = after_earlier if bit < len(required) else has_room
            ways.append(f"{lead} {member} {rest}::set_bit({bit}) %if and(bit_clear({bit}), {allowed})")
        return ways

    def one_other(lead: str, allowed: str) -> list[str]:
        return [f"{lead} {either(untracked)} {rest}::incr({_COUNT}) %if and({may_vary}, {allowed})"] * bool(untracked)

    def define(name: str, *ways: str) -> None:
        rules.define(f"{name}::_", "\n  | ".join(ways))

    closing = f"{last}{marks.closing} %if and({has_required}, {has_enough})"
    define(first, *members(marks.opening), *one_other(marks.opening, "true"))
    define(tail, *members(marks.comma), *one_other(marks.comma, f"not({has_enough})" if has_run else has_room), closing)
    if has_run:
        define(rest, f"{tail}::_", f"({marks.comma} {either(untracked)})+ {tail}::_ %if and({may_vary}, {has_enough})")
    return either([f"{first}::0", *[marks.empty] * (not required and not low)])


def _any_of(conditions: list[str]) -> str:
    half = len(conditions) // 2
    return f"or({_any_of(conditions[:half])}, {_any_of(conditions[half:])})" if half else conditions[0]


def array_rule(rules: Rules, marks: Punctuation, leading: Sequence[str], item: str, low: int, high: int | None) -> str:
    """`leading` are a tuple's items, no more than `high` of them. `item` is each one after those."""
    if high == 0:
        return marks.empty
    leading = leading or [item]
    more = repeated(f"{marks.comma} {item}", max(0, low - len(leading)), high and high - len(leading))
    for index in range(len(leading) - 1, 0, -1):
        more = rules.rule(f"({marks.comma} {leading[index]} {more}){'?' * (index >= low)}")
    return either([f"{marks.opening} {leading[0]} {more} {marks.closing}", *[marks.empty] * (not low)])
