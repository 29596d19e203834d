"""The options that several commands share, each declared once."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from typer import BadParameter, Option

from localspec.engine.requests import EngineOptions, Request, Sampling
from localspec.hub.sampler_settings import SAMPLER_SETTINGS

Json = Annotated[bool, Option("--json", help="Print one JSON value on standard output.")]
System = Annotated[str | None, Option("--system", metavar="TEXT", help="The system prompt.")]
Seed = Annotated[
    int | None, Option("--seed", "-s", metavar="N", help="Gives the same reply each time, whatever the drafter.")
]

SERVE_PARALLEL = 4

Command = Callable[..., None]
OptionsFor = Callable[[str], EngineOptions]  # completes the options with a model's name


def option_group(name: str, build: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command the parameters of `build` as options, and passes it what they build as the parameter `name`."""

    def decorate(command: Command) -> Command:
        group = inspect.signature(build).parameters

        @functools.wraps(command)
        def expanded(**arguments: Any) -> None:
            built = build(**{key: arguments.pop(key) for key in group})
            command(**arguments, **{name: built})

        own = [parameter for key, parameter in inspect.signature(command).parameters.items() if key != name]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *group.values())]
        expanded.__dict__["__signature__"] = inspect.Signature(parameters)
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return expanded

    return decorate


def engine_options(
    device: Annotated[
        str, Option("--device", metavar="NAME", help="auto, cpu, hip:0, hip:0,1, cuda:0 or torch.")
    ] = "auto",
    draft: Annotated[
        str, Option("--draft", "-md", metavar="LIST", help="auto, none, or a comma list of lookup, mtp and models.")
    ] = "auto",
    draft_max: Annotated[
        int | None, Option("--draft-max", metavar="N", help="The most tokens that the policy may draft in a round.")
    ] = None,
    draft_len: Annotated[
        int | None, Option("--draft-len", metavar="N", help="Draft this many tokens each round, with the policy off.")
    ] = None,
    context: Annotated[int | None, Option("--ctx-size", "-c", metavar="N", help="The context, in tokens.")] = None,
    parallel: Annotated[
        int | None,
        Option(
            "--parallel",
            "-np",
            metavar="N",
            min=1,
            help=f"Slots: requests decoded together, which share the context. {SERVE_PARALLEL} for a server, else 1.",
        ),
    ] = None,
    threads: Annotated[int | None, Option("--threads", "-t", metavar="N", help="CPU threads.")] = None,
    cache_type_k: Annotated[str, Option("--cache-type-k", "-ctk", metavar="TYPE", help="Type of cached keys.")] = "f16",
    cache_type_v: Annotated[
        str, Option("--cache-type-v", "-ctv", metavar="TYPE", help="Type of cached values.")
    ] = "f16",
    cache_ram: Annotated[
        int | None, Option("--cache-ram", "-cram", metavar="MIB", help="Host memory for the prompt cache.")
    ] = None,
    kernels: Annotated[
        str, Option("--kernels", metavar="KIND", help="fast, or safe: a GPU's plain kernels, if the fast ones fail.")
    ] = "fast",
    split: Annotated[
        str | None, Option("--split", "-sm", metavar="KIND", help="How two cards share a model: tensor or layer.")
    ] = None,
    tensor_split: Annotated[
        str | None, Option("--tensor-split", "-ts", metavar="A,B", help="The two cards' shares of a layer split.")
    ] = None,
    device_draft: Annotated[
        str | None, Option("--device-draft", "-devd", metavar="NAME", help="Where a draft model runs, such as cpu.")
    ] = None,
) -> OptionsFor:
    """Each parameter has the name of its field in EngineOptions."""
    shrink_parallel, parallel = parallel is None, parallel or 1
    return functools.partial(EngineOptions, **locals())


def for_serving(options: EngineOptions) -> EngineOptions:
    """With a server's number of slots, unless -np was given."""
    return replace(options, parallel=SERVE_PARALLEL) if options.shrink_parallel else options


def engine_flags(options: EngineOptions) -> list[str]:
    """The inverse of engine_options, for starting another localspec with the same settings."""
    values = {name: getattr(options, name) for name in inspect.signature(engine_options).parameters}
    values["ctx_size"] = values.pop("context")  # the other flags are spelled like their fields
    if options.shrink_parallel:  # -np was not given, and each command has its own default
        del values["parallel"]
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def reply_options(
    max_tokens: Annotated[
        int | None, Option("--n-predict", "-n", metavar="N", help="The most tokens in a reply; -1 is no limit.")
    ] = None,
    temperature: Annotated[float | None, Option("--temp", metavar="X", help="Temperature; 0 is greedy.")] = None,
    top_k: Annotated[int | None, Option("--top-k", metavar="N", help="Keep the N likeliest tokens; 0 is off.")] = None,
    top_p: Annotated[float | None, Option("--top-p", metavar="X", help="Nucleus sampling; 1 is off.")] = None,
    min_p: Annotated[
        float | None, Option("--min-p", metavar="X", help="Drop tokens under X times the top probability; 0 is off.")
    ] = None,
    seed: Seed = None,
    repeat_penalty: Annotated[
        float | None, Option("--repeat-penalty", metavar="X", help="Scales the logits of recent tokens; 1 is off.")
    ] = None,
    repeat_last_n: Annotated[
        int | None, Option("--repeat-last-n", metavar="N", help="Tokens that the penalties look back over; -1 is all.")
    ] = None,
    presence_penalty: Annotated[
        float | None, Option("--presence-penalty", metavar="X", help="Taken once from each token of the reply.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option("--frequency-penalty", metavar="X", help="Taken for each use in the reply.")
    ] = None,
    logit_bias: Annotated[
        list[str] | None,
        Option("--logit-bias", metavar="ID+BIAS", help="Such as 42+1.5, 42-2, or 42-inf to ban. May be repeated."),
    ] = None,
    stop: Annotated[
        list[str] | None, Option("--stop", metavar="TEXT", help="End the reply before this text. May be repeated.")
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never produce an end-of-sequence token.")] = False,
) -> Request:
    """A request that lacks only its prompt."""
    settings = {name: value for name, value in locals().items() if name in SAMPLER_SETTINGS}
    sampling = Sampling(**settings, logit_bias=_parse_logit_bias(logit_bias or []))
    return Request("", sampling, unless_minus_one(max_tokens), tuple(stop or ()), ignore_eos)


def unless_minus_one(value: int | None) -> int | None:
    """llama.cpp spells "no limit" and "no seed" as -1."""
    return None if value == -1 else value


def _parse_logit_bias(entries: list[str]) -> dict[int, float]:
    biases: dict[int, float] = {}
    for entry in entries:
        match = re.fullmatch(r"(\d{1,10})(-inf|[+-](?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)", entry.strip(), re.IGNORECASE)
        if not match or float(match[2]) == math.inf:
            raise BadParameter(f"{entry!r} is not like 42+1.5, 42-2 or 42-inf.", param_hint="--logit-bias")
        biases[int(match[1])] = biases.get(int(match[1]), 0.0) + float(match[2])
    return biases
