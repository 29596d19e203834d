"""Which of several files is a model's vision tower. Works on names alone."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from localspec.errors import LocalspecError
from localspec.hub.repo_files import WEIGHT_TYPE, is_main_model
from localspec.hub.side_files import is_drafter_name, model_words
from localspec.hub.sources import is_gguf_name

_PREFERRED = ("F16", "FP16", "BF16", "Q8_0", "F32")
_MARK = re.compile("mmproj", re.IGNORECASE)
_FILLERS = ("GGUF", "I1", "IMATRIX", "VISION")
_GENERIC = ((), ("MODEL",))


def is_mmproj(name: str) -> bool:
    return is_gguf_name(name) and _MARK.search(PurePosixPath(name).name) is not None


def mmproj_name(model: str, weight_type: str) -> str:
    """As llama.cpp names it. A model's weight types share one."""
    stem = re.sub(rf"(?i)([-._]{WEIGHT_TYPE.pattern})?\.gguf$", "", model)
    return f"mmproj-{stem}-{weight_type}.gguf"


def mmproj_in_folder(model: str, paths: Collection[str]) -> str | None:
    """`paths` may be anyone's models and towers, so a tower that is not surely this model's is an error."""
    towers = [*filter(is_mmproj, paths)]
    if found := _named_for(model, towers):
        return found
    rivals = [each for each in _models(paths) if _subject(each) != _subject(model)]
    if (generic := _generic(model, towers)) and not rivals:
        return generic
    if doubtful := generic or _named_for_base(model, towers):
        cause = f"may belong to another model there, such as {_name(min(rivals))}" if generic else "has another name"
        raise LocalspecError(
            f"{doubtful} {cause}. If it is this model's, give it with --mmproj, or rename it "
            f"{mmproj_name(_name(model), _type(doubtful) or 'F16')}. If not, give --no-mmproj."
        )
    return None


def mmproj_in_repo(model: str, names: Collection[str], *, whole: bool = False) -> str | None:
    """The nearest of the repository's. Only its `whole` listing shows that an odd name is no other model's."""
    folders = [*PurePosixPath(model).parents, PurePosixPath("mmproj")]
    for folder in folders:
        towers = [name for name in names if is_mmproj(name) and PurePosixPath(name).parent == folder]
        if found := _named_for(model, towers) or _generic(model, towers) or _named_for_base(model, towers):
            return found
        if whole and (odd := [each for each in towers if not any(_named_for(it, [each]) for it in _models(names))]):
            if len(set(map(_subject, odd))) > 1:
                raise LocalspecError(f"Its repository has {', '.join(sorted(odd))}. Name one with --mmproj.")
            return _best(model, odd)
    return None


def _models(names: Iterable[str]) -> list[str]:
    return [name for name in names if is_main_model(name) and not is_drafter_name(name)]


def _named_for(model: str, towers: Iterable[str]) -> str | None:
    own = "".join(_subject(model))
    return _best(model, [each for each in towers if own and "".join(_subject(each)) == own])


def _generic(model: str, towers: Iterable[str]) -> str | None:
    return _best(model, [each for each in towers if _subject(each) in _GENERIC])


def _named_for_base(model: str, towers: Iterable[str]) -> str | None:
    """For the longest start of its name, as a fine-tune's base is."""
    own = _subject(model)
    starts = (own[:length] for length in range(len(own) - 1, 0, -1))
    return next(filter(None, (_best(model, [it for it in towers if _subject(it) == start]) for start in starts)), None)


def _best(model: str, towers: Iterable[str]) -> str | None:
    def rank(tower: str) -> tuple[bool, int, str]:
        weight_type = _type(tower)
        order = _PREFERRED.index(weight_type) if weight_type in _PREFERRED else len(_PREFERRED)
        return _name(tower).lower() != mmproj_name(_name(model), weight_type).lower(), order, tower

    return min(towers, key=rank, default=None)


def _subject(path: str) -> tuple[str, ...]:
    """The words that say which model a file is, or is for."""
    name = re.sub(rf"(?i)^[-._ ]*{WEIGHT_TYPE.pattern}", "", _MARK.sub("", _name(path)))
    return tuple(word for word in re.findall(r"[^\W_]+", " ".join(model_words(name))) if word not in _FILLERS)


def _type(path: str) -> str:
    return str(["", *WEIGHT_TYPE.findall(_name(path).upper())][-1])


def _name(path: str) -> str:
    return PurePosixPath(path).name
