"""localspec list"""

from typing import TYPE_CHECKING

from localspec.cli.options import Json
from localspec.cli.output import note, write, write_json
from localspec.tui.wording import describe_size, printable

if TYPE_CHECKING:
    from localspec.engine.loading.overview import Overview
    from localspec.hub.inventory import Listed

_HEADINGS = ("NAME", "ON DISK", "QUANT", "FITS", "KIND", "FROM")
_ROW = "{:{width}}  {:>8}  {:10}  {:5}  {:9}  {}\n"


def list_models(json: Json = False) -> None:
    """Show the catalogue, and the models on this disk: ollama's, LM Studio's and llama.cpp's too."""
    from localspec.engine.loading.overview import overviews
    from localspec.hub import inventory

    def warn(text: str) -> None:
        note(f"Warning: {one_line(text)}")

    models = sorted(inventory.list_models(warn), key=lambda model: model.path is None)
    pairs = zip(models, overviews(models, warn), strict=True)
    if json:
        write_json([_fields(*pair) for pair in pairs])
        return
    # A new file takes a moment to read, so each row is written as soon as it is known.
    width, any_problem = max(len(one_line(model.name)) for model in models), False
    write(_ROW.format(*_HEADINGS, width=width))
    for model, overview in pairs:
        write(_ROW.format(*_row(model, overview), width=width))
        any_problem |= overview.problem is not None
    if any_problem:
        note("For the cause of an error, run: localspec fit NAME")


def one_line(text: str) -> str:
    """A name from a file or a folder must not start a row of its own."""
    return printable(text).replace("\n", " ").replace("\t", " ")


def _row(model: "Listed", overview: "Overview") -> tuple[str, ...]:
    size = "-" if model.size_bytes is None else describe_size(model.size_bytes + (model.mmproj_size_bytes or 0))
    fits = "error" if overview.problem else {True: "yes", False: "no", None: "-"}[overview.fits]
    return one_line(model.name), size, overview.quantization or "-", fits, overview.kind, model.origin


def _fields(model: "Listed", overview: "Overview") -> dict[str, object]:
    return {
        "name": model.name,
        "path": model.path and str(model.path),
        "size_bytes": model.size_bytes,
        "mmproj": model.mmproj and str(model.mmproj),
        "mmproj_size_bytes": model.mmproj_size_bytes,
        "drafter": overview.kind == "drafter",
        "origin": model.origin,
    } | vars(overview)
