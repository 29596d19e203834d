"""localspec bench"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from localspec.cli.completion import model_argument
from localspec.cli.options import (
    FOR_IMAGES,
    Json,
    OptionsFor,
    Seed,
    engine_flags,
    engine_options,
    option_group,
    unless_minus_one,
)
from localspec.cli.output import note, version_text, write_result
from localspec.cli.progress import ProgressDisplay
from localspec.engine.events import LONGEST_DRAFT
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError

_FOR_EXPERTS = {"model", "draft", "context", "threads", "shrink_parallel", "given"}


@option_group("options_for", engine_options, without=["draft_len", "cache_disk"])
def bench(
    model: Annotated[str | None, model_argument()] = None,
    *,
    project: Annotated[
        bool, Option("--project", help="In place of measuring, project the 27B's speed on an R9700. Needs no card.")
    ] = False,
    details: Annotated[
        str | None,
        Option(
            "--details",
            metavar="TOPIC",
            help="With --project: round, prefill, int8, two-cards, cards, paroquant, "
            "files, batches, follow-ups, memory, experts, "
            "images or anchors.",
        ),
    ] = None,
    experts: Annotated[
        bool,
        Option(
            "--experts", help="In place of timing, simulate caches of experts on the model's routing. Needs no card."
        ),
    ] = False,
    images: Annotated[
        bool, Option("--images", help="In place of text, time the model's vision tower, and measure its memory.")
    ] = False,
    against: Annotated[
        Path | None, Option("--against", metavar="DIR", help="Compare with the llama.cpp whose commands are in DIR.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Shorter replies, and fewer of the built-in prompts.")] = False,
    prompts: Annotated[
        list[Path] | None,
        Option(
            "--prompts",
            metavar="FILE",
            help="Your own prompts: one a line, or as JSON or JSON lines of texts and message arrays. May be repeated.",
        ),
    ] = None,
    files: Annotated[
        list[Path] | None, Option("--file", "-f", metavar="FILE", help="A text that is one prompt. May be repeated.")
    ] = None,
    texts: Annotated[
        list[str] | None, Option("--prompt", "-p", metavar="TEXT", help="A prompt. May be repeated.")
    ] = None,
    chats: Annotated[bool, Option("--chats", help="Use your saved conversations as the prompts.")] = False,
    draft_lengths: Annotated[
        str | None, Option("--draft-len", metavar="LIST", help="Fixed draft lengths to rank: 2,4,8. 0 is none.")
    ] = None,
    repetitions: Annotated[
        int | None,
        Option("--repetitions", "-r", metavar="N", min=2, help="Of each ranked reply. More narrow the intervals."),
    ] = None,
    report: Annotated[
        Path | None, Option("--report", metavar="FILE", help="Where to write the HTML report, if not with your data.")
    ] = None,
    report_prompts: Annotated[bool, Option("--report-prompts", help="Put the prompts in the report.")] = False,
    reply_tokens: Annotated[
        int | None,
        Option("--n-predict", "-n", metavar="N", min=2, help="The most tokens in a reply: 128, or 48 with --quick."),
    ] = None,
    depth: Annotated[
        int | None,
        Option(
            "--depth", metavar="N", min=1, help="Rank after N tokens of context, and time prefill and decode there."
        ),
    ] = None,
    seed: Seed = None,
    json: Json = False,
    options_for: OptionsFor,
) -> None:
    """Find out whether speculation pays, and with which drafter. Measure speed and memory too."""
    if project:
        given = {model, against, reply_tokens, depth, seed, draft_lengths, repetitions, report} - {None}
        others = quick, given, prompts, files, texts, chats, report_prompts, experts, images
        if any(others) or options_for("") != engine_options()(""):
            raise LocalspecError(
                "--project has its own models and settings. Give it no MODEL, and no option but --details and --json."
            )
        from localspec.cli import projection

        return projection.project(details, json)
    if details is not None:
        raise LocalspecError("--details goes with --project.")
    if model is None:
        raise LocalspecError("bench needs a MODEL to measure, or --project.")

    if images:
        for_text = reply_tokens, depth, draft_lengths, report, prompts, files, texts, chats, report_prompts, experts
        if any(for_text) or seed is not None or options_for(model).chosen & {"draft", "draft_max", "device_draft"}:
            raise LocalspecError("--images has its own images, and writes no text. Give it no prompt and no drafter.")
        return _bench_images(options_for(model), against, repetitions or (1 if quick else 3), quick, json)
    if options_for(model).chosen.intersection(FOR_IMAGES) and options_for(model).mmproj != "none":
        raise LocalspecError("The vision tower's options go with --images.")

    from localspec.bench.benchmark import run_benchmark
    from localspec.bench.html_report import default_path, write_report
    from localspec.bench.plan import DRAFT_LENGTHS, make_plan
    from localspec.bench.prompts import gather, read_prompts
    from localspec.bench.report import format_report
    from localspec.conversations.store import saved_paths
    from localspec.engine.defaults import with_entry

    for_timing = against, draft_lengths, repetitions, report, report_prompts, depth
    if experts and (any(for_timing) or options_for(model).chosen - _FOR_EXPERTS):
        raise LocalspecError(
            "--experts runs on the CPU. It takes prompts, --quick, -n, --seed, --draft, -c, -t and --json."
        )
    options = with_entry(options_for(model))  # llama.cpp gets the same threads and cache types
    lengths = DRAFT_LENGTHS if draft_lengths is None else _lengths(draft_lengths)
    if draft_lengths and lengths and options.draft == "none":
        raise LocalspecError("A draft length needs a drafter, but --draft is none. Leave out one of them.")
    if options.draft != options_for(model).draft:
        note(f"The model's entry sets --draft {options.draft}. To rank all its drafters, give --draft auto.")
    if chats and not saved_paths():
        raise LocalspecError("There is no saved conversation. Leave out --chats.")
    if report:
        _require_writable(report)
    chosen = gather(prompts or [], files or [], texts or [], saved_paths() * chats)
    chosen = chosen or {category: group[: 1 if quick else None] for category, group in read_prompts().items()}
    if experts:
        from localspec.cli import projection

        asked = [prompt.chat for group in chosen.values() for prompt in group]
        return projection.simulate_experts(
            options, asked, reply_tokens or (48 if quick else 256), unless_minus_one(seed) or 0, json
        )
    plan = make_plan(chosen, reply_tokens, unless_minus_one(seed), quick, depth, lengths, repetitions)
    with ProgressDisplay() as display:
        results = run_benchmark(options, engine_flags(options), plan, against, display)
    report = report or default_path(results.model)
    try:
        write_report(report, results, chosen if report_prompts else {}, version_text())
    finally:
        write_result(asdict(results), format_report(results), json)
    note(f"\nThe report, with plots: {report}")


def _bench_images(options: EngineOptions, against: Path | None, turns: int, quick: bool, json: bool) -> None:
    from localspec.bench.images import format_images, measure_images
    from localspec.bench.peer_runner import find_commands

    with ProgressDisplay() as display:
        results = measure_images(options, against and find_commands(against), turns, quick, display, display.step)
    write_result(asdict(results), format_images(results), json)


def _lengths(listed: str) -> list[int]:
    words = {word.strip() for word in listed.split(",")}
    if not words <= set(map(str, range(LONGEST_DRAFT + 1))):
        raise BadParameter(f"It takes lengths from 0 to {LONGEST_DRAFT}, such as 2,4,8.", param_hint="--draft-len")
    return sorted(set(map(int, words)) - {0})


def _require_writable(report: Path) -> None:
    """Now, and not after minutes of measuring. A report replaces only another page, never a file of prompts."""
    if report.suffix.lower() not in (".html", ".htm") or report.is_dir():
        raise BadParameter("It names a file that ends in .html.", param_hint="--report")
    if not os.access(report.parent, os.W_OK):
        raise LocalspecError(f"Cannot write in {report.parent}. Choose another folder for --report.")
