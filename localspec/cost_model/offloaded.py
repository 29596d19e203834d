"""Rounds and prefills of Flash-Next on one card, whose experts live in the host's memory."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from localspec.backends.gpu.calls import Call
from localspec.backends.gpu.lowering.expert_cache import MOST_PREFETCHED
from localspec.backends.gpu.variants import OFFLOADED_PREFILL_ROWS
from localspec.cost_model.expert_stalls import BUSES, GUESS_SECONDS, LayerBytes, experts_of
from localspec.cost_model.pricing import Range
from localspec.cost_model.synthetic_models import synthetic_model
from localspec.cost_model.workloads import SHORT, Deployment, Setup
from localspec.engine.loading.fitting import fit
from localspec.engine.requests import EngineOptions
from localspec.program.operands import TILE_ROWS
from localspec.program.recorder import Program

MODEL, DRAFTS, TOKENS_A_ROUND = "Flash-Next", 4, 3.0  # the last is assumed
# davetha/r9700-lru-expert-cache, docs/LOCALITY.md: its real routing with four MTP drafts, replayed through LRU.
_NEEDED = 31.4  # distinct experts of a layer, in a pass
_MISS_RATES = {0.066: 0.723, 0.132: 0.422, 0.199: 0.283, 0.265: 0.181, 0.331: 0.113, 0.397: 0.077, 0.497: 0.047}


class Offloaded(NamedTuple):
    bus: str
    share: float  # of the experts, that the cache holds
    miss_rate: float
    stall_seconds: float  # of a round
    least_stall_seconds: float  # with prefetching, if it never guessed wrong
    round_seconds: Range
    prefill_tokens_a_second: Range


class _RoutedDeployment(Deployment):
    """A trace cannot know the routing, and takes every tile to have rows. So a round's grids keep those that do."""

    def launches(self, program: Program, rows: int) -> list[Call]:
        calls = super().launches(program, rows)
        if not program.verifies:
            return calls
        return [
            replace(call, grid=(call.grid[0], call.arguments.get("fetching_rows", 0) + round(_NEEDED)))
            if call.reaches and call.kernel.startswith("gemv")
            else call
            for call in calls
        ]


def project_offloaded(folder: Path) -> Iterator[Offloaded]:
    """With the cache that loading gives it by default. The MTP head is taken to miss as often as the target."""
    share = fit(EngineOptions(str(synthetic_model(folder, MODEL)), draft="mtp"), cards=1).resident_experts
    assert share
    deployment = _RoutedDeployment(folder, Setup(MODEL, "mtp", resident_experts=share))
    verify, miss_rate = deployment.programs.verify, float(np.interp(share, [*_MISS_RATES], [*_MISS_RATES.values()]))
    layers, sizes = experts_of(verify), LayerBytes.of(verify)
    needed = np.array([*[_NEEDED] * len(layers), *[layers[0].used] * DRAFTS])
    # A chunk needs every expert, and its GEMVs read the weights again for each tile of rows.
    absent = np.full(len(experts_of(deployment.programs.prefill)), (1 - share) * layers[0].experts)
    tiles = OFFLOADED_PREFILL_ROWS * layers[0].used / TILE_ROWS
    on_card, chunk = deployment.round(SHORT, DRAFTS).seconds, deployment.prefill(0, OFFLOADED_PREFILL_ROWS).seconds
    for name, bus in BUSES.items():
        stall, filling = sizes.stall_seconds(bus, needed, miss_rate * needed), sizes.stall_seconds(bus, tiles, absent)
        guessed = np.minimum(miss_rate * needed, MOST_PREFETCHED)
        least = sizes.stall_seconds(bus, needed, miss_rate * needed - guessed, guessed) + len(needed) * GUESS_SECONDS
        prefill = OFFLOADED_PREFILL_ROWS / (chunk + Range(filling, filling))
        yield Offloaded(name, share, miss_rate, stall, least, on_card + Range(stall, stall), prefill)
