"""localspec service"""

import os
from dataclasses import replace
from pathlib import Path

import typer

from localspec.cli.llama_command import LlamaCommand
from localspec.cli.options import engine_flags, option_group
from localspec.cli.output import note, write
from localspec.cli.progress import ProgressDisplay
from localspec.cli.reply_options import reply_flags
from localspec.cli.serve import served_options
from localspec.cli.server_options import server_flags, server_options
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.server.settings import DEFAULT_HOST, Settings, ip_address

_NOT_RUNNING = 3  # as systemctl status has it

service = typer.Typer(name="service", help="Run the server as a systemd user unit.", rich_markup_mode=None)


@service.command(cls=LlamaCommand)
@option_group("options", served_options)
@option_group("settings", server_options)
def install(*, options: EngineOptions, settings: Settings) -> None:
    """Install or replace the units. It takes the options of `serve`."""
    import asyncio

    from localspec.engine.worker.client import EngineWorker
    from localspec.server.embeddings import Embeddings
    from localspec.service import manager
    from localspec.service.card import card_record, require_card

    address = ip_address(DEFAULT_HOST if settings.host == "localhost" else settings.host)
    if address is None or not settings.port:
        raise LocalspecError("The service needs a fixed place: an IP address as --host, and a --port above 0.")
    settings.require_key_for(settings.host)
    drafters = ",".join(_absolute(name.strip()) for name in options.draft.split(","))
    mmproj = options.mmproj and _absolute(options.mmproj)
    options = replace(options, model=_absolute(options.model), draft=drafters, mmproj=mmproj)
    settings = replace(settings, embedding_model=settings.embedding_model and _absolute(settings.embedding_model))
    manager.check_manager()
    defaults = reply_flags(options.defaults) if options.defaults else []
    arguments = [*server_flags(settings), *engine_flags(options), *defaults, "--", options.model]
    with manager.paused():
        # A download is better watched here, and a wrong option better refused here, than in the journal.
        with ProgressDisplay() as display:
            asyncio.run(Embeddings(options, settings, display, require_card).load_once())
            info = EngineWorker(options, display, check=require_card).load_once()
        for warning in info.warnings:
            note(f"Warning: {warning}")
        manager.install(arguments, str(address), settings.port, settings.api_key, card_record(info.device))
    write(f"Installed in {manager.unit_folder()}. The first connection starts the server.\n")
    status()


@service.command()
def status() -> None:
    """Show whether it listens and runs, without starting it."""
    from localspec.service import manager

    state = manager.status()
    if state is None:
        write("The service is not installed. To install it, run: localspec service install\n")
        raise typer.Exit(_NOT_RUNNING)
    shut = "not listening. To open it, run: systemctl --user start localspec.socket"
    socket = f"listening on http://{state.address}" if state.listening else shut
    write(f"Socket: {socket}\nServer: {state.service}\nLog: journalctl --user -u localspec\n")
    write(manager.describe_lingering() + "\n")
    if state.failed or not state.listening:
        raise typer.Exit(_NOT_RUNNING)


@service.command()
def uninstall() -> None:
    """Stop the service and remove its units. Models stay."""
    from localspec.service import manager

    write("Removed the service.\n" if manager.uninstall() else "The service is not installed.\n")


def _absolute(name: str) -> str:
    """A name that means the same model from the service's working folder."""
    from localspec.hub.catalogue import load_catalogue

    if name in ("auto", "none", "lookup", "mtp") or name.partition(":")[0].lower() in load_catalogue().entries:
        return name
    expanded = os.path.expanduser(name)  # noqa: PTH111 (unlike Path's methods, these never raise)
    return str(Path(expanded).absolute()) if os.path.exists(expanded) else name  # noqa: PTH110
