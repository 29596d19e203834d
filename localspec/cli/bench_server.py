"""localspec bench-server"""

from dataclasses import asdict
from typing import Annotated, Literal

import typer
from typer import Option

from localspec.cli.completion import Model
from localspec.cli.options import Json, OptionsFor, engine_flags, engine_options, option_group
from localspec.cli.output import write, write_json


@option_group("options_for", engine_options)
def bench_server(
    model: Model,
    *,
    only: Annotated[
        Literal["overhead", "follow-up", "soak"] | None, Option("--only", help="One of the three measurements.")
    ] = None,
    pairs: Annotated[int, Option("--pairs", metavar="N", min=1, help="Turns of run and of the server.")] = 9,
    history: Annotated[int, Option("--history", metavar="N", min=1, help="Tokens before a follow-up.")] = 100_000,
    requests: Annotated[int, Option("--requests", metavar="N", min=20, help="Requests in the soak.")] = 1000,
    json: Json = False,
    options_for: OptionsFor,
) -> None:
    """Measure what the server costs, and whether it lasts."""
    from localspec.bench.server.follow_up import FollowUp, measure_follow_up
    from localspec.bench.server.overhead import Overhead, measure_overhead
    from localspec.bench.server.soak import Soak, measure_soak

    arguments = [*engine_flags(options_for(model)), "--", model]
    results: dict[str, Overhead | FollowUp | Soak] = {}
    for name, measure, size in (
        ("follow-up", measure_follow_up, history),  # first, as it may refuse the context
        ("overhead", measure_overhead, pairs),
        ("soak", measure_soak, requests),
    ):
        if only in (None, name):
            results[name] = measure(arguments, size)
            if not json:
                write(results[name].describe() + "\n")
    if json:
        write_json({name: asdict(result) for name, result in results.items()})
    if isinstance(soak := results.get("soak"), Soak) and soak.faults:
        raise typer.Exit(1)
