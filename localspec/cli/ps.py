"""localspec ps and localspec stop"""

from typing import Annotated

from typer import Argument, Option

from localspec.cli.options import Json, option_group
from localspec.cli.output import aligned, note, write, write_result
from localspec.cli.server_options import key_option
from localspec.errors import LocalspecError
from localspec.tui.wording import describe_size

Url = Annotated[str | None, Option("--url", metavar="URL", help="Ask only the server at this address.")]


@option_group("key", key_option)
def ps(*, url: Url = None, json: Json = False, key: str | None) -> None:
    """Show what your servers have loaded, without waking any."""
    from localspec.cli.served import served_models

    models = [model for _, model in served_models(url, key)]
    if not (models or json):
        return note("No server is running. To start one: localspec serve")
    rows: list[tuple[object, ...]] = [("NAME", "STATE", "DEVICE", "MEMORY", "CONTEXT", "REQUESTS", "SERVER")]
    for each in models:
        memory, context = each.memory_bytes and describe_size(each.memory_bytes), each.context and f"{each.context:,}"
        rows.append((each.name, each.state, each.device, memory, context, each.requests, each.url))
    write_result([vars(model) for model in models], aligned(rows), json)


@option_group("key", key_option)
def stop(
    model: Annotated[str | None, Argument(metavar="MODEL", help="As 'localspec ps' shows it. All, if absent.")] = None,
    *,
    force: Annotated[bool, Option("--force", "-f", help="End the requests that are under way.")] = False,
    url: Url = None,
    key: str | None,
) -> None:
    """Unload a server's model, which frees the card. The server stays, and its next request loads the model again."""
    from localspec.cli.served import served_models, unload

    found = served_models(url, key)
    named = [(server, each) for server, each in found if model is None or each.answers_to(model)]
    for server, each in named:
        if each.state == "loaded":
            unload(server, each, force)
            write(f"Unloaded {each.name} from {each.url}.\n")
    for _, each in found if model is None or not named else ():
        if each.state not in ("loaded", "sleeping"):
            raise LocalspecError(f"The server at {each.url} was left as it is. Its state: {each.state}.")
    if model is not None and not named:
        raise LocalspecError(f"No server has {model}. See what they have with: localspec ps")
    if not any(each.state == "loaded" for _, each in named):
        note("Nothing is loaded." if model is None else f"{model} is not loaded.")
