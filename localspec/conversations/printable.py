"""Text that is safe to show in a terminal. Cheap to import."""

import re

# Every escape sequence starts with one of these, so removing them is safe however a stream is cut into pieces.
# The last two ranges make a terminal show text in another order than it has.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text without control characters, other than newline and tab."""
    return _CONTROLS.sub("", text).replace("\u2028", "\n").replace("\u2029", "\n")
