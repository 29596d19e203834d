"""What `bench --project` and `bench --experts` print."""

import gc
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from localspec.bench.tables import table
from localspec.cli.output import write_result
from localspec.cli.progress import ProgressDisplay
from localspec.cost_model.details import TOPICS, Table
from localspec.cost_model.expert_hits import hit_tables
from localspec.cost_model.pricing import Range
from localspec.cost_model.summary import Figure, summarize
from localspec.cost_model.workloads import DRAFTS, MODEL, NEW_TOKENS, TURN_ROUNDS
from localspec.engine.requests import Chat, EngineOptions
from localspec.errors import LocalspecError

VERSION = 2

_OBJECTS_A_COLLECTION = 200_000  # traces make millions of small objects, with no cycles among them
_DECIMALS = {"ms": 1, "s": 1, "tok/s": 0, "times": 3}
_HEADING = f"Projected, not measured: Qwen3.8-27B, {MODEL}, {DRAFTS} DFlash2 drafts, on an R9700"
_NOTES = (
    f"A turn is {NEW_TOKENS:,} new tokens after 64k, then {TURN_ROUNDS} rounds. Prefill is in f16 unless",
    "LOCALSPEC_PREFILL=int8. A range runs between two sets of published rates.",
    "--details TOPIC gives profiles and more; localspec doctor measures your card.",
)
_EXPERT_NOTES = (
    "The routing is measured, the cache is simulated, and the times are projected.",
    "Hits are of the distinct experts that a pass needs. Fetched is the experts a",
    "pass, prefetched ones included, and ms is how long it waits for them.",
)


def simulate_experts(options: EngineOptions, chats: Sequence[Chat], tokens: int, seed: int, as_json: bool) -> None:
    with ProgressDisplay() as display:
        tables = hit_tables(options, chats, tokens, seed, display, partial(display.step, "Recording the routing"))
    text = "\n\n".join([*map(format_table, tables), "\n".join(_EXPERT_NOTES)])
    write_result({"version": VERSION, "tables": list(map(asdict, tables))}, text, as_json)


def project(topic: str | None, as_json: bool) -> None:
    if topic is not None and topic not in TOPICS:
        raise LocalspecError(f"--details takes one of {', '.join(TOPICS)}; not {topic!r}.")
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    try:
        result, text = _compute(topic)
    finally:
        gc.set_threshold(*thresholds)
    write_result({"version": VERSION, **result}, text, as_json)


def _compute(topic: str | None) -> tuple[dict[str, object], str]:
    with tempfile.TemporaryDirectory() as folder:
        if topic is None:
            figures = summarize(Path(folder))
            return {"figures": list(map(asdict, figures))}, format_summary(figures)
        tables = list(TOPICS[topic](Path(folder)))
        return {"tables": list(map(asdict, tables))}, "\n\n".join(map(format_table, tables))


def format_summary(figures: list[Figure]) -> str:
    rows = [["", "", "Range", "Middle", "Target", ""]]
    for each in figures:
        low, high, middle = (f"{value:,.{_DECIMALS[each.unit]}f}" for value in (each.low, each.high, each.middle))
        verdict = ["", ""] if each.target is None else [f"{each.target:,g}", "met" if each.met else "MISSED"]
        rows.append([each.name, each.unit, f"{low}-{high}", middle, *verdict])
    return "\n".join([_HEADING, "", *table(rows, text_columns=2), "", *_NOTES])


def format_table(found: Table) -> str:
    names = list(found.rows[0])
    rows = [[_cell(row.get(name, "")) for name in names] for row in found.rows]
    texts = sum(isinstance(value, str) for value in found.rows[0].values())
    return "\n".join([found.title, *table([names, *rows], text_columns=texts)])


def _cell(value: str | float | Range) -> str:
    if isinstance(value, Range):
        ends = sorted({value.favourable, value.unfavourable})
        return "-".join(f"{end:,.{2 if ends[-1] < 10 else 1}f}" for end in ends)
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
