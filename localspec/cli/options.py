"""The options that several commands share, each declared once."""

import functools
import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import BadParameter, Option

from localspec.engine.requests import EngineOptions

Json = Annotated[bool, Option("--json", help="Print one JSON value on standard output.")]
System = Annotated[str | None, Option("--system", metavar="TEXT", help="The system prompt.")]
Seed = Annotated[
    int | None, Option("--seed", "-s", metavar="N", help="Gives the same reply each time, whatever the drafter.")
]
NoMmproj = Annotated[bool, Option("--no-mmproj", "--no-mmproj-auto", help="Leave out the vision tower.")]

SERVE_PARALLEL = 4
FOR_IMAGES = ("mmproj", "no_mmproj", "image_min_tokens", "image_max_tokens")
# As llama.cpp spells it.
_AUTOMATIC = {"context": 0} | dict.fromkeys(("threads", "parallel", "image_min_tokens", "image_max_tokens"), -1)

Result = TypeVar("Result")
OptionsFor = Callable[[str], EngineOptions]  # completes the options with a model's name


def option_group(
    name: str, build: Callable[..., object], without: Collection[str] = ()
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Gives a command the parameters of `build` as options, and passes it what they build as the parameter `name`."""

    def decorate(command: Callable[..., Result]) -> Callable[..., Result]:
        group = {key: each for key, each in inspect.signature(build).parameters.items() if key not in without}

        @functools.wraps(command)
        def expanded(**arguments: Any) -> Result:
            built = build(**{key: arguments.pop(key) for key in group})
            return command(**arguments, **{name: built})

        own = [parameter for key, parameter in inspect.signature(command).parameters.items() if key != name]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *group.values())]
        expanded.__dict__["__signature__"] = inspect.Signature(parameters)
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return expanded

    return decorate


def engine_options(
    device: Annotated[
        str | None,
        Option("--device", metavar="NAME", help="auto (default), cpu, hip:0, hip:0,1,2,3, hip:0,cuda:0 or torch."),
    ] = None,
    draft: Annotated[
        str | None,
        Option("--draft", metavar="LIST", help="auto (default), none, or a comma list of lookup, mtp and models."),
    ] = None,
    draft_max: Annotated[
        int | None, Option("--draft-max", metavar="N", help="The most tokens that the policy may draft in a round.")
    ] = None,
    draft_len: Annotated[
        int | None, Option("--draft-len", metavar="N", help="Draft this many tokens each round, with the policy off.")
    ] = None,
    context: Annotated[
        int | None, Option("--ctx-size", "-c", metavar="N", help="The context, in tokens; 0 is the longest that fits.")
    ] = None,
    parallel: Annotated[
        int | None,
        Option(
            "--parallel",
            "-np",
            metavar="N",
            help=f"Slots: requests decoded together, which share the context. {SERVE_PARALLEL} for a server, else 1.",
        ),
    ] = None,
    threads: Annotated[int | None, Option("--threads", "-t", metavar="N", help="CPU threads.")] = None,
    cache_type_k: Annotated[
        str | None, Option("--cache-type-k", "-ctk", metavar="TYPE", help="Type of cached keys; f16 by default.")
    ] = None,
    cache_type_v: Annotated[
        str | None, Option("--cache-type-v", "-ctv", metavar="TYPE", help="Type of cached values; f16 by default.")
    ] = None,
    cache_ram: Annotated[
        int | None, Option("--cache-ram", "-cram", metavar="MIB", help="Host memory for the prompt cache.")
    ] = None,
    cache_disk: Annotated[
        int | None,
        Option(
            "--cache-disk",
            metavar="MIB",
            help="Disk for the prompt cache, which then outlasts a restart; 0 is off. Up to 32768 for serve and chat.",
        ),
    ] = None,
    kernels: Annotated[
        str | None,
        Option("--kernels", metavar="KIND", help="fast (default), or safe: a GPU's plain kernels, if those fail."),
    ] = None,
    split: Annotated[
        str | None, Option("--split", metavar="KIND", help="How several cards share a model: tensor or layer.")
    ] = None,
    tensor_split: Annotated[
        str | None, Option("--tensor-split", "-ts", metavar="A,B,...", help="The cards' shares of a layer split.")
    ] = None,
    device_draft: Annotated[
        str | None, Option("--device-draft", metavar="NAME", help="Where a draft model runs, such as cpu.")
    ] = None,
    expert_vram: Annotated[
        int | None,
        Option(
            "--expert-vram",
            metavar="MIB",
            help="VRAM of each card for experts; the rest are fetched from RAM. By default, what is left.",
        ),
    ] = None,
    gpu_layers: Annotated[int | None, Option("--gpu-layers", hidden=True)] = None,
    n_cpu_moe: Annotated[int | None, Option("--n-cpu-moe", hidden=True)] = None,
    chat_template_file: Annotated[
        str | None,
        Option("--chat-template-file", metavar="FILE", help="A Jinja template, in place of the model's own."),
    ] = None,
    mmproj: Annotated[
        str | None,
        Option("--mmproj", "-mm", metavar="FILE", help="The vision tower, for images. By default, the model's own."),
    ] = None,
    no_mmproj: NoMmproj = False,
    image_min_tokens: Annotated[
        int | None, Option("--image-min-tokens", metavar="N", help="Enlarge an image to this many tokens: 64.")
    ] = None,
    image_max_tokens: Annotated[
        int | None, Option("--image-max-tokens", metavar="N", help="Shrink an image to this many tokens: 4096.")
    ] = None,
) -> OptionsFor:
    """Each parameter but no_mmproj has the name of its field in EngineOptions."""
    given: dict[str, Any] = dict(locals())
    if mmproj == "":
        raise BadParameter("Name a file, or leave it out.", param_hint="--mmproj")
    if given.pop("no_mmproj"):
        if mmproj not in (None, "none"):
            raise BadParameter("Give one or the other.", param_hint="--mmproj and --no-mmproj")
        given["mmproj"] = "none"
    given = {name: value for name, value in given.items() if value not in (None, _AUTOMATIC.get(name))}
    if chat_template_file is not None:
        given["chat_template_file"] = str(Path(os.path.expanduser(chat_template_file)).absolute())  # noqa: PTH111
    return functools.partial(EngineOptions, **given, shrink_parallel="parallel" not in given, given=frozenset(given))


def for_serving(options: EngineOptions) -> EngineOptions:
    """With a server's number of slots, unless -np was given."""
    return replace(options, parallel=SERVE_PARALLEL) if options.shrink_parallel else options


def engine_flags(options: EngineOptions) -> list[str]:
    """The inverse of engine_options, for starting another localspec with the same settings."""
    chosen = options.chosen
    values = {name: getattr(options, name) for name in inspect.signature(engine_options).parameters if name in chosen}
    values["ctx_size"] = values.pop("context", None)  # the other flags are spelled like their fields
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
    return ["--no-mmproj" if flag == "--mmproj=none" else flag for flag in flags]


def unless_minus_one(value: int | None) -> int | None:
    """llama.cpp spells "no limit" and "no seed" as -1."""
    return None if value == -1 else value
