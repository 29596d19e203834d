"""localspec show"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from localspec.cli.completion import Model
from localspec.cli.listing import one_line
from localspec.cli.options import Json
from localspec.cli.output import note, write, write_result
from localspec.errors import LocalspecError
from localspec.tui.wording import describe_size

if TYPE_CHECKING:
    from localspec.engine.loading.description import Description

_LABEL_WIDTH = 20


def show(
    model: Model,
    template: Annotated[bool, Option("--template", help="Print only its chat template.")] = False,
    json: Json = False,
) -> None:
    """Describe a model, without loading or downloading it."""
    from localspec.engine.loading.description import describe

    if template and json:
        raise BadParameter("it cannot go with --json, which has the template too.", param_hint="--template")
    found = describe(model)
    absent = f"{found.name} is not on this disk. Download it with: localspec pull {found.name}"
    if template:
        if not found.template:
            raise LocalspecError(f"{found.name} has no chat template." if found.path else absent)
        write(found.template)
    else:
        write_result(asdict(found), "\n\n".join(_sections(found)), json)
    if found.vision_problem:
        note(f"Warning: It sees no images. {found.vision_problem}")
    if found.problem or not found.path:
        note(f"Warning: It cannot be loaded. {found.problem}" if found.problem else absent)


def _sections(found: "Description") -> Iterator[str]:
    about = {
        "name": found.name,
        "aliases": ", ".join(found.aliases),
        "architecture": found.architecture,
        "parameters": found.parameters and _rounded(found.parameters),
        "context length": found.context,
        "default context": found.default_context,
        "embedding length": found.embedding_length,
        "quantization": found.quantization,
        "size": found.size_bytes and describe_size(found.size_bytes),
        "from": found.origin,
        "repository": found.repository,
        "path": found.path,
        "vision tower": found.mmproj,
    }
    sections = {
        "Model": _table({label: value for label, value in about.items() if value}),
        "Capabilities": found.capabilities,
        "Drafters": found.drafters,
        "Sampling": _table(found.sampling),
        "Sampling without thinking": _table(found.sampling_without_thinking),
        "Options": _table(found.options),
        "System": (found.system or "").splitlines(),
    }
    for heading, lines in sections.items():
        if lines:
            yield "\n  ".join([heading, *map(one_line, lines)])


def _table(values: Mapping[str, object]) -> list[str]:
    """A header's floats have 32 bits, and would show 0.95 as 0.949999988."""
    return [
        f"{label:{_LABEL_WIDTH}}{f'{value:g}' if isinstance(value, float) else value}"
        for label, value in values.items()
    ]


def _rounded(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 10**9 else f"{parameters / 1e6:.3g}M"
