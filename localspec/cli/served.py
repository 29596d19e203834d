"""Asks running servers what they hold, and has them unload it."""

import os
from dataclasses import dataclass
from typing import Any

import httpx2

from localspec.cli.attaching import server_at, service_server
from localspec.errors import MALFORMED, LocalspecError
from localspec.server.registry import running_servers
from localspec.server.settings import base_url
from localspec.service import manager
from localspec.tui.server_client import Server

_STATES = {"loading": "loading", "engine_stalled": "stalled", "model_not_loaded": "load failed"}  # by /health's code
_SECONDS = 60  # an unload may wait for a worker to end


@dataclass(frozen=True)
class Served:
    url: str
    state: str  # loaded, sleeping, needs its key, no answer, or one of _STATES
    name: str | None = None
    path: str | None = None
    device: str | None = None
    memory_bytes: int | None = None
    context: int | None = None
    requests: int | None = None  # under way or waiting

    def answers_to(self, name: str) -> bool:
        paths = {os.path.realpath(os.path.expanduser(each)) for each in (name, self.path or "/")}  # noqa: PTH111
        names = {each.lower().removesuffix(":latest") for each in (name, self.name or "")}
        return len(paths) == 1 or len(names) == 1


def served_models(url: str | None, key: str | None) -> list[tuple[Server, Served]]:
    """Of the server at `url`; or else of the service, of this user's other servers, and of LOCALSPEC_URL's."""
    if url is not None:
        server = server_at(base_url(url), key)
        if (models := _models_of(server))[0].state == "no answer":
            raise LocalspecError(f"No localspec server answers at {server.url}. Check --url.")
        return [(server, model) for model in models]
    servers = {place: server_at(place, key) for place in running_servers()}
    if service := service_server(key):
        servers[service.url] = service
    if named := os.environ.get("LOCALSPEC_URL"):
        place = base_url(named)
        spellings = (place.replace("//localhost:", f"//{host}:") for host in ("localhost", "127.0.0.1", "[::1]"))
        if servers.keys().isdisjoint(spellings):
            servers[place] = server_at(place, key)
    found = []
    if service and not ((state := manager.status()) and state.running):  # a connection would start it
        found.append((servers.pop(service.url), Served(service.url, "sleeping")))
    return found + [(server, model) for server in servers.values() for model in _models_of(server)]


def unload(server: Server, model: Served, force: bool) -> None:
    try:
        with httpx2.Client(**server.client_settings(), timeout=_SECONDS) as client:
            answer = client.post("/models/unload", json={"model": model.name, "force": force})
    except httpx2.HTTPError:
        raise LocalspecError(f"The server at {server.url} does not answer.") from None
    if answer.status_code == httpx2.codes.CONFLICT:
        raise LocalspecError(f"{model.name} is in use at {server.url}. Wait, or end its requests with --force.")
    if answer.is_error:
        raise LocalspecError(f"The server at {server.url} did not unload {model.name}: HTTP {answer.status_code}.")


def _models_of(server: Server) -> list[Served]:
    try:
        with httpx2.Client(**server.client_settings(), timeout=5) as client:
            if (health := client.get("/health")).is_error:  # /props would wait for a load, or try one
                return [Served(server.url, _STATES[health.json()["error"]["code"]])]
            if (answer := client.get("/props")).status_code == httpx2.codes.UNAUTHORIZED:
                return [Served(server.url, "needs its key")]
            chat = answer.json()
        return [_served(server.url, each) for each in (chat, chat["embedding_model"]) if each]
    except (httpx2.HTTPError, httpx2.InvalidURL, *MALFORMED):
        return [Served(server.url, "no answer")]


def _served(url: str, properties: dict[str, Any]) -> Served:
    asleep = properties["is_sleeping"]
    return Served(
        url,
        "sleeping" if asleep else "loaded",
        properties["model_alias"],
        properties["model_path"],
        properties["device"],
        None if asleep else properties["memory_bytes"],
        properties["default_generation_settings"]["n_ctx"],
        properties.get("requests"),
    )
