"""The drafters that lie beside a model's file, found by their names."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localspec.gguf.split_names import parse_split_name
from localspec.hub.repo_files import WEIGHT_TYPE
from localspec.hub.sources import is_gguf_name

_DFLASH_WORDS = ("DFLASH", "DFLASH2")


class _Name(NamedTuple):
    kind: str | None  # "dflash", "mtp", or None for a main model
    model: list[str]  # the words that name the model: those before the weight type, without the kind


def side_drafters(model: Path) -> tuple[str, ...]:
    """At most one DFlash file and one MTP file, each named for this model or for the start of its name."""
    own = _parse(model.name)
    if own.kind:
        return ()
    ranked: dict[str, list[tuple[int, bool, int, str]]] = {"dflash": [], "mtp": []}
    for path in _nearby_files(model.parent):
        kind, words = _parse(path.name)
        if kind and words and words == own.model[: len(words)]:
            # The closest name wins, then DFlash2, then the smallest file: a drafter's precision hardly matters.
            ranked[kind].append((-len(words), "DFLASH2" not in path.name.upper(), path.stat().st_size, str(path)))
    return tuple(min(candidates)[-1] for candidates in ranked.values() if candidates)


def is_drafter_name(name: str) -> bool:
    return _parse(Path(name).name).kind is not None


def model_words(name: str) -> list[str]:
    """Of a model's or a file's name, in capitals, without its weight type or the kind of drafter that it has."""
    return _parse(name).model


def _parse(name: str) -> _Name:
    split = parse_split_name(name)
    stem = (split.stem if split else name).upper().removesuffix(".GGUF")
    words = _words(stem)
    kind = "mtp" if words[:1] == ["MTP"] else "dflash" if any(word in _DFLASH_WORDS for word in words) else None
    before_type = _words(WEIGHT_TYPE.split(stem)[0].removesuffix("."))
    return _Name(kind, [word for word in before_type if word not in ("MTP", *_DFLASH_WORDS)])


def _words(text: str) -> list[str]:
    return re.findall(r"[^-_ ]+", text)


def _nearby_files(folder: Path) -> list[Path]:
    """A split file counts once, by its first part."""
    paths: list[Path] = []
    for place in (folder, folder / "MTP", folder / "mtp"):
        with suppress(OSError):  # absent, or not the user's to list
            paths += [path for path in place.iterdir() if is_gguf_name(path.name) and path.is_file()]
    return [path for path in paths if not (split := parse_split_name(path.name)) or path.name == split.parts[0]]
