"""What a benchmark found. `bench --json` prints these fields under these names."""

from dataclasses import dataclass

from localspec.bench.figures import Row
from localspec.bench.peer_build import PeerBuild
from localspec.bench.ranking import Ranking


@dataclass(frozen=True)
class Deep:
    """Speeds with `depth` tokens in the KV cache."""

    depth: int
    prefill_per_second: float
    decode_per_second: float


@dataclass(frozen=True)
class Speeds:
    """One runner without speculation. Each figure is the median of the repetitions."""

    prefill_per_second: float
    decode_per_second: float
    decode_gb_per_second: float
    pass_ms: dict[int, float]  # by the number of rows
    deep: Deep | None


@dataclass(frozen=True)
class Memory:
    peak_resident_bytes: int
    file_bytes: int
    cache_bytes: int  # of the longest sequence in the run


@dataclass(frozen=True)
class Speedup:
    """The speed of one of localspec's settings over that of a rival: llama.cpp's best, or plain decoding."""

    temperature: float
    setting: str
    rival_setting: str
    categories: dict[str, float]
    mean: float


@dataclass(frozen=True)
class Ratios:
    """localspec's speed over llama.cpp's."""

    prefill: float
    prefill_caveat: str | None
    decode: float
    passes: dict[int, float]
    deep_prefill: float | None
    deep_decode: float | None
    speculative: list[Speedup]


@dataclass(frozen=True)
class Comparison:
    peer: PeerBuild
    speeds: Speeds
    settings: dict[str, str]  # llama-server's arguments, by setting
    skipped: dict[str, str]  # llama-server's start-up error, by setting
    screening: list[Row]
    ratios: Ratios


@dataclass(frozen=True)
class Results:
    model: str
    device: str
    threads: int
    drafters: tuple[str, ...]
    method: list[str]
    first_token_seconds: float
    memory: Memory
    memory_gb_per_second: float | None  # memory bandwidth, from only reading the weights; None on a GPU
    speeds: Speeds
    replies: list[Row]
    over_plain: list[Speedup]
    against: Comparison | None
    depth: int | None  # of the ranking
    ranking: Ranking
    models_toml: str | None  # the lines that keep its winner; None if no drafter is loaded
