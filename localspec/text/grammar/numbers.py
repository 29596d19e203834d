"""Hands a schema's numbers to llguidance, except those that exceed its limits and would crash it."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import TypeGuard

from localspec.text.grammar.lark import UnenforceableError
from localspec.text.schema import Branch

# llguidance may visit each remainder of a multipleOf, at about a kilobyte each.
_MOST_REMAINDERS = 1 << 17
# llguidance rounds this to 2^63, and overflows its stack in negating the negative.
_TOO_LARGE = 2**63 - 512
_MOST_POWERS = 99


class Numbers:
    """The number rules of one grammar, whose multipleOf divisors share a budget."""

    def __init__(self) -> None:
        self._remainders: set[int] = set()

    def rule(self, kind: str, branch: Branch) -> str:
        """The rule for numbers without an exponent."""
        limits = []
        for name, bound in _bounds(branch):
            if abs(bound) < _TOO_LARGE:
                limits.append({name: bound})
            elif (bound < 0) != name.endswith("inimum"):  # else it is a 64-bit type's, and left to validation
                raise UnenforceableError(f"a {name} beyond 64 bits")
        divisors = [each for each in branch.every("multipleOf") if _is_number(each) and each > 0]
        remainders = self._remainders | {math.lcm(*map(_remainders, divisors))}
        if sum(remainders - {1}) > _MOST_REMAINDERS or any(each >= _TOO_LARGE for each in divisors):
            raise UnenforceableError(f"the multipleOf {str(divisors[-1])[:40]}, which has too many digits")
        self._remainders = remainders
        limits += ({"multipleOf": each} for each in divisors)
        if not limits:
            return r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/" if kind == "number" else "/-?(0|[1-9][0-9]*)/"
        return "%json " + json.dumps({"allOf": [{"type": kind}, *limits], "x-guidance": {"whitespace_flexible": False}})


def with_exponent(branch: Branch) -> str | None:
    """The terminal of numbers such as 1e-5, for each power of ten that lies wholly within the bounds."""
    bounds = list(_bounds(branch))
    low = max((bound for name, bound in bounds if name.endswith("inimum")), default=-math.inf)
    high = min((bound for name, bound in bounds if name.endswith("aximum")), default=math.inf)
    open_low, open_high = ("exclusiveMinimum", low) in bounds, ("exclusiveMaximum", high) in bounds
    ways = []
    for sign, least, most, is_open in (("", low, high, open_low), ("-", -high, -low, open_high)):
        powers = [
            f"-0?{-power}" if power < 0 else rf"\+?0?{power}"
            for power in range(-_MOST_POWERS, _MOST_POWERS + 1)
            if least <= (first := float(f"1e{power}")) and float(f"1e{power + 1}") <= most
            if not (is_open and least == first)
        ]
        ways += [rf"{sign}[1-9](\.[0-9]{{1,14}})?[eE]({'|'.join(powers)})"] * bool(powers)
    return f"/{'|'.join(ways)}/" if ways and not branch.every("multipleOf") else None


def _bounds(branch: Branch) -> Iterator[tuple[str, float]]:
    for part in branch.parts:
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if _is_number(bound := part.get(inclusive)):
                yield exclusive if part.get(exclusive) is True else inclusive, bound  # draft 4's spelling
            if _is_number(bound := part.get(exclusive)):
                yield exclusive, bound


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _remainders(divisor: float) -> int:
    """The decimal point makes no difference, and a power of ten costs nothing."""
    digits = f"{Decimal(divisor if isinstance(divisor, int) else str(divisor)).normalize():f}"
    digits = digits.replace(".", "").lstrip("-0")[:20]
    return 1 if digits.rstrip("0") in ("", "1") else int(digits)
