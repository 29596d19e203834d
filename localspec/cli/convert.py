"""localspec convert"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from localspec.cli.output import write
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
    force: Annotated[bool, Option("--force", help="Replace the output file if it exists.")] = False,
) -> None:
    """Turn a safetensors checkpoint into a GGUF file."""
    from localspec.gguf.convert.writer import convert_checkpoint

    weight_type = conversion_type(outtype)
    output = (outfile or Path(f"{checkpoint.resolve().name}-{weight_type}.gguf")).expanduser()
    if output.is_dir():
        raise LocalspecError(f"{output} is a folder. Give --outfile the name of a file.")
    if output.exists() and not force:
        raise LocalspecError(f"{output} exists. Choose another --outfile, or add --force to replace it.")
    with ProgressDisplay() as display:

        def report(done: int, total: int) -> None:
            display(Progress("convert", output.name, done, total))

        convert_checkpoint(checkpoint.expanduser(), output, weight_type, report)
    write(f"{output}\n")
