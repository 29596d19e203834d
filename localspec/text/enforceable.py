"""Keeps from llguidance the numbers that its own limits miss, and that would end the process."""

import json
import math
import reprlib
from decimal import Decimal
from typing import Any

from localspec.errors import LocalspecError
from localspec.text.parts import Schema

# It may visit each remainder of a multipleOf, at about a kilobyte each.
_MOST_REMAINDERS = 1 << 17
# It rounds this to -2^63, and overflows its stack in negating that.
_TOO_LOW = -(2**63) + 512


def enforceable(schema: Schema, *, strict: bool) -> Schema:
    """The schema without the keywords that hold such a number. If it is strict, they are refused."""
    remainders = 1  # of all divisors together, as several may bind one number

    def is_safe(keyword: str, value: object) -> bool:
        nonlocal remainders
        if isinstance(value, list):
            return all(is_safe("", item) for item in value)
        if not isinstance(value, int | float):
            return True
        if keyword == "multipleOf":
            if (together := math.lcm(remainders, _remainders(value))) > _MOST_REMAINDERS:
                return False
            remainders = together
        return value > _TOO_LOW

    def safe_part(node: dict[str, Any]) -> dict[str, Any]:
        for keyword in [keyword for keyword, value in node.items() if not is_safe(keyword, value)]:
            shown = f"{keyword[:40]} {reprlib.repr(node.pop(keyword))}"
            if strict:
                raise LocalspecError(f"The JSON schema cannot be enforced: {shown} is out of range. Leave it out.")
        return node

    return dict(json.loads(json.dumps(schema), object_hook=safe_part))


def _remainders(divisor: float) -> int:
    """The decimal point makes no difference, and a power of ten costs nothing."""
    digits = f"{Decimal(divisor if isinstance(divisor, int) else str(divisor)).normalize():f}"
    digits = digits.replace(".", "").lstrip("-0")[:20]
    return 1 if digits.rstrip("0") in ("", "1") else int(digits)
