"""Which file the hub has said that a name means, where the names on this disk cannot tell. It is asked only once."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
from pydantic_core import core_schema as cs

from localspec.errors import LocalspecError
from localspec.files.validation import table
from localspec.files.versioned import read_versioned, write_versioned
from localspec.gguf.split_names import all_parts
from localspec.hub.sources import HubGguf

_VERSION = 1
_ANSWER = table(dict.fromkeys(("file", "path"), cs.str_schema()), required=True)
_MMPROJ_ANSWER = table({"file": cs.str_schema(), "expires": cs.int_schema()}, required=True)


class Answer(NamedTuple):
    file: str  # in the repository
    path: Path


def remember_answer(source: HubGguf, answer: Answer) -> None:
    with suppress(LocalspecError, OSError):  # then the hub is asked again
        write_versioned(_record(source), _VERSION, {"file": answer.file, "path": str(answer.path)})


def recall_answer(source: HubGguf) -> Answer | None:
    """None once the file has gone."""
    with suppress(OSError, ValueError):
        record = read_versioned(_record(source), _VERSION, _ANSWER)
        path = Path(record["path"])
        if all(path.with_name(part).is_file() for part in all_parts(path.name)):
            return Answer(record["file"], path)
    return None


def remember_mmproj(source: HubGguf, file: str, expires: int = 0) -> None:
    """`file` is empty if the hub gave none. After a failure that may pass, that holds until the Unix time `expires`."""
    with suppress(LocalspecError, OSError):
        write_versioned(_mmproj_record(source), _VERSION, {"file": file, "expires": expires})


def recall_mmproj(source: HubGguf) -> str | None:
    with suppress(OSError, ValueError):
        record = read_versioned(_mmproj_record(source), _VERSION, _MMPROJ_ANSWER)
        if not record["expires"] or time.time() < record["expires"]:
            return str(record["file"])
    return None


def is_settled(source: HubGguf) -> bool:
    """Whether the hub has given no vision tower, and is not to be asked again."""
    return recall_mmproj(source) == ""


def _mmproj_record(source: HubGguf) -> Path:
    return _record(source, f" mmproj at {source.known_revision}")


def _record(source: HubGguf, subject: str = "") -> Path:
    key = hashlib.sha256(ascii(f"{source.repo}:{source.wanted}{subject}".lower()).encode()).hexdigest()
    return platformdirs.user_data_path("localspec") / "answers" / f"{key[:32]}.json"
