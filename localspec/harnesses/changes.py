"""Computes the changes that merge settings into a file's parsed data, whatever its format."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Tagged:
    """A YAML value whose meaning only the harness knows, such as `!!js process.env.HOME`."""

    tag: str
    value: object


def changes(theirs: Any, ours: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The values to set, in order. Tables merge by key, and lists of tables by their "id".

    All of a path but its last step exists in `theirs`, and a table or a list is never replaced, but for a list of
    words by another.
    """
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in ours.items():
            yield from changes(theirs.get(key), value, (*path, key))
    elif is_words(ours) and isinstance(theirs, list) and all(isinstance(each, str) for each in theirs):
        if sorted(theirs) != sorted(ours):
            yield path, ours
    elif isinstance(ours, list) and isinstance(theirs, list) and not is_words(ours):
        length = len(theirs)
        for entry in ours:
            same_id = [at for at, each in enumerate(theirs) if isinstance(each, dict) and each.get("id") == entry["id"]]
            if same_id:
                # In DSH the last "config" of an id replaces the earlier ones, so a second must not be started.
                index = max(same_id, key=lambda at: (len(theirs[at].keys() & entry.keys()), at))
                yield from changes(theirs[index], entry, (*path, index))
            else:
                yield (*path, length), entry
                length += 1
    elif _would_be_lost(theirs, ours) or (theirs is not None and not path):
        place = f"`{dotted(path)}`" if path else "its top level"
        raise ValueError(f"{place} is {_kind(theirs)}, where {_kind(ours)} is needed")
    elif not same(theirs, ours):
        yield path, ours


def is_words(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def with_value(data: Any, path: KeyPath, value: object) -> Any:
    """Copies along the path, so that what a YAML alias shares with it stays as it was."""
    if not path:
        return value
    step, rest = path[0], path[1:]
    if isinstance(step, int):
        return [*data[:step], with_value(data[step] if rest else None, rest, value), *data[step + 1 :]]
    return data | {step: with_value(data.get(step), rest, value)}


def same(first: object, second: object) -> bool:
    """Unlike ==, it distinguishes 1, 1.0 and true, treats NaN as equal to itself, and visits aliased nodes once."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = pending.pop()
        if (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
            pending += [(a[key], b[key]) for key in a]
        elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            pending += zip(a, b, strict=True)
        elif isinstance(a, Tagged) and isinstance(b, Tagged) and a.tag == b.tag:
            pending.append((a.value, b.value))
        elif isinstance(a, dict | list | Tagged) or type(a) is not type(b) or (a != b and repr(a) != repr(b)):
            return False
    return True


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _would_be_lost(theirs: object, ours: object) -> bool:
    if isinstance(theirs, Tagged):
        return isinstance(ours, dict | list) or not isinstance(theirs.value, str)
    return isinstance(theirs, dict | list)


def _kind(value: object) -> str:
    if isinstance(value, Tagged):
        return "tagged " + value.tag.replace("tag:yaml.org,2002:", "!!")
    if is_words(value):
        return "a list of words"
    return "a table" if isinstance(value, dict) else "a list" if isinstance(value, list) else "a single value"
