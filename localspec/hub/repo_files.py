"""Which of a repository's files make up a model. Works on names alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from localspec.errors import LocalspecError
from localspec.gguf.split_names import all_parts
from localspec.hub.sources import HubGguf, Repo, is_gguf_name

SINGLE_WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# All that the converter reads, the weights aside.
CHECKPOINT_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "modules.json",
    "1_Pooling/config.json",
)

_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")
_SIDE_FILE = re.compile(r"^(mtp-|dflash-|dspark-|eagle3-|imatrix)|mmproj", re.IGNORECASE)
WEIGHT_TYPE = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?F16|FP16|F32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)


def gguf_parts(source: HubGguf, names: Collection[str]) -> list[str]:
    """Every part of the wanted model, in order, whether or not it is among `names`. Empty when nothing matches.

    `names` may be only some of the repository's, so the default is the one type that no other could outrank.
    """
    wanted = source.wanted or _DEFAULT_TYPES[0]
    if is_gguf_name(wanted):
        exact = [name for name in names if name == wanted]
        matches = exact or [name for name in names if name.lower() == wanted.lower()]
    else:
        # As in llama.cpp, any words of a name will do, so Q4_K_XL finds UD-Q4_K_XL.
        words = re.compile(rf"(?<![A-Z0-9]){re.escape(wanted)}[.-]", re.IGNORECASE)
        exact = [name for name in names if weight_type_of(name) == wanted.upper()]
        matches = exact or [name for name in names if is_main_model(name) and words.search(name)]
    models = {parts[0]: parts for parts in map(all_parts, matches)}
    if len(models) > 1:
        raise LocalspecError(
            f"{source.repo} has several {wanted} models: {', '.join(sorted(models))}. "
            f"Name one, as {source.repo.id}:{min(models)}."
        )
    return next(iter(models.values()), [])


def default_parts(repo: Repo, names: Collection[str]) -> list[str]:
    """llama.cpp's choice among all of a repository's files: Q4_K_M, else Q8_0, else the first."""
    choices = (*_DEFAULT_TYPES, *sorted(filter(is_main_model, names))[:1])
    return next(filter(None, (gguf_parts(HubGguf(repo, wanted), names) for wanted in choices)), [])


def is_main_model(name: str) -> bool:
    return is_gguf_name(name) and not _SIDE_FILE.search(PurePosixPath(name).name)


def weight_type_of(name: str) -> str | None:
    """The type that a main model's path spells out; None for any other file, such as a drafter or a projector."""
    if not is_main_model(name):
        return None
    found: list[str] = WEIGHT_TYPE.findall(name.upper())
    return found[-1] if found else None


def is_checkpoint(names: Collection[str]) -> bool:
    return "config.json" in names and (SINGLE_WEIGHTS in names or WEIGHTS_INDEX in names)
