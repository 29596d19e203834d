"""Names for the shell to complete."""

from typing import Annotated, Any

from typer import Argument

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


def model_argument(if_absent: str = "") -> Any:
    text = f"A name in models.toml, the path of a GGUF file, or owner/repo:QUANT. {if_absent}"
    return Argument(metavar="MODEL", help=text.rstrip(), autocompletion=any_model)


Model = Annotated[str, model_argument()]
