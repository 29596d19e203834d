"""Names for the shell to complete."""

from typing import Annotated

from typer import Argument

from localspec.cli.options import MODEL_HELP
from localspec.errors import LocalspecError


def model_names(incomplete: str, *, on_disk: bool = False) -> list[str]:
    """With no match, the shell offers files."""
    from localspec.hub.inventory import list_models

    try:
        models = list_models()
    except (LocalspecError, OSError):  # the command reports it when it runs
        return []
    return [model.name for model in models if model.name.startswith(incomplete) and (model.path or not on_disk)]


def any_model(incomplete: str) -> list[str]:
    return model_names(incomplete)


def model_on_disk(incomplete: str) -> list[str]:
    return model_names(incomplete, on_disk=True)


Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=any_model)]
