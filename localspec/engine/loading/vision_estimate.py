"""What `fit` counts for a vision tower that cannot be planned, as it or its model is not on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from localspec.backends.capacity import HOST, Capacities
from localspec.engine.loading.memory import MemoryUse, VisionMemory, gigabytes
from localspec.engine.loading.sources import can_see
from localspec.engine.loading.vision import emptiest, must_stream, token_limits
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.reader import open_gguf
from localspec.hub.answers import is_settled
from localspec.hub.catalogue import Entry
from localspec.hub.installed import file_on_disk
from localspec.hub.installed_mmproj import converted_from, mmproj_question, mmproj_source, named_on_disk, sure_mmproj
from localspec.hub.other_runners.search import find_others
from localspec.hub.resolve import look_up

# Beside the weights: the 27B's, so generous for others.
_TOKEN_BYTES = 40_100  # for each token of the largest image
_RESIDENT_BYTES, _STREAMED_BYTES = 122_000_000, 207_000_000  # on a card


@dataclass(frozen=True)
class TowerEstimate:
    size_bytes: int  # of its file
    download_bytes: int = 0


def estimate_tower(
    options: EngineOptions, name: str, entry: Entry, warn: Callable[[str], None]
) -> TowerEstimate | None:
    """None if there is none to count, or if it can be planned."""
    if (choice := options.mmproj_choice) == "none":
        return None
    model = file_on_disk(entry.source, others := find_others())
    if tower := sure_mmproj(entry, model, others) if choice == "auto" else named_on_disk(choice, others):
        return None if model else TowerEstimate(tower.stat().st_size)
    if choice != "auto":
        if isinstance(mmproj_source(choice, others), Path):
            raise LocalspecError(f"{choice} is not a file. Check the path.")
        if not (size := look_up(choice, others)[1].size_bytes):
            raise LocalspecError(f"{choice} is not on disk, and its size is not known. Run: localspec pull {choice}")
        return TowerEstimate(size, size)
    if entry.mmproj == "none" or (model and not can_see(open_gguf(model))):
        return None
    try:
        question = mmproj_question(entry, model, others)
    except LocalspecError:  # the entry misnames it, which planning reports
        return None
    if is_settled(question) if question else model:
        return None
    if size := entry.mmproj_size_bytes:
        return TowerEstimate(size, 0 if converted_from(entry, model) and not entry.mmproj else size)
    if model:
        warn(f"It may have a vision tower, which is not on disk and not counted. Run: localspec pull {name}")
    return None


def with_estimate(
    options: EngineOptions, memory: MemoryUse, tower: TowerEstimate, capacities: Capacities, warn: Callable[[str], None]
) -> MemoryUse:
    capacity = emptiest(capacities, memory)
    place, scratch = capacity.memory, _TOKEN_BYTES * min(token_limits(options)[1], memory.context)
    needs = VisionMemory(place, tower.size_bytes + scratch + _RESIDENT_BYTES * (place != HOST))
    if must_stream(capacity, memory, needs):
        needs = VisionMemory(place, scratch + _STREAMED_BYTES, tower.size_bytes)
    seeing = memory.with_vision(needs, options.cache_ram)
    if memory.fits and (lacking := seeing.vision_shortfall):
        warn(f"The vision tower is not counted. It needs {gigabytes(lacking)} more of {place}.")
        return memory
    return seeing
