"""localspec convert"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from localspec.cli.options import NoMmproj
from localspec.cli.output import note, write
from localspec.cli.progress import ProgressDisplay
from localspec.engine.events import Progress
from localspec.errors import LocalspecError
from localspec.gguf.conversion_types import CONVERSION_TYPES, conversion_type


def convert(
    checkpoint: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="A folder with config.json, the tokenizer and safetensors files.")
    ],
    outfile: Annotated[
        Path | None,
        Option("--outfile", "-o", metavar="FILE", help="By default CHECKPOINT-TYPE.gguf, in the current folder."),
    ] = None,
    outtype: Annotated[str, Option("--outtype", metavar="TYPE", help=", ".join(CONVERSION_TYPES) + ".")] = "Q8_0",
    force: Annotated[bool, Option("--force", help="Replace the output files if they exist.")] = False,
    no_mmproj: NoMmproj = False,
) -> None:
    """Turn a safetensors checkpoint into a GGUF file, and its vision tower into an mmproj file beside that."""
    from localspec.gguf.convert.writer import mmproj_conversion, model_conversion
    from localspec.hub.mmproj_names import mmproj_name

    weight_type = conversion_type(outtype)
    output = (outfile or Path(f"{checkpoint.resolve().name}-{weight_type}.gguf")).expanduser()
    if output.is_dir():
        raise LocalspecError(f"{output} is a folder. Give --outfile the name of a file.")
    if output.exists() and not force:
        raise LocalspecError(f"{output} exists. Choose another --outfile, or add --force to replace it.")
    model = model_conversion(checkpoint := checkpoint.expanduser(), weight_type)
    tower_type = weight_type if weight_type in ("F32", "BF16") else "F16"
    mmproj = output.with_name(mmproj_name(output.name, tower_type))
    is_kept = mmproj.exists() and not force  # a model's weight types share one
    with ProgressDisplay() as display, ExitStack() as staged:  # neither file appears before both are written

        def reporting(path: Path) -> Callable[[int, int], None]:
            return lambda done, total: display(Progress("convert", path.name, done, total))

        try:
            tower = None if no_mmproj else mmproj_conversion(checkpoint, tower_type)
            if tower and not is_kept:
                staged.enter_context(tower.staged(mmproj, reporting(mmproj)))
        except LocalspecError as error:
            raise LocalspecError(f"{error}\nTo convert the model without its vision tower, add --no-mmproj.") from None
        staged.enter_context(model.staged(output, reporting(output)))
    write(f"{output}\n")
    if tower:
        note(f"Its vision tower is {mmproj}" + ", which was there already. --force replaces it" * is_kept + ".")
    elif mmproj.exists() and not no_mmproj:
        note(f"Warning: The checkpoint has no vision tower, but {mmproj} will be taken for its own. Move that away.")
