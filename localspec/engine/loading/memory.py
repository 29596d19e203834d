"""What each memory holds under a plan, and how long a context would fit."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from localspec.backends.capacity import HOST, Capacity, Usage
from localspec.backends.host import available_memory, total_memory
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.gguf.reader import GgufTensor
from localspec.program.cache_layout import CacheLayout, bytes_per_value
from localspec.program.operands import PAGE_TOKENS

RESERVED_BYTES = 1 << 30  # of each memory, for the desktop and the GPU's runtime, unless -c asks for them
DEFAULT_CACHE_RAM = 8 << 30
CACHE_CHOICES = (("f16", "f16"), ("q8_0", "q8_0"), ("q8_0", "q5_1"), ("q4_0", "q4_0"))
_CONTEXT_STEP = 1024
_CONTEXT_SHARE = 1 / 8  # that a default context takes of the room which it shares with a cache of experts
_HOST_RESERVE = 2 << 30  # beside pinned experts, which cannot be paged out: for this process, its copies and the system
_ID_BYTES = 4  # of a token, in each slot
_TOKEN_BYTES = 1  # its share of the block tables and of rounding
_PACKED_GROWTH = 1.02  # of a file's weights, as a device packs them


@dataclass(frozen=True)
class FileEstimate:
    """The catalogue's figures, for a file whose header is not here to read."""

    weight_bytes: int
    drafter_bytes: int
    f16_cache_bytes: int  # of one token


@dataclass(frozen=True)
class VisionMemory:
    place: str
    size_bytes: int  # there
    # Of weights that stay in the host's memory. The place then gives its bytes at the first image.
    streamed_bytes: int = 0


@dataclass(frozen=True)
class MemoryBreakdown:
    """Of the host's memory, or a card's."""

    name: str
    free_bytes: int
    weight_bytes: int
    drafter_bytes: int
    cache_bytes: int  # of the KV cache, the drafters' included
    state_bytes: int  # of recurrent layers and windows
    scratch_bytes: int
    expert_bytes: int = 0  # if they live in the host's memory: all of them there, and on a card their cache
    offloaded_bytes: int = 0  # of a card: the experts that it caches
    vision_bytes: int = 0  # of a vision tower that is held there from the start

    @classmethod
    def of(cls, capacity: Capacity, usage: Usage, layout: CacheLayout, target: Collection[GgufTensor]) -> Self:
        weights = sum(size for tensor, size in usage.weights.items() if tensor in target)
        drafters = sum(usage.weights.values()) - weights
        cache = sum(usage.buffers.get(buffer, 0) for buffer in layout.paged)
        states = sum(
            usage.buffers.get(each, 0) for each in (*layout.states, *(ring.buffer for ring, _ in layout.tails))
        )
        rest = usage.total_bytes - weights - drafters - cache - states
        experts = capacity.expert_budget.of(usage.experts) if capacity.expert_budget else 0, usage.experts.total_bytes
        return cls(capacity.memory, capacity.free_bytes, weights, drafters, cache, states, rest, *experts)

    @property
    def total_bytes(self) -> int:
        weights = self.weight_bytes + self.expert_bytes + self.drafter_bytes + self.vision_bytes
        return weights + self.cache_bytes + self.state_bytes + self.scratch_bytes

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - RESERVED_BYTES - self.total_bytes

    def plus(self, file: FileEstimate, share: float, f16_tokens: float) -> Self:
        return replace(
            self,
            weight_bytes=self.weight_bytes + int(share * _PACKED_GROWTH * file.weight_bytes),
            drafter_bytes=self.drafter_bytes + int(share * _PACKED_GROWTH * file.drafter_bytes),
            cache_bytes=self.cache_bytes + int(share * f16_tokens * file.f16_cache_bytes),
        )


