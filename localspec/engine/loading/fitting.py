"""What fits where, without loading or downloading anything."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.backends.device import Device
from localspec.engine.loading.assembly import default_context, plan
from localspec.engine.loading.devices import open_devices
from localspec.engine.loading.memory import (
    CACHE_CHOICES,
    RESERVED_BYTES,
    SHORTEST_DEFAULT_CONTEXT,
    MemoryUse,
    Place,
    host_budget,
)
from localspec.engine.loading.sources import MTP, drafter_warning, drafters_are_optional
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.hub.catalogue import Entry
from localspec.hub.installed import file_on_disk
from localspec.hub.resolve import look_up
from localspec.hub.sources import HubCheckpoint
from localspec.program.cache_layout import bytes_per_value
from localspec.speculation.lookup import Lookup

# For files whose headers are not here to read.
_PACKED_GROWTH = 1.02
_OTHER_BYTES = 1_000_000_000  # state, scratch and the draft head on a card: the 27B's, so generous for others


@dataclass(frozen=True)
class LongestContext:
    cache_type_k: str
    cache_type_v: str
    tokens: int  # 0 if nothing fits


@dataclass(frozen=True)
class Fit:
    model: str
    device: str
    where: str  # the places' names
    fits: bool
    estimated: bool  # some file is not on disk, so its size in the catalogue stands in for its header
    download_bytes: int
    context: int
    total_bytes: int
    places: list[Place]
    reserved_bytes: int  # of each place, left out of the longest contexts
    longest_contexts: list[LongestContext]
    checkpoint_bytes: int | None  # of one, in the host's memory; None if estimated
    cache_ram_bytes: int
    cures: list[str]  # if it does not fit
    warnings: list[str]


def fit(options: EngineOptions, cards: int | None = None) -> Fit:
    """`cards` plans for that many empty R9700s, in place of this machine."""
    name, entry = look_up(options.model)
    asked = entry.drafts if options.draft == "auto" else [each.strip() for each in options.draft.split(",")]
    drafts: dict[str, Entry] = {}
    unusable: dict[str, LocalspecError] = {}
    for each in (each for each in asked if each not in ("", "auto", "none", MTP, Lookup.name)):
        try:
            _file_bytes(each, draft := look_up(each)[1])
            drafts[each] = draft
        except LocalspecError as error:
            if not drafters_are_optional(options.draft):
                raise
            unusable[each] = error
    missing = {each: draft for each, draft in drafts.items() if _is_missing(draft)}
    warnings = [f"The drafter {each} is not counted. {error}" for each, error in unusable.items()]
    with closing(open_devices(options, warnings.append, cards, tested=False)) as device:
        if _is_missing(entry):
            planned, checkpoint_bytes, unread = _empty(options, entry, device), None, drafts
            planned = _with_estimates(planned, {name: entry}, {})
        else:
            assembly = plan(options, device, lambda _: None, {*missing, *unusable})
            planned, checkpoint_bytes, unread = assembly.memory, assembly.programs.layout.checkpoint_bytes, missing
            warnings += assembly.info.warnings
        description = device.description
    memory = _committed(_with_estimates(planned, {}, unread), options)
    if not memory.fits and drafters_are_optional(options.draft) and (alone := _committed(planned, options)).fits:
        warnings += [drafter_warning(each, memory.refusal()) for each in unread]
        memory = alone
    absent = [each for each in (entry, *drafts.values()) if _is_missing(each)]
    return Fit(
        model=name,
        device=description,
        where=" and ".join(place.name for place in memory.places),
        fits=memory.fits,
        estimated=bool(absent),
        download_bytes=sum(map(_download_bytes, absent)),
        context=memory.context,
        total_bytes=sum(place.total_bytes for place in memory.places),
        places=list(memory.places),
        reserved_bytes=RESERVED_BYTES,
        longest_contexts=[LongestContext(*types, memory.longest_fitting(types)) for types in CACHE_CHOICES],
        checkpoint_bytes=checkpoint_bytes,
        cache_ram_bytes=memory.host_budget,
        cures=[] if memory.fits else list(memory.cures()),
        warnings=warnings,
    )


def _committed(memory: MemoryUse, options: EngineOptions) -> MemoryUse:
    """With the prefix cache's budget and the default context that loading would choose."""
    memory = replace(memory, host_budget=host_budget(options.cache_ram, memory.places))
    if options.context is not None:
        return memory
    return _shortened(memory, min(memory.context, max(memory.longest_fitting(), SHORTEST_DEFAULT_CONTEXT)))


def _is_missing(entry: Entry) -> bool:
    """A path that does not exist is an error, which planning reports."""
    return not isinstance(entry.source, Path) and file_on_disk(entry.source) is None


def _download_bytes(entry: Entry) -> int:
    """A checkpoint has 16 bits for each 8.5 of the Q8_0 that the catalogue measures."""
    return int((entry.size_bytes or 0) * (16 / 8.5 if isinstance(entry.source, HubCheckpoint) else 1))


def _empty(options: EngineOptions, entry: Entry, device: Device) -> MemoryUse:
    longest = entry.context or SHORTEST_DEFAULT_CONTEXT
    if options.context is not None and options.context < 2:
        raise LocalspecError(f"The context must be at least 2 tokens, not {options.context}.")
    other_bytes = _OTHER_BYTES if device.on_card else _OTHER_BYTES // 4
    places = [Place(name, free, 0, 0, 0, 0, other_bytes) for name, free in device.free_memory().items()]
    context = options.context or default_context(None, longest, device.on_card)
    return MemoryUse(places, context, (options.cache_type_k, options.cache_type_v), longest, 0)


def _with_estimates(memory: MemoryUse, targets: dict[str, Entry], drafts: dict[str, Entry]) -> MemoryUse:
    """Spreads the files over the places as their free memory goes."""
    entries = targets | drafts
    target_bytes, draft_bytes = (sum(_file_bytes(*each) for each in group.items()) for group in (targets, drafts))
    f16_bytes = sum(entry.cache_bytes_per_token or 0 for entry in entries.values()) * memory.context
    cache_bytes = f16_bytes * sum(map(bytes_per_value, memory.cache_types)) / 4
    free = sum(place.free_bytes for place in memory.places)
    places = [
        replace(
            place,
            weight_bytes=place.weight_bytes + int(share * _PACKED_GROWTH * target_bytes),
            drafter_bytes=place.drafter_bytes + int(share * _PACKED_GROWTH * draft_bytes),
            cache_bytes=place.cache_bytes + int(share * cache_bytes),
        )
        for place in memory.places
        for share in [place.free_bytes / max(free, 1)]
    ]
    return replace(memory, places=places)


def _file_bytes(name: str, entry: Entry) -> int:
    if path := file_on_disk(entry.source):
        return path.stat().st_size
    if isinstance(entry.source, Path):
        raise LocalspecError(f"{entry.source} is not a file. Check the path.")
    if entry.size_bytes is None:
        raise LocalspecError(f"{name} is not on disk, and its size is not known. Run: localspec pull {name}")
    return entry.size_bytes


def _shortened(memory: MemoryUse, context: int) -> MemoryUse:
    places = [replace(place, cache_bytes=place.cache_bytes * context // memory.context) for place in memory.places]
    return replace(memory, places=places, context=context)
