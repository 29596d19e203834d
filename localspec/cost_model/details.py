"""The tables of `bench --project --details`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.backends.capacity import MAX_CARDS
from localspec.cost_model import offloaded, vision
from localspec.cost_model.anchors import anchors
from localspec.cost_model.pricing import Cost, Range
from localspec.cost_model.synthetic_models import synthetic_model
from localspec.cost_model.workloads import AGENT, DRAFTS, LONG, MODEL, NEW_TOKENS, SHORT, Deployment, Projection, Setup
from localspec.engine.loading.fitting import fit
from localspec.engine.requests import EngineOptions

Row = dict[str, str | int | float | Range]

_DRAFTINGS = ((Setup(drafter="none"), 0), (Setup(), DRAFTS), (Setup(drafter="mtp"), 3))


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]


def profile(title: str, projection: Projection) -> Table:
    """The bounds are the two resources that would take longest alone, with those times in ms."""
    costs_of: dict[str, list[Cost]] = defaultdict(list)
    for owner, priced in (("", projection.target), ("drafter's ", projection.drafter)):
        for call, cost in priced:
            costs_of[owner + call.kernel].append(cost)
    rows: list[Row] = []
    for name, costs in sorted(costs_of.items(), key=lambda item: -sum(cost.seconds.middle for cost in item[1])):
        bounds = Counter[str]()
        for cost in costs:
            bounds.update(cost.favourable.bounds)
            bounds.update(cost.unfavourable.bounds)
        longest = max(costs, key=lambda cost: cost.seconds.middle).favourable
        rows.append(
            {
                "kernel": name,
                "bounds": ", ".join(f"{each} {500 * both:.2f}" for each, both in bounds.most_common(2)),
                "ms": Range.total(cost.seconds for cost in costs) * 1000,
                "launches": len(costs),
                "memory MB": round(sum(cost.bytes.read + cost.bytes.written for cost in costs) / 1e6),
                "L2 MB": round(sum(cost.bytes.l2 for cost in costs) / 1e6),
                "bus MB": round(sum(cost.bytes.bus for cost in costs) / 1e6),
                "waves": longest.waves,
                "waits": round(longest.exposed_waits),
            }
        )
    rows += [{"kernel": "the host", "ms": projection.host * 1000}, {"kernel": "all", "ms": projection.seconds * 1000}]
    return Table(title, rows)


def _round(folder: Path) -> Iterator[Table]:
    yield profile("A round at 1k of context", Deployment(folder, Setup()).round(SHORT))
    yield profile("At 128k, with a q8_0 cache", Deployment(folder, Setup(cache_type="q8_0")).round(LONG))


def _prefill(folder: Path, setup: Setup) -> Iterator[Table]:
    deployment = Deployment(folder, setup)
    for context in (0, AGENT):
        yield profile(f"Prefill of {NEW_TOKENS:,} tokens after {context:,}", deployment.prefill(context))


def _two_cards(folder: Path) -> Iterator[Table]:
    deployment = Deployment(folder, Setup(cards=2))
    yield profile("A round at 1k of context, on the slower card", deployment.round(SHORT))
    yield profile(f"Prefill of {NEW_TOKENS:,} tokens in f16, on the slower card", deployment.prefill(0))


def _cards(folder: Path) -> Iterator[Table]:
    rows: list[Row] = []
    for cards in range(1, MAX_CARDS + 1):
        f16, int8 = (Deployment(folder, Setup(cards=cards, int8=each)) for each in (False, True))
        rounds = {f"ms at {each >> 10}k": f16.round(each).seconds * 1000 for each in (SHORT, AGENT)}
        prefills = {
            "f16 tok/s": NEW_TOKENS / f16.prefill(0).seconds,
            "int8 tok/s": NEW_TOKENS / int8.prefill(0).seconds,
        }
        rows.append({"cards": cards, **rounds, **prefills})
    yield Table(f"A tensor split: a round at each context, and a prefill of {NEW_TOKENS:,} tokens", rows)
    yield profile(f"A round at 1k of context, on the slowest of {MAX_CARDS} cards", f16.round(SHORT))


def _paroquant(folder: Path) -> Iterator[Table]:
    rotated, plain = (Deployment(folder, Setup(model)) for model in ("PARO", "PARO-unrotated"))
    works: dict[str, Callable[[Deployment], Projection]] = {
        f"A round at 1k, {DRAFTS} DFlash2 drafts": lambda each: each.round(SHORT),
        "With no drafts": lambda each: each.round(SHORT, 0),
        f"Prefill of {NEW_TOKENS:,} tokens in f16": lambda each: each.prefill(0),
    }
    rows: list[Row] = []
    for name, work in works.items():
        own, base = work(rotated).seconds, work(plain).seconds
        rows.append({"work": name, "ms": own * 1000, "unrotated": base * 1000, "more %": (own - base) / base * 100})
    yield Table("ParoQuant, beside the same weights without their rotations", rows)
    yield profile("Its round", rotated.round(SHORT))


def _files(folder: Path) -> Iterator[Table]:
    rows: list[Row] = []
    for model in (MODEL, "UD-Q4_K_M", "MXFP4"):
        for setup, drafts in _DRAFTINGS:
            deployment = Deployment(folder, replace(setup, model=model))
            times = {f"{each >> 10}k": deployment.round(each, drafts).seconds * 1000 for each in (SHORT, AGENT, LONG)}
            rows.append({"weights": model, "drafter": setup.drafter, "drafts": drafts, **times})
    yield Table("ms a round at each context, with an f16 cache", rows)


def _batches(folder: Path) -> Iterator[Table]:
    rows: list[Row] = []
    for setup, drafts in _DRAFTINGS:
        deployment = Deployment(folder, replace(setup, slots=8))
        times = {str(count): deployment.round(SHORT, drafts, count).seconds * 1000 for count in (1, 2, 4, 8)}
        rows.append({"drafter": setup.drafter, "drafts": drafts, **times})
    yield Table("ms a round of that many requests, at 1k of context each", rows)


def _follow_ups(folder: Path) -> Iterator[Table]:
    deployment, rows = Deployment(folder, Setup()), list[Row]()
    for tokens in (8, 64, 256, 1024):
        times = {f"{each >> 10}k": deployment.prefill(each, tokens).seconds * 1000 for each in (SHORT, AGENT, LONG)}
        rows.append({"tokens": tokens, **times})
    yield Table("ms of a short prefill in f16, after each context", rows)


def _memory(folder: Path) -> Iterator[Table]:
    rows: list[Row] = []
    for model, drafter, cards, keys, values in (
        (MODEL, "DFlash2", 1, "f16", "f16"),
        (MODEL, "DFlash2", 2, "f16", "f16"),
        ("UD-Q6_K_XL", "mtp", 1, "q8_0", "q5_1"),
    ):
        draft = drafter if drafter == "mtp" else str(synthetic_model(folder, drafter))
        options = EngineOptions(
            str(synthetic_model(folder, model)), draft=draft, cache_type_k=keys, cache_type_v=values
        )
        setup: Row = {"weights": model, "drafter": drafter, "keys": keys, "values": values, "cards": cards}
        rows.append(setup | {"context": fit(options, cards).context})
    yield Table("The longest context of one slot", rows)


def _experts(folder: Path) -> Iterator[Table]:
    rows: list[Row] = [
        {
            "bus": each.bus,
            "cache %": 100 * each.share,
            "misses %": 100 * each.miss_rate,
            "stall ms": 1000 * each.stall_seconds,
            "if guessed": 1000 * each.least_stall_seconds,
            "round ms": each.round_seconds * 1000,
            "tok/s": offloaded.TOKENS_A_ROUND / each.round_seconds,
            "prefill tok/s": each.prefill_tokens_a_second,
        }
        for each in offloaded.project_offloaded(folder)
    ]
    drafting = f"{offloaded.DRAFTS} MTP drafts and {offloaded.TOKENS_A_ROUND:g} tokens a round"
    yield Table(f"Projected: {offloaded.MODEL} on one card at 1k of context, with {drafting}", rows)


def _images(folder: Path) -> Iterator[Table]:
    tower, rows = vision.Tower(folder), list[Row]()
    yield profile(f"{vision.TOWER} on {vision.SIDE**2:,} tokens", tower.encode(vision.SIDE, vision.SIDE).resident)
    for height, width in ((16, 16), (32, 32), (34, 60), (64, 64)):
        encoding = tower.encode(height, width)
        resident, name = encoding.resident.seconds, f"{32 * width} x {32 * height}"
        times = {"in VRAM ms": resident * 1000, "streamed ms": (resident + encoding.streaming) * 1000}
        rows.append({"pixels": name, "tokens": height * width, **times})
    memory = f"{tower.resident_bytes / 1e9:.2f} GB of VRAM, or {tower.streamed_bytes / 1e9:.2f} GB if it is streamed"
    yield Table(f"The tower takes {memory}", rows)


def _anchors(folder: Path) -> Iterator[Table]:
    rows: list[Row] = []
    for each in anchors(folder):
        rows.append({"anchor": each.name, "role": each.role, "published": each.published, "projected": each.projected})
        rows[-1]["miss %"] = 100 * each.miss
    yield Table("Others' measurements on the R9700, beside the projection for the same work in our kernels", rows)


TOPICS: dict[str, Callable[[Path], Iterator[Table]]] = {
    "round": _round,
    "prefill": lambda folder: _prefill(folder, Setup()),
    "int8": lambda folder: _prefill(folder, Setup(int8=True)),
    "two-cards": _two_cards,
    "cards": _cards,
    "paroquant": _paroquant,
    "files": _files,
    "batches": _batches,
    "follow-ups": _follow_ups,
    "memory": _memory,
    "experts": _experts,
    "images": _images,
    "anchors": _anchors,
}
