"""What fits where, without loading or downloading anything."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.backends.capacity import HOST, Capacities
from localspec.cache.disk.folder import Folder, default_path
from localspec.engine.defaults import with_entry
from localspec.engine.loading.devices import survey_devices
from localspec.engine.loading.memory import (
    CACHE_CHOICES,
    RESERVED_BYTES,
    FileEstimate,
    MemoryBreakdown,
    MemoryUse,
    VisionMemory,
)
from localspec.engine.loading.offloading import plan_with_experts
from localspec.engine.loading.sizing import SHORTEST_DEFAULT_CONTEXT, Names, choose_sizes, default_context
from localspec.engine.loading.sources import MTP, drafters_are_optional, open_files
from localspec.engine.loading.vision import token_limits, with_vision
from localspec.engine.loading.vision_estimate import estimate_tower, with_estimate
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.hub.catalogue import Entry
from localspec.hub.installed import file_on_disk
from localspec.hub.resolve import look_up
from localspec.hub.sources import HubCheckpoint
from localspec.speculation.lookup import Lookup

_OTHER_BYTES = 1_000_000_000  # state, scratch and the draft head on a card: the 27B's, so generous for others
_SLOT_BYTES = 300_000_000  # likewise, of each further slot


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
    estimated: bool  # some file is not on disk, so its size in the catalogue is used in place of its header
    download_bytes: int
    context: int
    parallel: int  # slots
    total_bytes: int
    places: list[MemoryBreakdown]
    resident_experts: float | None  # the share of them in the cards' caches; None unless they live on the host
    vision: VisionMemory | None
    reserved_bytes: int  # of each place, left out of the longest contexts
    longest_contexts: list[LongestContext]
    checkpoint_bytes: int | None  # of one, in the host's memory; None if estimated
    cache_ram_bytes: int
    cache_disk_bytes: int  # of a server or a chat
    cures: list[str]  # if it does not fit
    warnings: list[str]


def fit(options: EngineOptions, cards: int | None = None) -> Fit:
    """`cards` plans for that many empty R9700s, in place of this machine."""
    name, entry = look_up(options.model)
    options = with_entry(options if cards is None else replace(options, given=options.given | {"device"}))
    asked = entry.drafts if options.draft == "auto" else [each.strip() for each in options.draft.split(",")]
    absent, warnings = [entry] * _is_missing(entry), []
    unread: dict[str, FileEstimate] = {}  # without the target's header, no drafter can be recorded
    unusable = set()
    for each in dict.fromkeys(each for each in asked if each not in ("", "auto", "none", MTP, Lookup.name)):
        try:
            size = _file_bytes(each, draft := look_up(each)[1])
        except LocalspecError as error:
            if not drafters_are_optional(options.draft):
                raise
            unusable.add(each)
            warnings.append(f"The drafter {each} is not counted. {error}")
            continue
        absent += [draft] * _is_missing(draft)
        if _is_missing(draft) or _is_missing(entry):
            unread[each] = FileEstimate(0, size, draft.cache_bytes_per_token or 0)
    token_limits(options)
    tower = estimate_tower(options, name, entry, warnings.append)
    capacities, split_options = survey_devices(options, warnings.append, cards)
    if _is_missing(entry):
        memory = _estimate(options, name, entry, unread, capacities, warnings.append)
        description, checkpoint_bytes = capacities.describe(), None
        if memory.expert_flag:
            warnings.append(
                f"The estimate leaves out {memory.expert_flag}, which needs the file: localspec pull {name}"
            )
    else:
        on_disk = replace(options, fetch_drafters=False, mmproj="none" if tower else options.mmproj)
        files = open_files(on_disk, left_out={*unread, *unusable})
        plan = with_vision(options, plan_with_experts(options, files, capacities, split_options, unread))
        capacities = plan.placement.capacities
        memory, checkpoint_bytes = plan.memory, plan.programs.layout.checkpoint_bytes
        description = plan.placement.describe(capacities)
        warnings += plan.files.warnings
    if tower:
        memory = with_estimate(options, memory, tower, capacities, warnings.append)
    return Fit(
        model=name,
        device=description,
        where=" and ".join(place.name for place in memory.places),
        fits=memory.fits,
        estimated=bool(absent or tower),
        download_bytes=sum(map(_download_bytes, absent)) + (tower.download_bytes if tower else 0),
        context=memory.context,
        parallel=memory.parallel,
        total_bytes=memory.total_bytes,
        places=list(memory.places),
        resident_experts=memory.resident_experts,
        vision=memory.vision,
        reserved_bytes=RESERVED_BYTES,
        longest_contexts=[LongestContext(*types, memory.longest_fitting(types)) for types in CACHE_CHOICES],
        checkpoint_bytes=checkpoint_bytes,
        cache_ram_bytes=memory.host_budget,
        cache_disk_bytes=_disk_limit(options.cache_disk),
        cures=[] if memory.fits else list(memory.cures()),
        warnings=warnings,
    )


def _disk_limit(mebibytes: int | None) -> int:
    try:
        return Folder(default_path(), mebibytes).present_limit()
    except OSError:  # loading says why
        return 0


def _estimate(
    options: EngineOptions,
    name: str,
    entry: Entry,
    drafters: Mapping[str, FileEstimate],
    capacities: Capacities,
    warn: Callable[[str], None],
) -> MemoryUse:
    """For a target that is not on disk, so that there are no programs to place."""
    if options.context is not None and options.context < 2:
        raise LocalspecError(f"The context must be at least 2 tokens, not {options.context}.")
    longest = entry.context or SHORTEST_DEFAULT_CONTEXT
    target = FileEstimate(_file_bytes(name, entry), 0, entry.cache_bytes_per_token or 0)
    on_host = capacities.ranks[0].memory == HOST

    def memory_at(names: Names, context: int, parallel: int) -> MemoryUse:
        states = (parallel - 1) * _SLOT_BYTES // len(capacities.ranks)
        others = (states // 4, _OTHER_BYTES // 4) if on_host else (states, _OTHER_BYTES)
        places = [MemoryBreakdown(each.memory, each.free_bytes, 0, 0, 0, *others) for each in capacities.ranks]
        estimates = [target, *(drafters[each] for each in names)]
        return MemoryUse.of(replace(options, parallel=parallel), places, context, longest, estimates)

    context = default_context(None, longest, capacities)
    return memory_at(*choose_sizes(options, tuple(drafters), context, memory_at, warn))


def _is_missing(entry: Entry) -> bool:
    """A path that does not exist is an error, which planning reports."""
    return not isinstance(entry.source, Path) and file_on_disk(entry.source) is None


def _download_bytes(entry: Entry) -> int:
    """A checkpoint has 16 bits for each 8.5 of the Q8_0 that the catalogue measures, unless its entry says."""
    ratio = 16 / 8.5 if isinstance(entry.source, HubCheckpoint) else 1
    return entry.download_bytes or int((entry.size_bytes or 0) * ratio)


def _file_bytes(name: str, entry: Entry) -> int:
    if path := file_on_disk(entry.source):
        return path.stat().st_size
    if isinstance(entry.source, Path):
        raise LocalspecError(f"{entry.source} is not a file. Check the path.")
    if entry.size_bytes is None:
        raise LocalspecError(f"{name} is not on disk, and its size is not known. Run: localspec pull {name}")
    return entry.size_bytes
