"""localspec rm"""

import sys
from typing import Annotated

from typer import Argument, Option

from localspec.cli.completion import model_on_disk
from localspec.cli.output import note, write
from localspec.errors import LocalspecError
from localspec.tui.wording import counted, describe_size


def rm(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A name that 'localspec list' shows.", autocompletion=model_on_disk)
    ],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete a model that localspec fetched or converted.

    It asks first. Its vision tower goes too, unless another model uses that. Drafters stay, and so does every file
    that you or another tool, such as ollama, put there.
    """
    from localspec.hub.removal import files_of

    files = files_of(model)
    if not (yes or (sys.stdin and sys.stdin.isatty())):
        raise LocalspecError("There is no terminal to ask on. To delete without being asked, add --yes.")
    own = [file for file in files if file.to_delete]
    for file in files:
        remark = "" if file.to_delete else "  (stays: localspec did not fetch it)"
        note(f"{describe_size(file.size_bytes):>8}  {file.path}{remark}")
    amount = f"{counted(len(own), 'file')}, {describe_size(sum(file.size_bytes for file in own))}"
    if not yes:
        note(f"Delete {amount}? [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise LocalspecError("Nothing was deleted.")
    for file in own:
        file.delete()
    write(f"Deleted {amount}.\n")
