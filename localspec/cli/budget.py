"""The budget report as plain text."""

import textwrap

from localspec.bench.report import table
from localspec.cost_model import two_cards
from localspec.cost_model.budget import CONTEXTS, LARGE_BYTES, PREFILL_TOKENS, Budget, ModelBudget, Target
from localspec.cost_model.costs.model import BYTES_A_SECOND, CYCLES_A_SECOND, LAUNCH_SECONDS, SIMDS

_METHOD = (
    "These are projections for the 27B on one R9700, counted from the launch lists and the machine code. Nothing was "
    f"timed. A launch costs {LAUNCH_SECONDS * 1e6:g} us plus the larger of its bytes at {BYTES_A_SECOND / 1e9:g} GB/s "
    f"and its issue cycles at {CYCLES_A_SECOND / 1e9:g} GHz on the busiest of {SIMDS} SIMDs, with a GEMM's "
    "waits for its weights. A real card is slower than these bounds: localspec doctor and localspec bench "
    "MODEL measure yours."
)


def format_budget(budget: Budget, pair: two_cards.PairBudget) -> str:
    targets = [("Target", "", "Count", "Limit"), *map(_target, budget.targets + pair.targets)]
    sections = [textwrap.wrap(_METHOD, 100), table(targets, text_columns=2), _loops(budget)]
    sections += [section(model) for model in budget.models for section in (_rounds, _batches, _prefill, _waves)]
    sections.append(_pair_rounds(pair))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _target(target: Target) -> tuple[str, ...]:
    limit = f"at {'most' if target.at_most else 'least'} {target.limit:,g}"
    return target.name, "met" if target.met else "MISSED", f"{round(target.value, 3):,g}", limit


def _loops(budget: Budget) -> list[str]:
    rows = [["Types", "Bytes", "Their cycles", "Loop's cycles", "Share", "Rarely, more", "32 rows", "48", "64", "GEMM"]]
    for loop in budget.inner_loops:
        counts = (f"{count:,.0f}" for count in (loop.packed_bytes, loop.byte_cycles, loop.cycles))
        rest = f"{loop.share:.1%}", str(loop.rare_cycles)
        longer = (f"{cycles:,}" for cycles in (*loop.batch_cycles.values(), loop.prefill_cycles))
        rows.append([" ".join(loop.types), *counts, *rest, *longer])
    return [
        "The matmul's inner loop, for 64 by 64 weights: with up to 16 rows, in a batch, and in prefill",
        *table(rows),
    ]


def _rounds(model: ModelBudget) -> list[str]:
    rows = [["Cache", "Drafter", "Drafts", "Context", "Round", *model.rounds[0].parts_ms]]
    for each in model.rounds:
        times = (f"{ms:.2f}" for ms in (each.least_ms, *each.parts_ms.values()))
        rows.append([each.cache_type, each.drafter, str(each.drafts), f"{each.context:,}", *times])
    return [f"{model.name}: lower bounds on a round, in ms", *table(rows, text_columns=2)]


def _batches(model: ModelBudget) -> list[str]:
    rows = [["Drafter", "Drafts", "Requests", "Round", "Over one's", *model.batches[0].parts_ms]]
    for each in model.batches:
        amounts = (f"{amount:.2f}" for amount in (each.least_ms, each.slowdown, *each.parts_ms.values()))
        rows.append([each.drafter, str(each.drafts), str(each.requests), *amounts])
    return [f"{model.name}: the same for several requests, at {CONTEXTS[0]:,} with an f16 cache", *table(rows)]


def _pair_rounds(pair: two_cards.PairBudget) -> list[str]:
    heading = (
        f"{two_cards.MODEL} on two cards in a tensor split, with an f16 cache: lower bounds on a round, in ms. A fast "
        f"exchange is taken to cost a launch, {two_cards.BUS_SECONDS * 1e6:g} us, and its payload at "
        f"{two_cards.BUS_BYTES_A_SECOND / 1e9:g} GB/s; a safe one, twice that and {two_cards.EVENT_SECONDS * 1e6:g} us."
    )
    rows = [["Drafter", "Drafts", "Context", "Exchanges", "MB each way", "Computing", "Fast way", "Safe way"]]
    for each in pair.rounds:
        amounts = (each.payload_bytes / 1e6, each.computing_ms, each.least_ms_fast, each.least_ms_safe)
        counts = (each.drafts, each.context, each.exchanges)
        rows.append([each.drafter, *(f"{count:,}" for count in counts), *(f"{amount:.2f}" for amount in amounts)])
    return [*textwrap.wrap(heading, 100), *table(rows)]


def _prefill(model: ModelBudget) -> list[str]:
    parts = ", ".join(f"{name} {ms:.1f} ms" for name, ms in model.prefill_parts_ms.items() if ms)
    rate = f"at most {model.most_prefill_per_second:,.0f} tok/s"
    in_int8 = f"With LOCALSPEC_PREFILL=int8, at most {model.most_int8_prefill_per_second:,.0f} tok/s"
    return [f"{model.name}: prefill of {PREFILL_TOKENS:,} tokens is {rate}", parts, in_int8]


def _waves(model: ModelBudget) -> list[str]:
    rows = [("Kernel", "", "Most MB read", "Waves a SIMD")]
    for each in model.kernels:
        rows.append((each.kernel, "large" * each.large, f"{each.most_read_bytes / 1e6:,.1f}", f"{each.waves:.1f}"))
    heading = f"{model.name}: the fewest waves of a launch that reads {LARGE_BYTES / 1e6:g} MB, or else of the largest"
    return [heading, *table(rows, text_columns=2)]
