"""Decides whether the chat uses a running server."""

import os
from contextlib import suppress
from dataclasses import replace

from localspec.cli.options import engine_flags
from localspec.cli.server_options import client_key
from localspec.engine.requests import EngineOptions
from localspec.errors import LocalspecError
from localspec.server.settings import DEFAULT_HOST, DEFAULT_PORT, base_url, reachable
from localspec.service import manager
from localspec.tui.server_client import Server

_FOR_A_SERVER_TOO = ("--draft", "--draft-len", "--ctx-size")  # sent with each request, or checked against it


def find_server(url: str | None, key: str | None) -> Server | None:
    """The one that `url` names. Else one that runs at LOCALSPEC_URL, else the service, else one on the default port."""
    if url is not None:
        return server_at(base_url(url), key)
    if place := os.environ.get("LOCALSPEC_URL"):
        server = server_at(base_url(place), key)
    elif service := service_server(key):
        return service  # its socket listens, so the first request starts it
    else:
        server = server_at(f"http://{DEFAULT_HOST}:{DEFAULT_PORT}", key)
    return server if server.is_running() else None


def refuse_load_options(options: EngineOptions, server: Server) -> None:
    given = [flag.partition("=")[0] for flag in engine_flags(replace(options, given=frozenset()))]
    if refused := [flag for flag in given if flag not in _FOR_A_SERVER_TOO]:
        raise LocalspecError(
            f"The server at {server.url} has loaded its model already, so it cannot honour {', '.join(refused)}.\n"
            "Leave that out, or load a model beside the server with --local."
        )


def server_at(url: str, key: str | None) -> Server:
    return Server(url, client_key(url, key))


def service_server(key: str | None) -> Server | None:
    with suppress(LocalspecError):  # there is no systemd session to ask
        if (state := manager.status()) and state.listening:
            if key is None and manager.key_path().is_file():
                key = manager.key_path().read_text().strip()
            return Server(reachable(f"http://{state.address}"), key)
    return None
