"""The drafters that lie beside a model's file, found by their names."""

import re
from contextlib import suppress
from pathlib import Path

from localspec.gguf.split_names import all_parts, parse_split_name
from localspec.hub.repo_files import WEIGHT_TYPE
from localspec.hub.sources import Source, file_name, is_gguf_name

_DFLASH_WORDS = ("DFLASH", "DFLASH2")


def side_drafters(model: Path) -> tuple[str, ...]:
    """At most one DFlash file and one MTP file or assistant, each named for this model or the start of its name."""
    if _drafter_kind(model.name):
        return ()
    own = model_words(model.name)
    ranked: dict[str, list[tuple[int, bool, int, str]]] = {"dflash": [], "mtp": []}
    for path in _nearby_files(model.parent):
        kind, words = _drafter_kind(path.name), model_words(path.name)
        if kind and words and words == own[: len(words)]:
            # The closest name wins, then DFlash2, then the smallest file: a drafter's precision hardly matters.
            ranked[kind].append((-len(words), "DFLASH2" not in path.name.upper(), path.stat().st_size, str(path)))
    return tuple(min(candidates)[-1] for candidates in ranked.values() if candidates)


def is_drafter(source: Source) -> bool:
    return is_drafter_name(file_name(source))


def is_drafter_name(name: str) -> bool:
    return _drafter_kind(Path(name).name) is not None


def is_named_for_embedding(name: str) -> bool:
    """For where a file's header, which settles it, is absent or too slow to read."""
    return "embed" in name.lower()


def model_words(name: str) -> list[str]:
    """The upper-case words of a model's or file's name before its weight type, without a drafter's kind."""
    before_type = WEIGHT_TYPE.split(_stem(name))[0].removesuffix(".")
    return [word for word in _words(before_type) if word not in ("MTP", "ASSISTANT", *_DFLASH_WORDS)]


def _drafter_kind(name: str) -> str | None:
    words = _words(_stem(name))
    # Fine-tunes are called assistants too, but not straight after the "it" of Google's own name.
    if words[:1] == ["MTP"] or (words[:2] == ["GEMMA", "4"] and "-IT-ASSISTANT" in _stem(name)):
        return "mtp"
    return "dflash" if any(word in _DFLASH_WORDS for word in words) else None


def _stem(name: str) -> str:
    split = parse_split_name(name)
    return (split.stem if split else name).upper().removesuffix(".GGUF")


def _words(text: str) -> list[str]:
    return re.findall(r"[^-_ ]+", text)


def _nearby_files(folder: Path) -> list[Path]:
    """A split file counts once, by its first part."""
    paths: list[Path] = []
    for place in (folder, folder / "MTP", folder / "mtp"):
        with suppress(OSError):  # absent, or not the user's to list
            paths += [path for path in place.iterdir() if is_gguf_name(path.name) and path.is_file()]
    return [path for path in paths if path.name == all_parts(path.name)[0]]
