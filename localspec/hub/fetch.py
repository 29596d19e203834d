"""From a source on the hub to a GGUF file on disk.

The downloader and the converter are slow to import, so they are imported only when there is work for them.
"""

import os
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

import platformdirs

from localspec.errors import LocalspecError
from localspec.files.disk import exclusive_lock
from localspec.gguf.conversion_types import CONVERSION_TYPES, CONVERSION_VERSION, conversion_type
from localspec.hub.answers import Answer, recall_answer, remember_answer
from localspec.hub.cache import cached_gguf, cached_snapshots
from localspec.hub.other_runners.ollama import OLLAMA
from localspec.hub.other_runners.search import Others, copies_of, copy_of, find_others
from localspec.hub.repo_files import (
    CHECKPOINT_SETTINGS,
    SINGLE_WEIGHTS,
    WEIGHTS_INDEX,
    default_parts,
    gguf_parts,
    is_checkpoint,
    weight_type_of,
)
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo, is_gguf_name

if TYPE_CHECKING:
    from localspec.hub.download import Listing

Stage = Literal["download", "convert"]
Report = Callable[[Stage, int, int, str], None]  # bytes done, their total, and a status, which is usually empty


def converted_folder() -> Path:
    return platformdirs.user_data_path("localspec") / "converted" / f"v{CONVERSION_VERSION}"


def converted_path(source: HubCheckpoint) -> Path:
    owner, name = source.repo.id.split("/")
    revision = "" if source.repo.revision is None else f"@{quote(source.repo.revision, safe='')}"
    return converted_folder() / owner / f"{name}{revision}-{source.weight_type}.gguf"


def conversion_of(source: HubGguf) -> HubCheckpoint:
    """What stands for the source if its repository holds a checkpoint. The type may be one that cannot be made."""
    return HubCheckpoint(source.repo, source.wanted.upper() or "Q8_0")


def gguf_on_disk(source: HubGguf, others: Others) -> Path | None:
    if found := cached_gguf(source) or copy_of(source, others):
        return found
    return answer.path if (answer := recall_answer(source)) else None


def fetch_gguf(source: HubGguf, report: Report) -> Path:
    """A repository that holds a checkpoint and no GGUF of the wanted type is converted to that type."""
    others = find_others()
    if found := gguf_on_disk(source, others):
        return found
    checkpoint = conversion_of(source)
    convertible = checkpoint.weight_type in CONVERSION_TYPES
    if convertible and (converted_path(checkpoint).exists() or cached_checkpoint(source.repo)):
        return fetch_converted(checkpoint, report)

    check_timeouts()
    from localspec.hub.download import list_known_revision, list_repo

    downloading = partial(report, "download")
    try:
        listing = list_known_revision(source, downloading) or list_repo(source.repo, downloading)
    except LocalspecError as error:
        if source.wanted or not (copies := copies_of(source.repo.id, others)):
            raise
        raise LocalspecError(f"{error}\nThis disk has {source.repo.id}:{min(copies)}.") from None
    if parts := gguf_parts(source, listing.names) if source.wanted else default_parts(source.repo, listing.names):
        path = _copy_or_download(source, listing, parts, others, report)
        if path != gguf_on_disk(source, others):
            remember_answer(source, Answer(parts[0], path))
        return path
    ggufs = sorted(filter(is_gguf_name, listing.names))
    if is_checkpoint(listing.names) and (convertible or not ggufs):
        return fetch_converted(HubCheckpoint(source.repo, conversion_type(checkpoint.weight_type)), report)
    if not ggufs:
        raise LocalspecError(
            f"{source.repo} holds no GGUF file and no safetensors checkpoint. Name another repository."
        )
    choices = sorted(set(filter(None, map(weight_type_of, ggufs)))) or ggufs
    raise LocalspecError(f"{source.repo} has no {source.wanted or 'main model'}. Choose from {', '.join(choices)}.")


def _copy_or_download(source: HubGguf, listing: "Listing", parts: list[str], others: Others, report: Report) -> Path:
    from localspec.hub.download import download, file_hash

    if found := gguf_on_disk(HubGguf(source.repo, parts[0]), others):
        return found
    # ollama keeps no file's name, but it names each by its hash.
    blobs = {each.path.name: each.path for each in others if each.owner == OLLAMA and each.repo}
    if blobs and (blob := blobs.get(f"sha256-{file_hash(listing, parts[0])}")):
        return blob
    download(listing, parts, partial(report, "download"))
    return listing.snapshot / parts[0]


def fetch_converted(source: HubCheckpoint, report: Report) -> Path:
    output = converted_path(source)
    if output.exists():
        return output

    from localspec.gguf.convert.writer import convert_checkpoint

    folder = cached_checkpoint(source.repo) or download_checkpoint(source.repo, report)
    convert_once(partial(convert_checkpoint, folder, output, source.weight_type), output, report)
    return output


def convert_once(convert: Callable[[Callable[[int, int], None]], object], output: Path, report: Report) -> None:
    """`convert` writes `output`, and takes a function for its progress."""
    with exclusive_lock(output.with_name(f".{output.name}.lock")):
        if not output.exists():  # another process may have made it while this one waited
            convert(lambda done, total: report("convert", done, total, ""))


def cached_checkpoint(repo: Repo) -> Path | None:
    """The weights are downloaded last, so a snapshot with all of them lacks no optional file either."""
    for snapshot, names in cached_snapshots(repo):
        has_tokenizer = "tokenizer_config.json" in names and names & {"tokenizer.json", "tokenizer.model"}
        if is_checkpoint(names) and has_tokenizer and names.issuperset(_weight_files(snapshot, names)):
            return snapshot
    return None


def download_checkpoint(repo: Repo, report: Report, prefix: str = "") -> Path:
    """Of its shards, those with a tensor whose name starts with `prefix`."""
    check_timeouts()
    from localspec.gguf.convert.families import require_known_family
    from localspec.gguf.convert.settings import Settings
    from localspec.hub.download import download, list_repo

    downloading = partial(report, "download")
    listing = list_repo(repo, downloading)
    if not is_checkpoint(listing.names):
        raise LocalspecError(f"{repo} holds no safetensors checkpoint. For GGUF files, give it as repo instead.")
    index = [] if SINGLE_WEIGHTS in listing.names else [WEIGHTS_INDEX]
    download(listing, ["config.json", *index], downloading)
    require_known_family(Settings.load(listing.snapshot / "config.json"))
    names = [name for name in CHECKPOINT_SETTINGS if name in listing.names]
    names += _weight_files(listing.snapshot, listing.names, prefix)
    download(listing, names, downloading)
    return listing.snapshot


def check_timeouts() -> None:
    """huggingface-hub cannot even be imported unless these are integers."""
    for variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if not re.fullmatch(r"\s*\+?\d+\s*", value := os.environ.get(variable, "0")):
            raise LocalspecError(f"{variable} must be a whole number of seconds, not {value!r}. Correct or unset it.")


def _weight_files(snapshot: Path, names: Collection[str], prefix: str = "") -> list[str]:
    from localspec.gguf.convert.safetensors import shard_names

    return [SINGLE_WEIGHTS] if SINGLE_WEIGHTS in names else shard_names(snapshot / WEIGHTS_INDEX, prefix)
