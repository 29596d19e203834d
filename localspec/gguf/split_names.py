"""The file names of a split GGUF: <stem>-00001-of-0000N.gguf."""

import re
from typing import NamedTuple

_PART_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


class SplitName(NamedTuple):
    stem: str
    parts: list[str]  # every part's name, in order


def parse_split_name(name: str) -> SplitName | None:
    """None when `name` is not that of a part."""
    match = _PART_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return None
    stem, _, count, suffix = match.groups()
    return SplitName(stem, [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)])


def all_parts(name: str) -> list[str]:
    """A file that is not split is its own only part."""
    return split.parts if (split := parse_split_name(name)) else [name]
