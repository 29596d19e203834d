"""localspec chat"""

import sys
from typing import Annotated

import typer

from localspec.cli.options import MODEL_HELP, OptionsFor, System, engine_options, option_group, reply_options
from localspec.engine.requests import Request
from localspec.errors import LocalspecError


@option_group("options_for", engine_options)
@option_group("settings", reply_options)
def chat(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} The catalogue's default if absent.")
    ] = None,
    *,
    system: System = None,
    settings: Request,
    options_for: OptionsFor,
) -> None:
    """Chat in the terminal, with a live acceptance rate."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise LocalspecError("The chat needs a terminal. In a pipe or a script, use 'localspec run'.")

    from localspec.files.catalogue import default_model
    from localspec.tui.app import ChatApp

    app = ChatApp(options_for(default_model() if model is None else model), settings, system)
    try:
        load_error = app.run()
    finally:
        app.engine.close()
    if load_error:
        raise load_error
    raise typer.Exit(app.return_code or 0)
