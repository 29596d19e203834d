"""Finds the file of a model's vision tower, and downloads or converts it if need be.

A model on disk starts without the network. So the hub gets one try, and its answer is kept: a failure for a day.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from localspec.errors import LocalspecError
from localspec.hub.answers import is_settled, remember_mmproj
from localspec.hub.fetch import Report, cached_checkpoint, check_timeouts, convert_once, download_checkpoint
from localspec.hub.installed_mmproj import (
    converted_from,
    converted_mmproj,
    mmproj_on_disk,
    mmproj_question,
    mmproj_source,
    named_on_disk,
)
from localspec.hub.mmproj_names import mmproj_in_repo
from localspec.hub.other_runners.search import Others, find_others
from localspec.hub.resolve import Progress, ResolvedModel, reporting, resolve_model
from localspec.hub.sources import HubCheckpoint, HubGguf, Repo

if TYPE_CHECKING:
    from localspec.hub.download import Listing

_PAUSE_SECONDS = 24 * 3600


def find_mmproj(
    model: ResolvedModel, choice: str, progress: Progress, *, fetch: bool = True, insist: bool = False
) -> Path | None:
    """`choice` is auto, or what --mmproj names. None if the model has none.

    Without `fetch`, nothing is downloaded or converted. `insist` asks again whatever the hub said, and retries.
    """
    others, report = find_others(), reporting(f"{model.name}'s vision tower", progress)
    if choice != "auto":
        return _named(choice, others, progress, fetch)
    if found := mmproj_on_disk(model, model.path, others):
        return found
    if not (question := mmproj_question(model, model.path, others)):
        return _named(model.mmproj, others, progress, fetch) if model.mmproj and model.mmproj != "none" else None
    if not fetch or (is_settled(question) and not insist):
        return None
    try:
        if not model.mmproj and (checkpoint := converted_from(model, model.path)):
            return _convert(question, checkpoint, report, insist)
        return _download(question, bool(model.mmproj), report, insist)
    except LocalspecError as error:
        if not is_settled(question):
            remember_mmproj(question, "", int(time.time()) + _PAUSE_SECONDS)
        if insist:
            raise
        raise LocalspecError(f"{error} To try again, run: localspec pull {model.name}") from None


def _named(name: str, others: Others, progress: Progress, fetch: bool) -> Path:
    if found := named_on_disk(name, others):
        return found
    if not (fetch or isinstance(mmproj_source(name, others), Path)):
        raise LocalspecError(f"{name} is not on this disk. Run: localspec pull {name}")
    return resolve_model(name, progress).path


def _download(question: HubGguf, named: bool, report: Report, insist: bool) -> Path | None:
    check_timeouts()
    from huggingface_hub import constants

    if constants.is_offline_mode() and not insist:
        return None
    from localspec.hub.download import download

    downloading = partial(report, "download")
    listing = _listing(question, downloading, insist)
    remember_mmproj(question, "")  # which stands if there are several to choose from
    if not (name := question.wanted if named else mmproj_in_repo(question.wanted, listing.names, whole=True)):
        return None
    remember_mmproj(question, name)
    download(listing, [name], downloading)
    return listing.snapshot / name


def _listing(question: HubGguf, report: Callable[[int, int, str], None], retry: bool) -> "Listing":
    from localspec.hub.download import list_repo
    from localspec.hub.session import RefusedError

    if question.known_revision:
        with suppress(RefusedError):  # the hub no longer has it
            return list_repo(Repo(question.repo.id, question.known_revision), report, retry=retry)
    try:
        return list_repo(question.repo, report, retry=retry)
    except RefusedError:  # as for a model that was put among LM Studio's by hand
        remember_mmproj(question, "")
        raise


def _convert(question: HubGguf, source: HubCheckpoint, report: Report, insist: bool) -> Path | None:
    """A checkpoint that was deleted once its model was converted is too large to fetch unasked."""
    from localspec.gguf.convert.vision import STORED_PREFIX
    from localspec.gguf.convert.writer import convert_mmproj

    folder = cached_checkpoint(source.repo)
    if not (folder := folder or (download_checkpoint(source.repo, report, STORED_PREFIX) if insist else None)):
        return None
    output = converted_mmproj(source)
    convert_once(partial(convert_mmproj, folder, output, "F16"), output, report)
    has_tower = output.exists()
    remember_mmproj(question, output.name if has_tower else "")
    return output if has_tower else None
