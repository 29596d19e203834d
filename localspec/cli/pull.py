"""localspec pull"""

from functools import partial

from localspec.cli.completion import Model
from localspec.cli.output import note, write
from localspec.cli.progress import ProgressDisplay
from localspec.engine.events import Progress
from localspec.errors import USER_ERRORS


def pull(model: Model) -> None:
    """Fetch a model and its draft models, and print their paths."""
    from localspec.hub.installed import BUILT_IN_DRAFTERS
    from localspec.hub.resolve import resolve_model

    with ProgressDisplay() as display:
        fetch = partial(resolve_model, progress=lambda *report: display(Progress(*report)))
        fetched = [fetch(model)]
        for name in (name for name in fetched[0].drafts if name not in BUILT_IN_DRAFTERS):
            try:
                fetched.append(fetch(name))
            except USER_ERRORS as error:
                display.clear()
                note(f"Warning: The drafter {name} was not fetched. The model runs without it. {error}")
    for resolved in fetched:
        write(f"{resolved.path}\n")
