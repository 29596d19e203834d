"""localspec connect"""

import re
from typing import Annotated

from typer import Argument, BadParameter, Option

from localspec.cli.options import option_group
from localspec.cli.output import note, write
from localspec.cli.server_options import client_key, key_option
from localspec.server.settings import DEFAULT_HOST, DEFAULT_PORT, base_url


@option_group("key", key_option)
def connect(
    harness: Annotated[str, Argument(metavar="HARNESS", help="pi, dsh, hermes, opencode, codex or claude.")],
    *,
    merge: Annotated[bool, Option("--write", help="Merge it into the harness's file, and keep a backup.")] = False,
    url: Annotated[
        str, Option("--url", metavar="URL", envvar="LOCALSPEC_URL", help="The server's address.")
    ] = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}",
    model: Annotated[
        str | None, Option("--model", metavar="NAME", help="With -c: configure this model, and ask no server.")
    ] = None,
    context: Annotated[
        int | None, Option("--ctx-size", "-c", metavar="N", min=4, help="The context that goes with --model.")
    ] = None,
    vision: Annotated[
        bool | None,
        Option("--vision/--no-vision", help="Whether the model sees images. By default, what the server says."),
    ] = None,
    key: str | None,
) -> None:
    """Print an agent harness's configuration for the server."""
    from localspec.harnesses import merge as merging
    from localspec.harnesses.ask import served_model
    from localspec.harnesses.known import HARNESSES, Server

    if harness.lower() not in HARNESSES:
        raise BadParameter(f"{harness!r} is not one of {', '.join(HARNESSES)}.", param_hint="HARNESS")
    url = base_url(url)
    key = client_key(url, key)
    if (model is None) != (context is None):
        raise BadParameter("Give both, or neither to ask the server.", param_hint="--model and -c")
    if model is None or context is None:
        model, context, sees = served_model(url, key)
        vision = sees if vision is None else vision
    if re.search("[\ud800-\udfff]", model + url):
        raise BadParameter("The model's name and the address must be UTF-8.")

    configuration = HARNESSES[harness.lower()](Server(url, model, context, key, vision))
    warnings = [configuration.warning]
    if merge:
        written = merging.write(configuration)
        warnings.append(configuration.overruled(written.data))
        note(f"Wrote {configuration.path}." if written.changed else f"{configuration.path} is already up to date.")
        if written.backup:
            note(f"The file as it was: {written.backup}")
    else:
        write(configuration.format.merged("", configuration.settings))
        note(f"This belongs in {configuration.path}; --write merges it there.")
    for warning in filter(None, warnings):
        note(f"Warning: {warning}")
    note(f"Then run: {configuration.command}")
