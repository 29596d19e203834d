"""localspec tune"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from localspec.cli.options import Json
from localspec.cli.output import note, write, write_json


def tune(
    device: Annotated[str, typer.Option("--device", metavar="NAME", help="auto, hip[:N] or cuda[:N].")] = "auto",
    reset: Annotated[bool, typer.Option("--reset", help="Remove the saved tuning of every card.")] = False,
    as_json: Json = False,
) -> None:
    """Time the kernels' variants on a card, and save the fastest."""
    from localspec.backends.choice import one_card
    from localspec.backends.gpu.checks import tuning
    from localspec.backends.gpu.tuning_file import tuning_path

    path = tuning_path()
    if reset:
        if device != "auto":
            raise typer.BadParameter("it is for every card, so it takes no --device.", param_hint="--reset")
        if removed := path.exists():
            path.unlink()
        if as_json:
            write_json({"path": str(path), "removed": removed})
        else:
            write(f"Removed {path}.\n" if removed else "No tuning is saved.\n")
        return
    card = one_card(device, note)
    contests = tuning.tune(card, lambda step: note(f"{step} on {card}..."))
    if as_json:
        write_json({"path": str(path), "card": asdict(card), "contests": [asdict(each) for each in contests]})
        return
    for contest in contests:
        write(f"{contest.variant}\n")
        for timing in contest.timings:
            write(f"{json.dumps(timing.value):>7}{timing.milliseconds:10.3f} ms")
            write("  chosen\n" if timing.value == contest.winner else "\n")
    write(f"Saved in {path}. A server that is running takes it up when it next loads a model.\n")
