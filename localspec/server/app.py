"""The routes."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import StrictInt
from starlette.requests import ClientDisconnect

from localspec.engine.events import ModelInfo, TokenizedText
from localspec.engine.requests import Detokenize, Query, Render, Tokenize
from localspec.engine.requests import Request as EngineRequest
from localspec.errors import LocalspecError
from localspec.server import discovery
from localspec.server.body import Fields, JsonAnswer, read_body, read_body_and
from localspec.server.dispatcher import Dispatcher
from localspec.server.embeddings import Embeddings
from localspec.server.errors import ApiError, api_error
from localspec.server.exchange import Exchange
from localspec.server.guard import BrowserGuard, check_key
from localspec.server.metrics import Metrics
from localspec.server.protocols.chat import ChatCompletion
from localspec.server.protocols.common import Generation
from localspec.server.protocols.completions import Completion
from localspec.server.protocols.content import Json
from localspec.server.protocols.messages import Messages
from localspec.server.protocols.native import NativeCompletion, NativeInfill
from localspec.server.protocols.responses import Responses
from localspec.server.protocols.writer import Writer
from localspec.server.refusals import refuse
from localspec.server.routing import CheckRoute, FindRoute
from localspec.server.settings import Settings

_GENERATING: dict[str, type[Generation]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/completion": NativeCompletion,
    "/completions": NativeCompletion,
    "/infill": NativeInfill,
}
_COUNTING: dict[str, type[Messages | ChatCompletion | Responses]] = {
    "/v1/messages/count_tokens": Messages,
    "/v1/responses/input_tokens": Responses,
    "/v1/chat/completions/input_tokens": ChatCompletion,
}


class _Text(Fields):
    model: str | None = None
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Ids(Fields):
    model: str | None = None
    tokens: list[StrictInt]


class _Unload(Fields):
    model: str | None = None
    force: bool = False


class _Routes:
    def __init__(
        self, dispatcher: Dispatcher, embeddings: Embeddings, metrics: Metrics, first_load: asyncio.Event
    ) -> None:
        self._dispatcher, self._models, self._embeddings = dispatcher, dispatcher.models, embeddings
        self._metrics, self._first_load = metrics, first_load

    def generating(self, api: type[Generation]) -> Callable[[Request], Awaitable[Response]]:
        def translate(body: Generation) -> tuple[str | None, list[EngineRequest], Writer, bool]:
            asked, writer = body.translate()
            return body.model, body.each_choice(asked), writer, bool(body.stream)

        async def generate(request: Request) -> Response:
            model, choices, writer, stream = await read_body_and(request, api, translate)
            ticket = self._dispatcher.submit(self._models.key_for(model), choices)
            return Exchange(self._dispatcher, ticket, writer, stream=stream)

        return generate

    def counting(self, api: type[Messages | ChatCompletion | Responses]) -> Callable[[Request], Awaitable[Response]]:
        async def count(request: Request) -> Response:
            kind = {} if api is Messages else {"object": "response.input_tokens"}
            return JsonAnswer({"input_tokens": len((await self._render(request, api)).ids), **kind})

        return count

    async def apply_template(self, request: Request) -> Response:
        return JsonAnswer({"prompt": (await self._render(request, ChatCompletion)).text})

    async def tokenize(self, request: Request) -> Response:
        body = await read_body(request, _Text)
        answer = await self._ask(body.model, Tokenize(body.content, body.add_special, body.parse_special))
        return Response(await asyncio.to_thread(_tokens_json, answer, body.with_pieces), media_type="application/json")

    async def detokenize(self, request: Request) -> Response:
        body = await read_body(request, _Ids)
        return JsonAnswer({"content": (await self._ask(body.model, Detokenize(body.tokens))).text})

    async def models(self) -> Response:
        data = await self._model_list()
        page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}  # Anthropic's
        return JsonAnswer({"object": "list", "data": data, **page})

    async def model(self, name: str) -> Response:
        entries = await self._model_list()
        for wanted in (name, self._models.aliased(name)):
            for entry in entries:
                if entry["id"].lower() == (wanted or "").lower():
                    return JsonAnswer(entry)
        raise ApiError(404, "No such model is installed. /v1/models lists those that are.", "model", "model_not_found")

    async def props(self) -> Response:
        current = await self._current()
        requests = {"requests": len(list(self._dispatcher.replies()))}
        return JsonAnswer(discovery.properties(self._models, current, self._embeddings) | requests)

    async def unload(self, request: Request) -> Response:
        body = await read_body(request, _Unload)
        chat, embedder = self._models.current, self._embeddings.current
        is_chat = body.model is None or (chat and chat.name.lower() == body.model.lower())
        is_embedder = body.model is None or (embedder and embedder.name.lower() == body.model.lower())
        if not (is_chat or is_embedder):
            raise ApiError(
                404, "No model of that name is loaded. /props names those that are.", "model", "model_not_found"
            )
        if is_chat:
            await self._dispatcher.unload(force=body.force)
        if is_embedder:
            await self._embeddings.unload(force=body.force)
        return JsonAnswer({"success": True})

    async def slots(self, request: Request) -> Response:
        slots = discovery.slots(await self._current(), self._dispatcher.replies())
        must_have_one = request.query_params.get("fail_on_no_slot", "") not in ("", "0", "false")
        if must_have_one and all(slot["is_processing"] for slot in slots):
            return _unavailable(ApiError(503, "Every slot is taken.", code="no_slot"))
        return JsonAnswer(slots)

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> Response:
        if self._models.loading or not self._first_load.is_set():
            error = ApiError(503, "Loading model", code="loading")
        elif stall := self._models.stall:
            error = ApiError(503, stall, code="engine_stalled")
        elif self._models.failure is not None:  # the cause may hold a path, and this route needs no key
            message = "The model could not be loaded. The log says why, and the next request tries again."
            error = ApiError(503, message, code="model_not_loaded")
        else:
            return JsonAnswer({"status": "ok"})
        return _unavailable(error)

    async def _current(self) -> ModelInfo:
        await self._first_load.wait()
        if not self._models.current:  # a service outlives a failed first load
            try:
                await self._dispatcher.load_default()
            except ApiError as error:
                raise replace(error, status=503) from None
        assert self._models.current
        return self._models.current

    async def _model_list(self) -> list[Json]:
        return discovery.model_list(self._models, await self._current(), self._embeddings)

    async def _render(self, request: Request, api: type[Messages | ChatCompletion | Responses]) -> TokenizedText:
        def translate(body: Messages | ChatCompletion | Responses) -> tuple[str | None, Render]:
            return body.model, Render(body.chat(), body.wanted_schema(), body.grammar or None)

        return await self._ask(*await read_body_and(request, api, translate))

    async def _ask(self, model: str | None, query: Query) -> TokenizedText:
        return await self._dispatcher.ask(self._models.key_for(model), query)


def _unavailable(error: ApiError) -> Response:
    """The answer to a probe is not a refusal, so it stays out of the log."""
    return JsonAnswer(error.body(), error.status, {"retry-after": "1"})


def _tokens_json(answer: TokenizedText, with_pieces: bool) -> bytes:
    """Each distinct token is written once, as an object for each of millions would take a gigabyte."""
    written: dict[int, str] = {}
    for token, piece in zip(answer.ids, answer.pieces, strict=True):
        if token not in written:
            entry = {"id": token, "piece": _text_or_bytes(piece)} if with_pieces else token
            written[token] = json.dumps(entry, separators=(",", ":"))
    return f'{{"tokens":[{",".join(written[token] for token in answer.ids)}]}}'.encode()


def _text_or_bytes(piece: bytes) -> str | list[int]:
    with suppress(UnicodeDecodeError):
        return piece.decode()
    return list(piece)


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):  # nobody is left to answer
        return Response(status_code=400)
    return refuse(request.scope, api_error(error))


def build_app(
    settings: Settings, dispatcher: Dispatcher, embeddings: Embeddings, metrics: Metrics, first_load: asyncio.Event
) -> FastAPI:
    """`first_load` is set when the first load has succeeded or failed."""

    async def require_key(request: Request) -> None:
        check_key(request, settings.api_key)

    routes = _Routes(dispatcher, embeddings, metrics, first_load)
    posts = {
        **{path: routes.generating(api) for path, api in _GENERATING.items()},
        **{path: routes.counting(api) for path, api in _COUNTING.items()},
        "/models/unload": routes.unload,
        "/apply-template": routes.apply_template,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
        **embeddings.routes,
    }
    gets: dict[str, Callable[..., Awaitable[Response]]] = {
        "/v1/models": routes.models,
        "/v1/models/{name:path}": routes.model,
        "/props": routes.props,
        "/slots": routes.slots,
        "/metrics": routes.metrics,
        "/v1/health": routes.health,
    }
    endpoints = posts | gets
    methods = {path: ["POST"] if path in posts else ["GET", "HEAD"] for path in endpoints}
    # A route also answers without its /v1, unless llama-server has another there.
    for path in list(endpoints):
        endpoints.setdefault(bare := path.removeprefix("/v1"), endpoints[path])
        methods.setdefault(bare, methods[path])
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, endpoint in endpoints.items():
        guards = [] if endpoint == routes.health else [Depends(require_key)]
        app.add_api_route(path, endpoint, methods=methods[path], dependencies=guards)
    for kind in (ApiError, LocalspecError, ClientDisconnect):
        app.add_exception_handler(kind, _answer_error)
    app.add_middleware(CheckRoute)  # the last middleware added runs first
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(BrowserGuard, settings=settings)
    app.add_middleware(FindRoute, routes=methods)
    return app
