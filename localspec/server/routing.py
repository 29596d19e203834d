"""What every request passes before its route."""

import re
from collections.abc import Mapping
from http import HTTPMethod

from fastapi.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec.server.errors import ApiError
from localspec.server.refusals import ROUTE, refuse

_ORIGIN = re.compile(r"^https?://[^/]*", re.IGNORECASE)  # a client that is set up for a proxy sends the whole URL
_METHODS = "localspec.methods"  # in a scope: those that its route takes


class FindRoute:
    """Comes first, so that every refusal can name its route. Joining a base URL to a path often doubles a slash."""

    def __init__(self, app: ASGIApp, routes: Mapping[str, list[str]]) -> None:
        self._app = app
        self._routes = [(*compile_path(path)[:2], methods) for path, methods in routes.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] = "/" + "/".join(filter(None, _ORIGIN.sub("", scope["path"]).split("/")))
        found = ((name, methods) for pattern, name, methods in self._routes if pattern.fullmatch(path))
        name, scope[_METHODS] = next(found, ("to an unknown route", []))
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "a request"
        scope[ROUTE] = f"{method} {name}"
        await self._app(scope, receive, send)


class CheckRoute:
    """Answers OPTIONS, and what no route takes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, methods = scope["method"], scope[_METHODS]
        asked, allow = f"{method[:20]} {scope['path'][:200]}", {"allow": ", ".join([*methods, "OPTIONS"])}
        answer: ASGIApp
        if not methods:
            answer = refuse(scope, ApiError(404, f"Not Found: {asked}", gist="There is no such route."))
        elif method == "OPTIONS":
            answer = Response(status_code=204, headers=allow)
        elif method not in methods:
            cure = f"This route takes {methods[0]}."
            answer = refuse(scope, ApiError(405, f"Method Not Allowed: {asked}. {cure}", gist=cure), allow)
        else:
            answer = self._app
        await answer(scope, receive, send)
