"""localspec fit"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from localspec.cli.completion import Model
from localspec.cli.options import Json, OptionsFor, engine_options, for_serving, option_group
from localspec.cli.output import note, write_result
from localspec.tui.wording import counted

if TYPE_CHECKING:
    from localspec.engine.loading.fitting import Fit

_ROWS = {
    "Weights": "weight_bytes",
    "Experts": "expert_bytes",
    "Drafters": "drafter_bytes",
    "Vision": "vision_bytes",
    "Cache": "cache_bytes",
    "State": "state_bytes",
    "Scratch": "scratch_bytes",
    "Total": "total_bytes",
    "Available": "free_bytes",
}


@option_group("options_for", engine_options)
def fit(
    model: Model,
    *,
    cards: Annotated[
        int | None, typer.Option("--cards", metavar="N", help="Plan for 1 to 4 empty R9700s, and not for this machine.")
    ] = None,
    json: Json = False,
    options_for: OptionsFor,
) -> None:
    """Say what fits where, without loading or downloading. The exit status is 1 if it does not fit."""
    from localspec.engine.loading import fitting

    options = replace(options_for(model), long_lived=True)  # as serve and chat load it
    found = fitting.fit(options, cards)
    served = found if for_serving(options) == options else fitting.fit(for_serving(options), cards)
    for warning in found.warnings:
        note(f"Warning: {warning}")
    serve = {field: getattr(served, field) for field in ("fits", "parallel", "context", "total_bytes")}
    write_result(asdict(found) | {"serve": serve}, "\n".join(_describe(found, served)), json)
    if not found.fits:
        raise typer.Exit(1)


def _describe(found: "Fit", served: "Fit") -> Iterator[str]:
    verdict = "fits" if found.fits else "does not fit"
    yield f"{found.model} {verdict} on {found.device} with a context of {found.context:,} and {_slots(found)}."
    if served is not found and served.fits:
        gigabytes = f"{served.total_bytes / 1e9:.2f} GB"
        yield f"Without -np, serve takes {_slots(served)} and a context of {served.context:,}, in {gigabytes}."
    if offloaded := found.resident_experts is not None:
        host = found.places[-1]
        yield (
            f"Its experts live in the host's memory, which needs {host.total_bytes / 1e9:.2f} GB and has "
            f"{host.free_bytes / 1e9:.2f} GB free. VRAM caches {found.resident_experts:.0%} of them."
        )
    if (vision := found.vision) and vision.streamed_bytes:
        yield (
            f"Its vision tower is streamed from {vision.streamed_bytes / 1e9:.2f} GB of RAM, and takes "
            f"{vision.size_bytes / 1e9:.2f} GB of {vision.place} at the first image."
        )
    elif vision:
        yield f"Its vision tower is resident, in {vision.size_bytes / 1e9:.2f} GB of {vision.place}."
    if found.cures:
        yield f"Try {', or '.join(found.cures)}."
    if found.estimated:
        yield f"This is an estimate: {found.download_bytes / 1e9:.1f} GB is not downloaded yet."
    yield ""
    yield f"{'GB':<10}" + "".join(f"{place.name:>10}" for place in found.places)
    shown = {"Experts": offloaded, "Vision": vision and not vision.streamed_bytes}
    for label, field in _ROWS.items():
        if shown.get(label, True):
            yield f"{label:<10}" + "".join(f"{getattr(place, field) / 1e9:>10.2f}" for place in found.places)
    yield ""
    room = ", and the experts their cache" * offloaded
    yield f"The longest context that leaves {found.reserved_bytes / 1e9:.2f} GB free for the desktop{room}:"
    for each in found.longest_contexts:
        tokens = f"{each.tokens:,}" if each.tokens else "none"
        yield f"  -ctk {each.cache_type_k:<4} -ctv {each.cache_type_v:<4} {tokens:>10}"
    yield ""
    checkpoints = f", and checkpoints of {found.checkpoint_bytes / 1e6:,.0f} MB each" if found.checkpoint_bytes else ""
    yield f"The host keeps up to {found.cache_ram_bytes / 1e9:.2f} GB of other conversations{checkpoints}."
    yield f"For serve and chat, the disk keeps up to {found.cache_disk_bytes / 1e9:.2f} GB."


def _slots(found: "Fit") -> str:
    return counted(found.parallel, "slot")
