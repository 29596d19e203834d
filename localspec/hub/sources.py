"""The places that a model can come from."""

import re
from dataclasses import dataclass, field
from pathlib import Path

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_ADDRESS = re.compile(r"https?://|(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)

DEFAULT_TYPE = ""  # as what is wanted of a repository: the file that llama.cpp would take


@dataclass(frozen=True)
class Repo:
    id: str  # owner/name
    revision: str | None = None  # None takes any copy in the cache, or else the main branch

    def __str__(self) -> str:
        return self.id if self.revision is None else f"{self.id} at {self.revision}"


@dataclass(frozen=True)
class HubGguf:
    repo: Repo
    wanted: str  # a weight type as file names spell it, or a file's path in the repository
    # Tried first if `repo` pins no revision. If the hub no longer has it, the main branch is used.
    known_revision: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class HubCheckpoint:
    repo: Repo
    weight_type: str  # one of CONVERSION_TYPES


Source = Path | HubGguf | HubCheckpoint


def file_name(source: Source) -> str:
    """Or what stands for one."""
    return source.name if isinstance(source, Path) else source.wanted if isinstance(source, HubGguf) else ""


def is_repo_id(text: str) -> bool:
    return _REPO_ID.fullmatch(text) is not None and "--" not in text and ".." not in text


def is_gguf_name(text: str) -> bool:
    return text.lower().endswith(".gguf")


def is_address(text: str) -> bool:
    return _ADDRESS.match(text) is not None


def looks_like_path(text: str) -> bool:
    return text.startswith(("/", "~", ".")) or (is_gguf_name(text) and ":" not in text and not is_address(text))
