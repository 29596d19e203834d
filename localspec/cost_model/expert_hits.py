"""What `bench --experts` prints: a model's real routing, replayed through simulated caches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from localspec.backends.choice import thread_count
from localspec.cost_model.details import Row, Table
from localspec.cost_model.expert_cache import RoutedPass, SimulatedCache
from localspec.cost_model.expert_stalls import BUSES, GUESS_SECONDS, LayerBytes, experts_of
from localspec.cost_model.routing import RoutingRecorder
from localspec.engine.engine import Engine
from localspec.engine.events import Progress, Round
from localspec.engine.requests import Chat, EngineOptions, Request, Sampling
from localspec.program.recorder import Program

SHARES, DRAFTS, TEMPERATURE = (1 / 8, 1 / 4, 1 / 3, 1 / 2), 4, 0.7

Trace = list[RoutedPass]


def hit_tables(
    options: EngineOptions,
    chats: Sequence[Chat],
    tokens: int,
    seed: int,
    report: Callable[[Progress], None],
    step: Callable[[int, int], None],
) -> list[Table]:
    """The replies share one cache, which starts empty. `step` is given the prompts done, and their number."""
    device = RoutingRecorder.for_instruction_set(None, thread_count(options.threads))
    traces: list[Trace] = [[], [], []]
    with Engine(replace(options, parallel=1, cache_disk=0), report, device=device) as engine:
        for index, chat in enumerate(chats):
            step(index, len(chats))
            device.passes.clear()
            sampling, length = Sampling(TEMPERATURE, seed=seed), DRAFTS * bool(engine.info.drafters)
            events = engine.generate(Request(chat, sampling, tokens, cache_prompt=False, draft_len=length))
            kept = [len(event.ids) for event in events if isinstance(event, Round)]
            for trace, passes in zip(traces, _variants(device.passes, kept), strict=True):
                trace += passes
        drafters = ", ".join(engine.info.drafters) or "no drafter"
    titles = (
        "Without drafts",
        f"With up to {DRAFTS} drafts from {drafters}",
        f"With {DRAFTS} drafts that are all accepted",
    )
    return [_table(title, trace, device.verify) for title, trace in zip(titles, traces, strict=True)]


def _variants(passes: Trace, kept: Sequence[int]) -> Iterator[Trace]:
    """A reply in passes of one row, as it ran, and in full passes. `kept` are the real rows of each of its rounds."""
    prefill, rounds = [each for each in passes if not each.decoding], [each for each in passes if each.decoding]
    tokens = np.concatenate([each.tokens[:count] for each, count in zip(rounds, kept, strict=True)])
    chosen = np.concatenate([each.chosen[:, :count] for each, count in zip(rounds, kept, strict=True)], axis=1)

    def in_passes_of(rows: int) -> Trace:
        cuts = (slice(start, start + rows) for start in range(0, len(tokens), rows))
        return prefill + [RoutedPass(True, tokens[cut], chosen[:, cut]) for cut in cuts]

    yield from (in_passes_of(1), prefill + rounds, in_passes_of(1 + DRAFTS))


def _table(title: str, trace: Trace, verify: Program) -> Table:
    layers, sizes, rows = experts_of(verify), LayerBytes.of(verify), list[Row]()
    experts = layers[0].experts
    for slots in (round(share * experts) for share in SHARES):
        for prefetch in (False, True):
            cache = SimulatedCache(len(layers), experts, slots, prefetch=prefetch)
            traffic = [counts for each in trace for counts in [cache.run(each)] if each.decoding]
            hits, misses, prefetched = np.swapaxes(traffic, 0, 1)  # each [pass, layer]
            row: Row = {
                "cache": f"{slots} of {experts}, {slots / experts:.1%}",
                "prefetch": "yes" if prefetch else "no",
            }
            row["hits %"] = 100 * hits.sum() / (hits + misses).sum()
            row["fetched"] = (misses + prefetched).sum() / len(traffic)
            for name, bus in BUSES.items():
                seconds = sizes.stall_seconds(bus, hits + misses, misses, prefetched) / len(traffic)
                row[f"ms, {name}"] = 1000 * (seconds + prefetch * len(layers) * GUESS_SECONDS)
            rows.append(row)
    rows_a_pass = np.mean([len(each.tokens) for each in trace if each.decoding])
    shape = (
        f"{len(traffic):,} passes of {rows_a_pass:.1f} rows, which need {(hits + misses).mean():.1f} experts a layer"
    )
    return Table(f"{title}: {shape}", rows)
