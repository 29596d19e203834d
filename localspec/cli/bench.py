"""localspec bench"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from localspec.cli.options import (
    Json,
    Model,
    OptionsFor,
    Seed,
    engine_flags,
    engine_options,
    option_group,
    unless_minus_one,
)
from localspec.cli.output import note, write, write_json
from localspec.cli.progress import ProgressDisplay


@option_group("options_for", engine_options)
def bench(
    model: Model,
    *,
    against: Annotated[
        Path | None, Option("--against", metavar="DIR", help="Compare with the llama.cpp whose commands are in DIR.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer prompts, tokens and repetitions.")] = False,
    prompts: Annotated[
        Path | None, Option("--prompts", metavar="FILE", help='Your own prompts, as {"category": ["prompt", ...]}.')
    ] = None,
    reply_tokens: Annotated[
        int | None,
        Option("--n-predict", "-n", metavar="N", min=2, help="The most tokens in a reply: 128, or 48 with --quick."),
    ] = None,
    seed: Seed = None,
    json: Json = False,
    options_for: OptionsFor,
) -> None:
    """Measure speed, acceptance, memory and start-up time."""
    from localspec.bench.benchmark import run_benchmark
    from localspec.bench.plan import make_plan
    from localspec.bench.prompts import PACKAGED, read_prompts
    from localspec.bench.report import format_report

    options = options_for(model)
    plan = make_plan(read_prompts(prompts or PACKAGED), reply_tokens, unless_minus_one(seed), quick)
    with ProgressDisplay() as display:

        def announce(step: str) -> None:
            display.clear()
            note(step)

        results = run_benchmark(options, engine_flags(options), plan, against, display, announce)
    if json:
        write_json(asdict(results))
    else:
        write(format_report(results))
