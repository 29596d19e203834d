"""What `list` says of each model: whether it fits, as `fit` would find, but quickly enough for dozens.

Loading drops optional drafters and shortens the context until the model fits. So it fits if its smallest plan does,
and the memory of that plan can be kept from one run to the next, as what is free cannot.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import platformdirs
from pydantic_core import core_schema as cs

from localspec.backends.capacity import HOST, Capacities
from localspec.backends.host import available_memory
from localspec.backends.placement import SplitOptions
from localspec.engine.embedding.loading import context_of, plan_embedding_model
from localspec.engine.loading.devices import survey_devices
from localspec.engine.loading.fitting import fit
from localspec.engine.loading.offloading import expert_bytes, plan_with_experts
from localspec.engine.loading.planning import plan_model
from localspec.engine.loading.sizing import SHORTEST_DEFAULT_CONTEXT
from localspec.engine.loading.sources import ModelFiles, Source
from localspec.engine.requests import EngineOptions
from localspec.errors import USER_ERRORS, LocalspecError
from localspec.files.validation import table
from localspec.files.versioned import read_versioned, write_versioned
from localspec.gguf.pooling import PoolingType, pooling_of
from localspec.gguf.reader import open_gguf
from localspec.gguf.split_names import all_parts
from localspec.hub.inventory import Listed
from localspec.hub.quantization import named_quantization, stored_quantization
from localspec.hub.resolve import ResolvedModel
from localspec.hub.side_files import is_named_for_embedding
from localspec.models.families import Kind, kind_of
from localspec.text.tokenizer.tokenizer import Tokenizer

_VERSION = 2
_MOST_UNUSED = 200  # saved facts of files that have since changed or gone
_TEXT = cs.nullable_schema(cs.str_schema())
_NEEDS = cs.list_schema(cs.dict_schema(cs.str_schema(), cs.int_schema()))
_FACTS = table({"kind": cs.str_schema(), "quantization": _TEXT, "needs": _NEEDS, "problem": _TEXT}, required=True)
_SAVED = table({"files": cs.dict_schema(cs.str_schema(), _FACTS)}, required=True)


@dataclass(frozen=True)
class Overview:
    kind: str  # model, drafter or embedding
    quantization: str | None
    fits: bool | None = None  # None for a drafter, and where there is a problem
    problem: str | None = None


class _Facts(TypedDict):
    kind: str
    quantization: str | None
    needs: list[dict[str, int]]  # the bytes of its smallest plan in each memory, and of one with experts on the host
    problem: str | None


def overviews(models: Iterable[Listed], warn: Callable[[str], None]) -> Iterator[Overview]:
    """Nothing that is wrong with one model raises an error."""
    saved_path, saved, used = platformdirs.user_cache_path("localspec") / "list.json", {}, dict[str, _Facts]()
    with suppress(OSError, ValueError):
        saved = read_versioned(saved_path, _VERSION, _SAVED)["files"]
    survey = functools.cache(lambda: survey_devices(EngineOptions(""), warn, None))

    def overview(model: Listed) -> Overview:
        quantization = named_quantization(model.name, model.entry.source, model.path)
        kind = "drafter" if model.drafter else "embedding" if is_named_for_embedding(model.name) else "model"
        found = Overview(kind, quantization)
        try:
            if model.path:
                capacities, split_options = survey()
                key = _key(model, model.path, capacities)
                facts = used[key] = (
                    used.get(key) or saved.get(key) or _facts(model, model.path, capacities, split_options)
                )
                free = {HOST: available_memory()} | {each.memory: each.free_bytes for each in capacities.ranks}
                verdicts = [all(size <= free[memory] for memory, size in plan.items()) for plan in facts["needs"]]
                fits = any(verdicts) if verdicts else None
                found = Overview(facts["kind"], quantization or facts["quantization"], fits, facts["problem"])
            if (found.kind == "model" and model.entry.options) or not (model.path or model.drafter):
                found = replace(found, fits=None)
                return replace(found, fits=fit(EngineOptions(model.name)).fits, problem=None)
        except USER_ERRORS as error:
            return replace(found, problem=str(error))
        return found

    try:
        yield from map(overview, models)
    finally:  # also after Ctrl+C, or once the reader of a pipe has gone
        if used.keys() - saved.keys():
            older = [item for item in saved.items() if item[0] not in used][-_MOST_UNUSED:]
            with suppress(OSError, LocalspecError):  # the next listing is slower, but the same
                write_versioned(saved_path, _VERSION, {"files": dict(older) | used})


def _key(model: Listed, path: Path, capacities: Capacities) -> str:
    """Of all that the facts depend on. This module's own file stands for the version of localspec."""
    files = [Path(__file__), *(part for part in map(path.with_name, all_parts(path.name)) if part.exists())]
    stamps = [(str(file), (status := file.stat()).st_size, status.st_ctime_ns) for file in files]
    parts: list[Any] = [stamps, model.entry.context, [(each.memory, each.description) for each in capacities.ranks]]
    if len(capacities.ranks) > 1:  # how several cards share a model follows what each has free
        parts += [each.free_bytes >> 28 for each in capacities.ranks]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _facts(model: Listed, path: Path, capacities: Capacities, split_options: SplitOptions) -> _Facts:
    """A file that cannot be opened raises its error, which is not kept: it may be a matter of permissions."""
    source = Source(ResolvedModel(**vars(model.entry), name=model.name, path=path), open_gguf(path))
    facts = _Facts(kind="model", quantization=None, needs=[], problem=None)
    try:
        facts["quantization"] = stored_quantization(source.file)
        if pooling_of(source.file.metadata) != PoolingType.NONE:
            facts["kind"] = "embedding"
            facts["needs"] = [_needs_to_embed(source, capacities)]
        elif kind_of(source.file) == Kind.MODEL:
            facts["needs"] = _least_needs(source, capacities, split_options)
        else:
            facts["kind"] = "drafter"
    except USER_ERRORS as error:
        facts["problem"] = str(error)
    return facts


def _least_needs(source: Source, capacities: Capacities, split_options: SplitOptions) -> list[dict[str, int]]:
    context = min(source.entry.context or SHORTEST_DEFAULT_CONTEXT, SHORTEST_DEFAULT_CONTEXT)
    shortest = replace(source, entry=replace(source.entry, context=context))
    files = ModelFiles(shortest, Tokenizer(source.file.metadata, lazy=True), (), lookup=True, warnings=())
    plans = [plan_model(options := EngineOptions(source.entry.name), files, capacities, split_options)]
    if capacities.ranks[0].offloading and expert_bytes(source.file):
        plans.append(plan_with_experts(replace(options, expert_vram=0), files, capacities, split_options))
    return [{place.name: place.total_bytes for place in plan.memory.places} for plan in plans]


def _needs_to_embed(source: Source, capacities: Capacities) -> dict[str, int]:
    _, placement = plan_embedding_model(EngineOptions(source.entry.name), source.file, context_of(source), capacities)
    return {capacity.memory: usage.total_bytes for capacity, usage in placement.memories()}
