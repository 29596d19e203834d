"""Decides whether the chat uses a running server."""

import os
import re
from contextlib import suppress

from localspec.cli.options import engine_flags, engine_options
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.server.settings import DEFAULT_HOST, DEFAULT_PORT, base_url
from localspec.service import manager
from localspec.tui.server_client import Server

_CHECKED_AGAINST_THE_SERVER = ("--draft", "--ctx-size")


def find_server(url: str | None, key: str | None) -> Server | None:
    """The one that `url` names. Else one that runs at LOCALSPEC_URL, else the service, else one on the default port."""
    if url is not None:
        return Server(base_url(url), key)
    if place := os.environ.get("LOCALSPEC_URL"):
        server = Server(base_url(place), key)
    elif service := _service(key):
        return service  # its socket listens, so the first request starts it
    else:
        server = Server(f"http://{DEFAULT_HOST}:{DEFAULT_PORT}", key)
    return server if server.is_running() else None


def refuse_load_options(options: EngineOptions, server: Server) -> None:
    defaults = engine_flags(engine_options()(""))
    given = [flag.partition("=")[0] for flag in engine_flags(options) if flag not in defaults]
    if refused := [flag for flag in given if flag not in _CHECKED_AGAINST_THE_SERVER]:
        raise LocalspecError(
            f"The server at {server.url} has loaded its model already, so it cannot honour {', '.join(refused)}.\n"
            "Leave that out, or load a model beside the server with --local."
        )


def _service(key: str | None) -> Server | None:
    with suppress(LocalspecError):  # there is no systemd session to ask
        if (state := manager.status()) and state.listening:
            address = re.sub(r"^0\.0\.0\.0:", "127.0.0.1:", state.address).replace("[::]:", "[::1]:")
            if key is None and manager.key_path().is_file():
                key = manager.key_path().read_text().strip()
            return Server(f"http://{address}", key)
    return None
