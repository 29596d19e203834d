"""localspec bench-server"""

import re
import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import BadParameter, Option

from localspec.cli.completion import Model
from localspec.cli.options import FOR_IMAGES, Json, OptionsFor, engine_flags, engine_options, for_serving, option_group
from localspec.cli.output import note, write, write_json
from localspec.cli.progress import ProgressDisplay
from localspec.errors import LocalspecError

Measurement = Literal["follow-up", "overhead", "clients", "restart", "soak"]
_SEED = 1  # so that a reply can be compared with the one that it gets alone


@option_group("options_for", engine_options, without=FOR_IMAGES)
def bench_server(
    model: Model,
    *,
    only: Annotated[Measurement | None, Option("--only", help="One of the five measurements.")] = None,
    clients: Annotated[
        str | None, Option("--clients", metavar="LIST", help="Numbers of clients at once, besides 1: 2,4,8.")
    ] = None,
    against: Annotated[
        Path | None, Option("--against", metavar="DIR", help="Compare those with the llama-server that is in DIR.")
    ] = None,
    against_args: Annotated[
        str | None, Option("--against-args", metavar="TEXT", help="More options for llama-server.")
    ] = None,
    prompts: Annotated[Path | None, Option("--prompts", metavar="FILE", help="Your own prompts, as for bench.")] = None,
    reply_tokens: Annotated[
        int | None, Option("--n-predict", "-n", metavar="N", min=1, help="The most tokens in a client's reply: 128.")
    ] = None,
    temperature: Annotated[
        float | None, Option("--temp", metavar="X", min=0, help="The clients' temperature, with a seed: 0.")
    ] = None,
    repeats: Annotated[
        int | None, Option("--repeats", metavar="N", min=1, help="Times that the clients send every prompt: 1.")
    ] = None,
    prefill: Annotated[
        int | None,
        Option(
            "--prefill", metavar="N", min=0, help="Tokens of the prompt that short ones interrupt: 4000. 0 is none."
        ),
    ] = None,
    pairs: Annotated[
        int | None, Option("--pairs", metavar="N", min=1, help="Turns of run and the server, or of writing and not: 9.")
    ] = None,
    cached: Annotated[
        int | None, Option("--cached", metavar="N", min=1024, help="Tokens of the prompt before a restart: 8000.")
    ] = None,
    history: Annotated[
        int | None, Option("--history", metavar="N", min=1, help="Tokens before a follow-up: 100000.")
    ] = None,
    requests: Annotated[
        int | None, Option("--requests", metavar="N", min=20, help="Requests in the soak: 1000.")
    ] = None,
    json: Json = False,
    options_for: OptionsFor,
) -> None:
    """Measure the server with several clients, what it costs, and whether it lasts."""
    from localspec.bench.peer_runner import find_commands
    from localspec.bench.plan import make_plan
    from localspec.bench.prompts import PACKAGED, read_prompts
    from localspec.bench.server.clients import Clients, Workload, measure_clients
    from localspec.bench.server.contenders import Peer
    from localspec.bench.server.follow_up import FollowUp, measure_follow_up
    from localspec.bench.server.overhead import Overhead, measure_overhead
    from localspec.bench.server.restart import Restart, measure_restart
    from localspec.bench.server.soak import Soak, measure_soak
    from localspec.engine.defaults import with_entry

    own_options: dict[Measurement, dict[str, object]] = {
        "follow-up": {"--history": history},
        "overhead": {"--pairs": pairs},
        "clients": {"--clients": clients, "--against": against, "--prompts": prompts, "-n": reply_tokens}
        | {"--temp": temperature, "--repeats": repeats, "--prefill": prefill},
        "restart": {"--cached": cached, "--pairs": pairs},
        "soak": {"--requests": requests},
    }
    for name, given in own_options.items():
        for flag, value in given.items():
            if value is not None and only and flag not in own_options[only]:
                raise LocalspecError(f"{flag} is for the measurement {name}, which --only {only} leaves out.")
    if against_args is not None and against is None:
        raise LocalspecError("--against-args needs --against, the folder that holds llama-server.")

    options = replace(options_for(model), mmproj="none")
    arguments = [*engine_flags(options), "--", model]
    plan = make_plan(read_prompts([prompts or PACKAGED]), reply_tokens, _SEED, quick=False)
    workload = Workload(
        plan.prompts,
        _counts("2,4,8" if clients is None else clients),
        plan.reply_tokens,
        repeats or 1,
        plan.sampling(temperature or 0.0),
        4000 if prefill is None else prefill,
    )
    peer = Peer(find_commands(against), _words(against_args or "")) if against else None

    def several_clients() -> Clients:
        with ProgressDisplay() as display:
            return measure_clients(
                with_entry(for_serving(options)), engine_flags, workload, peer, display, display.note
            )

    measures: dict[Measurement, Callable[[], FollowUp | Overhead | Clients | Restart | Soak]] = {
        "follow-up": lambda: measure_follow_up(arguments, history or 100_000),  # first, as it may refuse the context
        "clients": several_clients,
        "overhead": lambda: measure_overhead(arguments, pairs or 9),
        "restart": lambda: measure_restart(arguments, cached or 8000, pairs or 9),
        "soak": lambda: measure_soak(arguments, requests or 1000),
    }
    results = {}
    for name, measure in measures.items():
        if only in (None, name):
            results[name] = measure()
            if not json:
                write(results[name].describe() + "\n")
    if json:
        write_json({name: asdict(result) for name, result in results.items()})
    if isinstance(soak := results.get("soak"), Soak) and json and soak.findings:
        note(f"The soak failed: {'; '.join(soak.findings)}.")
    if any(isinstance(result, Clients | Restart | Soak) and result.faults for result in results.values()):
        raise typer.Exit(1)


def _counts(text: str) -> list[int]:
    """One client is always among them, since the others' replies are compared with its own."""
    if not re.fullmatch(r"\s*[1-9][0-9]{0,3}\s*(,\s*[1-9][0-9]{0,3}\s*)*", text):
        raise BadParameter(f"{text!r} is not a list of numbers, such as 2,4,8.", param_hint="--clients")
    return sorted({1, *map(int, text.split(","))})


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadParameter(f"{error}.", param_hint="--against-args") from None
