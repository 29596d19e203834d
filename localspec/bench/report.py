"""A benchmark's results as plain text."""

from collections.abc import Sequence

from localspec.bench.figures import Figures, Row, fastest
from localspec.bench.plan import TEMPERATURES
from localspec.bench.ranking_text import ranking_sections, verdict_section
from localspec.bench.results import Comparison, Results, Speeds, Speedup
from localspec.bench.tables import method_section, table


def format_report(results: Results) -> str:
    """It ends with the verdict, which is what stays on the screen."""
    sections = [*measurements(results), method_section(results.method)]
    sections += ranking_sections(results.ranking) if results.drafters else []
    return "\n\n".join(map("\n".join, [*sections, verdict_section(results.ranking, results.models_toml)]))


def measurements(results: Results) -> list[list[str]]:
    sections = [_heading(results), _speeds(results), _footprint(results)]
    sections += [_replies(results, temperature) for temperature in TEMPERATURES]
    if results.over_plain:
        sections.append(_speedups("Speed over plain decoding", results.over_plain, name_rivals=False))
    if peer := results.against:
        sections += [_screening(peer), _speedups("Speed over llama.cpp's best setting", peer.ratios.speculative)]
    return sections


def _heading(results: Results) -> list[str]:
    lines = [f"{results.model} on {results.device}; drafters: {', '.join(results.drafters) or 'none'}"]
    if results.against:
        peer = results.against.peer
        lines.append(f"Against llama.cpp {peer.build}: {' '.join(peer.features)}")
        lines += [f"Warning: {warning}" for warning in peer.warnings]
    return lines


def _speeds(results: Results) -> list[str]:
    def column(title: str, speeds: Speeds) -> list[str]:
        rates = (speeds.prefill_per_second, speeds.decode_per_second, speeds.decode_gb_per_second)
        deep = (speeds.deep.prefill_per_second, speeds.deep.decode_per_second) if speeds.deep else ()
        return [title, *(f"{value:.1f}" for value in (*rates, *speeds.pass_ms.values(), *deep))]

    labels = ["Without speculation", "Prefill, tok/s", "Plain decode, tok/s", "Plain decode, GB/s"]
    labels += [f"Pass of {rows} row{'s' * (rows > 1)}, ms" for rows in results.speeds.pass_ms]
    if results.speeds.deep:
        labels += [f"{name} after {results.speeds.deep.depth:,} tokens, tok/s" for name in ("Prefill", "Decode")]
    columns = [labels, column("localspec", results.speeds)]
    if results.against:
        ratios = results.against.ratios
        values = [ratios.prefill, ratios.decode, ratios.decode, *ratios.passes.values()]
        values += filter(None, (ratios.deep_prefill, ratios.deep_decode))
        columns += [column("llama.cpp", results.against.speeds), ["speed ratio", *(f"{x:.2f}x" for x in values)]]
    lines = table(list(zip(*columns, strict=True)))
    if results.against and (caveat := results.against.ratios.prefill_caveat):
        lines[1] += " *"
        lines.append(f"* {caveat}")
    passes = results.speeds.pass_ms
    lines.append(f"A pass of 8 rows takes localspec {passes[8] / passes[1]:.2f}x as long as a pass of one")
    if ceiling := results.memory_gb_per_second:
        share = results.speeds.decode_gb_per_second / ceiling
        lines.append(f"Only reading the weights: {ceiling:.1f} GB/s, of which plain decode reaches {share:.0%}")
    return lines


def _footprint(results: Results) -> list[str]:
    memory = results.memory
    peak, files, cache = memory.peak_resident_bytes / 1e6, memory.file_bytes / 1e6, memory.cache_bytes / 1e6
    return [
        f"First token: {results.first_token_seconds:.2f} s from the start of a fresh process, on cached files",
        f"Peak memory: {peak:,.0f} MB, beside {files:,.0f} MB of files and {cache:,.0f} MB of cache used "
        f"({peak - files - cache:+,.0f} MB)",
    ]


def _replies(results: Results, temperature: float) -> list[str]:
    cells = [[f"Temperature {temperature:g}", "", "tok/s", "ms/round", "tok/round", "accept"]]
    for row in results.replies:
        if row.temperature == temperature:
            cells.append([f"{row.runner}, {row.setting}", "mean", *_figures(row.mean)])
            if len(row.categories) > 1:
                cells += [["", category, *_figures(figures)] for category, figures in row.categories.items()]
    return table(cells, text_columns=2)


def _figures(figures: Figures) -> list[str]:
    acceptance = "" if figures.acceptance is None else f"{figures.acceptance:.0%}"
    per_round = [f"{figures.ms_per_round:.1f}", f"{figures.tokens_per_round:.2f}"]
    return [f"{figures.tokens_per_second:.1f}", *per_round, acceptance]


def _screening(comparison: Comparison) -> list[str]:
    settings: dict[str, dict[float, Row]] = {}
    for row in fastest(comparison.screening):
        settings.setdefault(row.setting, {})[row.temperature] = row
    cells = [["Screening of llama.cpp, tok/s", *(f"temp {value:g}" for value in TEMPERATURES)]]
    for name, rows in settings.items():
        cells.append([name, *(f"{rows[t].mean.tokens_per_second:.1f}" if t in rows else "" for t in TEMPERATURES)])
    return table(cells) + [f"Skipped {name}: {reason}" for name, reason in comparison.skipped.items()]


def _speedups(title: str, speedups: Sequence[Speedup], *, name_rivals: bool = True) -> list[str]:
    cells = [[title, "mean", *speedups[0].categories]]
    for speedup in speedups:
        rival = f" over {speedup.rival_setting}" * name_rivals
        label = f"T={speedup.temperature:g}: {speedup.setting}{rival}"
        cells.append([label, *(f"{ratio:.2f}x" for ratio in (speedup.mean, *speedup.categories.values()))])
    return table(cells if len(speedups[0].categories) > 1 else [row[:2] for row in cells])
