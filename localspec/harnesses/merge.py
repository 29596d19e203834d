"""Merges settings into a harness's own file."""

import itertools
from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.errors import LocalspecError
from localspec.files.replace import replace_file
from localspec.harnesses.formats import SYNTAX_ERRORS
from localspec.harnesses.known import Configuration

_BY_HAND = "Mend it, or run without --write and add the settings yourself."


@dataclass(frozen=True)
class Written:
    changed: bool
    backup: Path | None = None


def write(configuration: Configuration, *, private: bool) -> Written:
    """`private`: the settings hold a key, so only the user may read the file."""
    path, form = configuration.path, configuration.format
    old = path.read_bytes() if path.exists() else None
    try:
        text = (old or b"").decode("utf-8-sig")
        document = form.load(text) if text.strip() else None
    except SYNTAX_ERRORS as error:
        cause = " ".join(str(error).split())[:160]
        raise LocalspecError(f"{path} is left as it is, as it is not plain {form.name}: {cause}.\n{_BY_HAND}") from None
    if document is None:  # comments at most
        new = (text.rstrip() + "\n" if text.strip() else "") + form.dump(configuration.settings)
    elif isinstance(document, list if isinstance(configuration.settings, list) else MutableMapping):
        before = form.dump(document)
        new = form.dump(_merged(document, configuration.settings))
        if new == before:
            return Written(changed=False)
    else:
        raise LocalspecError(f"{path} is left as it is, as it does not have the shape that was expected.\n{_BY_HAND}")
    backup = None if old is None else _back_up(path, old)
    replace_file(path, new.encode(), private=private)
    return Written(changed=True, backup=backup)


def _merged(theirs: Any, ours: Any) -> Any:
    """Tables merge by key, and lists of tables by their "id". It changes `theirs`, which holds the comments."""
    if isinstance(ours, dict) and isinstance(theirs, MutableMapping):
        for key, value in ours.items():
            existing = theirs.get(key)
            if (merged := _merged(existing, value)) is not existing:
                theirs[key] = merged
    elif isinstance(ours, list) and isinstance(theirs, list):
        for entry in ours:
            same = [each for each in theirs if isinstance(each, MutableMapping) and each.get("id") == entry["id"]]
            if same:
                _merged(same[-1], entry)
            else:
                theirs.append(entry)
    elif theirs != ours:
        return ours
    return theirs


def _back_up(path: Path, content: bytes) -> Path:
    """Never over an earlier backup. Such files often hold keys."""
    names = (f"{path.name}.before-localspec{f'-{count}' if count > 1 else ''}" for count in itertools.count(1))
    backup = next(each for each in map(path.with_name, names) if not (each.exists() or each.is_symlink()))
    replace_file(backup, content, private=True)
    return backup
