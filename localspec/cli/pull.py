"""localspec pull"""

from localspec.cli.completion import Model
from localspec.cli.output import write
from localspec.cli.progress import ProgressDisplay
from localspec.engine.events import Progress


def pull(model: Model) -> None:
    """Fetch a model and its draft models, and print their paths."""
    from localspec.files.resolve import resolve_model

    with ProgressDisplay() as display:
        target = resolve_model(model, lambda *report: display(Progress(*report)))
        drafts = [resolve_model(name, lambda *report: display(Progress(*report))) for name in target.drafts]
    for resolved in (target, *drafts):
        write(f"{resolved.path}\n")
