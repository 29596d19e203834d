"""Who may talk to the server."""

import secrets
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec.server.errors import ApiError
from localspec.server.refusals import refuse
from localspec.server.settings import Settings, ip_address, is_loopback


def _host_name(header: str) -> str:
    try:
        return (urlsplit(f"//{header}").hostname or "").rstrip(".") if "@" not in header else ""
    except ValueError:
        return ""


class BrowserGuard:
    """Keeps out web pages: one whose own name was pointed at this machine (Host), and one that posts here (Origin)."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._hosts = {_host_name(host) or host for host in (settings.host, *settings.allowed_hosts)}
        self._origins = settings.allowed_origins
        self._any_address = not is_loopback(settings.host)  # it has a key, and cannot know all of its addresses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        answer = refuse(scope, ApiError(403, refusal, gist=refusal)) if refusal else self._app
        await answer(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host = _host_name(headers.get("host", "localhost"))  # HTTP/1.0 needs none, and a browser always sends one
        if not (is_loopback(host) or host in self._hosts or (self._any_address and ip_address(host))):
            return "This Host is not allowed. To allow it, start the server with --allow-host NAME."
        if any(origin.lower() not in self._origins for origin in headers.getlist("origin")):
            return "This Origin is not allowed. To allow it, start the server with --allow-origin ORIGIN."
        return None


def has_key(headers: Headers, key: str | None) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return not key or any(secrets.compare_digest(each.encode(), key.encode()) for each in offered)


def check_key(request: Request, key: str | None) -> None:
    if not has_key(request.headers, key):
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
        raise ApiError(401, message, code="invalid_api_key")
