"""localspec list"""

from localspec.cli.options import Json
from localspec.cli.output import write_result
from localspec.tui.wording import describe_size


def list_models(json: Json = False) -> None:
    """Show the catalogue, and the models on this disk."""
    from localspec.hub import inventory

    models = sorted(inventory.list_models(), key=lambda model: model.path is None)
    width = max(len(model.name) for model in models)
    rows = [("NAME", "ON DISK", "KIND")]
    for model in models:
        size = "-" if model.size_bytes is None else describe_size(model.size_bytes)
        rows.append((model.name, size, "drafter" if model.drafter else "model"))
    text = "\n".join(f"{name:{width}}  {size:>8}  {kind}" for name, size, kind in rows)
    write_result([vars(model) | {"path": model.path and str(model.path)} for model in models], text, json)