@dataclass(frozen=True)
class MemoryUse:
    """At one context and pair of cache types. Others follow from it, as only the cache changes."""

    places: Sequence[MemoryBreakdown]
    context: int
    cache_types: tuple[str, str]
    longest: int  # that the model allows
    host_budget: int  # of the prefix cache
    parallel: int
    expert_flag: str | None = None  # that sets the VRAM for experts. Without one they take what the context leaves
    vision: VisionMemory | None = None

    @classmethod
    def of(
        cls,
        options: EngineOptions,
        places: Sequence[MemoryBreakdown],
        context: int,
        longest: int,
        estimates: Sequence[FileEstimate],
    ) -> Self:
        """The estimates are spread over the memories in proportion to what is free."""
        types, free = (options.cache_type_k, options.cache_type_v), max(1, sum(place.free_bytes for place in places))
        if (options.cache_disk or 0) < -1:
            raise LocalspecError(f"--cache-disk takes a number of MiB, or -1 for no limit, not {options.cache_disk}.")
        for file in estimates:
            places = [place.plus(file, place.free_bytes / free, context * _size_over_f16(types)) for place in places]
        places = _with_pinned_experts(places)
        flag = "--n-cpu-moe" if options.n_cpu_moe else None if options.expert_vram is None else "--expert-vram"
        return cls(places, context, types, longest, _host_budget(options.cache_ram, places), options.parallel, flag)

    @property
    def total_bytes(self) -> int:
        return sum(place.total_bytes for place in self.places)

    @property
    def fits(self) -> bool:
        return all(place.total_bytes <= place.free_bytes for place in self.places)

    @property
    def host(self) -> MemoryBreakdown:
        """Only of a plan that puts something there."""
        return self.place(HOST)

    @property
    def resident_experts(self) -> float | None:
        """The share of them that the cards' caches hold, or None if they are not in the host's memory."""
        cards = [place for place in self.places if place.offloaded_bytes]
        return sum(card.expert_bytes for card in cards) / self.host.expert_bytes if cards else None

    @property
    def swaps(self) -> bool:
        """Whether the experts are more than the host can pin."""
        return self.resident_experts is not None and self.host.total_bytes > self.host.free_bytes

    def with_vision(self, vision: VisionMemory, cache_ram: int | None) -> Self:
        held = 0 if vision.streamed_bytes else vision.size_bytes
        places = [replace(each, vision_bytes=held) if each.name == vision.place else each for each in self.places]
        return replace(self, places=places, host_budget=_host_budget(cache_ram, places), vision=vision)

    @property
    def vision_shortfall(self) -> int:
        """The bytes that the tower lacks, even with the reserve."""
        if not self.vision:
            return 0
        place = self.place(self.vision.place)
        return max(0, place.total_bytes - place.vision_bytes + self.vision.size_bytes - place.free_bytes)

    def place(self, name: str) -> MemoryBreakdown:
        return next(place for place in self.places if place.name == name)

    def longest_fitting(self, cache_types: tuple[str, str] | None = None) -> int:
        """0 if nothing fits."""
        growth = _size_over_f16(cache_types or self.cache_types) / _size_over_f16(self.cache_types)
        positions, ids = -(-self.context // PAGE_TOKENS) * PAGE_TOKENS, _ID_BYTES * self.parallel

        def tokens(place: MemoryBreakdown) -> float:
            room = place.free_bytes - RESERVED_BYTES - (place.total_bytes - place.cache_bytes - ids * self.context)
            room += place.vision_bytes  # which gives way to the context
            if place.name == HOST:  # the prefix cache lives there too, but may not crowd the context out
                room -= min(self.host_budget, max(0, room) // 2)
            elif place.offloaded_bytes and not self.expert_flag:
                room += place.expert_bytes
                room = max(int(room * _CONTEXT_SHARE), room - place.offloaded_bytes)
            return room / (growth * place.cache_bytes / positions + ids + _TOKEN_BYTES)

        fitting = min(tokens(place) for place in self.places if place.cache_bytes or not place.expert_bytes)
        return self.longest if fitting >= self.longest else max(0, int(fitting) // _CONTEXT_STEP * _CONTEXT_STEP)

    def refusal(self) -> str:
        place = max(self.places, key=lambda each: each.total_bytes - each.free_bytes)
        *others, last = self.cures()
        cause = f"Not enough memory on {place.name}: a context of {self.context:,} takes"
        if self.swaps:
            place, cause = self.host, "Not enough memory on the host, which would swap: the experts there need"
        return (
            f"{cause} {gigabytes(place.total_bytes)} in all, and {gigabytes(place.free_bytes)} is free.\n"
            f"Use {', '.join(others)}{' or ' * bool(others)}{last}."
        )

    def cures(self) -> Iterator[str]:
        cards = [place for place in self.places if place.name != HOST]
        if self.swaps:  # the host holds every expert, whatever the cards cache
            resident = sum(card.total_bytes - card.expert_bytes + card.offloaded_bytes for card in cards)
            if resident <= sum(card.free_bytes for card in cards) and self.expert_flag:
                yield f"no {self.expert_flag}"
            elif len(cards) == 1 and resident < 2 * cards[0].free_bytes:
                yield "two cards"
            yield from (f"{gigabytes(self.host.total_bytes - self.host.free_bytes)} more free RAM", "a smaller file")
            return
        if any(card.expert_bytes for card in cards):
            room = min(card.spare_bytes + card.expert_bytes for card in cards)
            if room >= 0:
                yield f"--expert-vram {room >> 20}" + " in place of --n-cpu-moe" * (self.expert_flag == "--n-cpu-moe")
        if fitting := self.longest_fitting():
            yield f"-c {fitting}"
        for keys, values in CACHE_CHOICES:
            if self.longest_fitting((keys, values)) >= self.context:
                yield f"-ctk {keys} -ctv {values}"
                break
        spared = 1 - 1 / self.parallel
        if all(place.total_bytes - spared * place.state_bytes <= place.free_bytes for place in self.places):
            yield "-np 1"
        if all(place.total_bytes - place.drafter_bytes <= place.free_bytes for place in self.places):
            yield "--draft lookup"
        if len(cards) == 1 and (len(self.places) == 1 or cards[0].offloaded_bytes):
            yield "two cards" if cards[0].total_bytes < 2 * cards[0].free_bytes else "--device cpu"
        yield "a smaller file"


def _with_pinned_experts(places: Sequence[MemoryBreakdown]) -> Sequence[MemoryBreakdown]:
    if not (pinned := sum(place.offloaded_bytes for place in places)):
        return places
    empty = MemoryBreakdown(HOST, available_memory(), 0, 0, 0, 0, 0)
    host = next((place for place in places if place.name == HOST), empty)  # a draft model may be there already
    host = replace(host, expert_bytes=pinned, scratch_bytes=host.scratch_bytes + _HOST_RESERVE)
    return [*(place for place in places if place.name != HOST), host]


def _host_budget(mebibytes: int | None, places: Sequence[MemoryBreakdown]) -> int:
    """The bytes that the prefix cache may take. As in llama.cpp, -1 is no limit.

    Where the model is in the same memory and both cannot have all they want, the default is half of what it leaves.
    """
    if mebibytes is not None:
        if mebibytes < -1:
            raise LocalspecError(f"--cache-ram takes a number of MiB, or -1 for no limit, not {mebibytes}.")
        return total_memory() if mebibytes == -1 else mebibytes << 20
    budget = min(DEFAULT_CACHE_RAM, total_memory() // 4)
    for place in places:
        if place.name == HOST:
            spare = place.spare_bytes
            budget = min(budget, max(0, spare, (spare + place.cache_bytes) // 2))
    return budget


def _size_over_f16(cache_types: tuple[str, str]) -> float:
    return sum(map(bytes_per_value, cache_types)) / 4


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
