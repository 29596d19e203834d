"""localspec pull"""

from pathlib import Path
from typing import TYPE_CHECKING

from localspec.cli.completion import Model
from localspec.cli.options import NoMmproj
from localspec.cli.output import write
from localspec.cli.progress import ProgressDisplay
from localspec.engine.events import Progress
from localspec.errors import USER_ERRORS

if TYPE_CHECKING:
    from localspec.hub.fetch import Stage


def pull(model: Model, no_mmproj: NoMmproj = False) -> None:
    """Fetch a model, its draft models and its vision tower, and print their paths."""
    from localspec.hub.installed import BUILT_IN_DRAFTERS
    from localspec.hub.mmproj import find_mmproj
    from localspec.hub.resolve import resolve_model

    with ProgressDisplay() as display:

        def report(stage: "Stage", name: str, done: int, total: int) -> None:
            display(Progress(stage, name, done, total))

        target = resolve_model(model, report)
        paths: list[Path | None] = [target.path]
        for name in (name for name in target.drafts if name not in BUILT_IN_DRAFTERS):
            try:
                paths.append(resolve_model(name, report).path)
            except USER_ERRORS as error:
                display.note(f"Warning: The drafter {name} was not fetched. The model runs without it. {error}")
        try:
            if not no_mmproj and _can_see(target.path):
                paths.append(find_mmproj(target, "auto", report, insist=True))
        except USER_ERRORS as error:
            display.note(f"Warning: The vision tower was not fetched, so the model sees no images. {error}")
    for path in filter(None, paths):
        write(f"{path}\n")


def _can_see(path: Path) -> bool:
    from localspec.engine.loading.sources import can_see
    from localspec.gguf.reader import open_gguf

    try:
        return can_see(open_gguf(path))
    except USER_ERRORS:  # any file may be pulled, and loading says why one does not run
        return False
