"""Bounds on a round of the 27B on two R9700s in a tensor split, and what fits on one card and on two."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from localspec.backends.gpu.lowering.collectives import payload_bytes
from localspec.cost_model.budget import (
    CONTEXTS,
    VERIFIED_ROWS,
    Target,
    at_least,
    at_most,
    drafting,
    launches,
    price,
    verifying,
)
from localspec.cost_model.costs import Cost, cost_of
from localspec.cost_model.costs.model import LAUNCH_SECONDS
from localspec.cost_model.synthetic_models import record_programs, synthetic_model
from localspec.engine.loading.fitting import fit
from localspec.engine.requests import EngineOptions
from localspec.program import ops
from localspec.program.batch import Span
from localspec.program.parallel.shards import Shards
from localspec.program.parallel.tensor_parallel import split_tensors
from localspec.program.recorder import Program

MODEL, LAYERS = "UD-Q4_K_XL", 64
DRAFTINGS = (("none", 0), ("dflash2", 7), ("mtp", 3))
# Assumed, not measured: eight lanes of PCIe 5.0 to each card, and the time that one stream takes to wake another.
BUS_BYTES_A_SECOND, BUS_SECONDS, EVENT_SECONDS = 28e9, 1e-6, 10e-6
MOST_BYTES_SHARE, MOST_EXCHANGES_A_LAYER, MOST_ROUND_MS = 0.53, 2, 20
PAIR_CONTEXT, Q6_CONTEXT = 262_144, 200_000


@dataclass(frozen=True)
class PairRound:
    context: int
    drafter: str
    drafts: int
    exchanges: int
    payload_bytes: int  # each way
    computing_ms: float
    least_ms_fast: float
    least_ms_safe: float


@dataclass(frozen=True)
class PairBudget:
    targets: list[Target]
    rounds: list[PairRound]


def two_card_budget() -> PairBudget:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        programs = record_programs(folder, MODEL, "f16", max(CONTEXTS) + 256)
        shards = split_tensors([programs.verify, *programs.mtp, *programs.dflash], 2)
        rounds = []
        for context in CONTEXTS:
            for drafter, drafts in DRAFTINGS:
                passes = [
                    *drafting(programs, drafter, drafts, context),
                    (programs.verify, verifying(context, drafts + 1)),
                ]
                rounds.append(PairRound(context, drafter, drafts, *_bounds(shards, passes)))
        drafted = next(each.least_ms_fast for each in rounds if each.drafter == "dflash2")
        speed = at_most("Two cards, a round with DFlash2 at 1k: ms", drafted, MOST_ROUND_MS)
        return PairBudget([speed, *_split_targets(programs.verify, shards), *_memory_targets(folder)], rounds)


def _stretches(program: Program, span: Span) -> list[list[Cost]]:
    """A card's launches from one exchange to the next."""
    stretches: list[list[Cost]] = [[]]
    for call in launches(program, span):
        if call.kernel == "collective":
            stretches.append([])
        else:
            stretches[-1].append(cost_of(call, span))
    return stretches


def _bounds(shards: Shards, passes: Sequence[tuple[Program, Span]]) -> tuple[int, int, float, float, float]:
    """The cards meet at each exchange, so each stretch takes as long as the slower card's."""
    computing, payloads = 0.0, []
    for program, span in passes:
        stretches = zip(*(_stretches(own[program], span) for own in shards.programs), strict=True)
        computing += sum(max(sum(cost.seconds for cost in costs) for costs in both) for both in stretches)
        own = shards.programs[0][program]
        payloads += [payload_bytes(op, own.rows_of(op, span.rows)) for op in own.collectives]
    crossing = len(payloads) * (LAUNCH_SECONDS + BUS_SECONDS) + sum(payloads) / BUS_BYTES_A_SECOND
    fast, safe = computing + crossing, computing + 2 * crossing + len(payloads) * EVENT_SECONDS
    return len(payloads), sum(payloads), 1000 * computing, 1000 * fast, 1000 * safe


def _split_targets(verify: Program, shards: Shards) -> Iterator[Target]:
    span = verifying(CONTEXTS[0], VERIFIED_ROWS)
    alone = sum(cost.read_bytes for _, cost in price(verify, span))
    most = max(
        sum(cost.read_bytes for costs in _stretches(own[verify], span) for cost in costs) for own in shards.programs
    )
    yield at_most("Two cards: the bytes that either reads in a pass, over one card's", most / alone, MOST_BYTES_SHARE)
    sums = sum(isinstance(op, ops.AllReduce) for op in shards.programs[0][verify].collectives)
    yield at_most("Two cards: exchanges a layer, beside one of logits a pass", sums / LAYERS, MOST_EXCHANGES_A_LAYER)


def _memory_targets(folder: Path) -> Iterator[Target]:
    options = EngineOptions(str(synthetic_model(folder, MODEL)), draft=str(synthetic_model(folder, "DFlash2")))
    yield at_least(f"{MODEL} with DFlash2 on two cards, f16: context", fit(options, 2).context, PAIR_CONTEXT)
    options = replace(
        options, model=str(synthetic_model(folder, "UD-Q6_K_XL")), draft="mtp", cache_type_k="q8_0", cache_type_v="q5_1"
    )
    yield at_least("UD-Q6_K_XL with MTP on one card, q8_0 and q5_1: context", fit(options, 1).context, Q6_CONTEXT)
